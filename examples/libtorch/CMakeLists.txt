cmake_minimum_required(VERSION 3.18)
project(torch_ext_example CXX)

# The folder of the PyTorch package that torch_ext was built for.
set(TORCH_ROOT "" CACHE PATH "Output of: python -c 'import torch; print(torch.__path__[0])'")

add_executable(main main.cpp)
target_compile_features(main PRIVATE cxx_std_20)
target_include_directories(main SYSTEM PRIVATE ${TORCH_ROOT}/include)
target_link_directories(main PRIVATE ${TORCH_ROOT}/lib)
# libtorch brings in the CUDA backend, though no symbol of it is used here.
target_link_libraries(main PRIVATE -Wl,--no-as-needed torch torch_cpu c10 ${CMAKE_DL_LIBS})
