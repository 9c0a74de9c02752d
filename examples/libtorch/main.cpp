// Calls the operators from C++, without Python. Takes the path of the compiled library.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>
#include <dlfcn.h>

#include <iostream>

namespace {

// Arguments that are left out take the schema's defaults.
at::Tensor call(const char* name, torch::jit::Stack arguments,
                const std::unordered_map<std::string, c10::IValue>& keywords = {}) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  op.schema().checkAndNormalizeInputs<c10::Type>(arguments, keywords);
  op.callBoxed(arguments);
  return arguments.front().toTensor();
}

}  // namespace

int main(int argc, char** argv) {
  // Loading the library registers the operators.
  if (argc != 2 || dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::cerr << (argc != 2 ? "usage: main path/to/torch_ext/_C.abi3.so" : dlerror()) << '\n';
    return 1;
  }
  const at::Device device = at::hasCUDA() ? at::kCUDA : at::kCPU;
  const at::Tensor a = at::ones({4, 8}, device).set_requires_grad(true);
  const at::Tensor b = at::ones({8, 2}, device);

  const at::Tensor y = call("torch_ext::gemm", {a, b}, {{"alpha", 2}, {"activation", "relu"}});
  const at::Tensor total = call("torch_ext::reduce", {y, "sum"});
  total.backward();
  std::cout << "on " << device << ": sum " << total.item<float>() << ", gradient "
            << a.grad()[0][0].item<float>() << '\n';
}
