#include "kernels/reduce/splitk.cuh"

namespace torch_ext::reduce {

template SplitKReduce splitk_reduce_with<LinearEpilogue>;

void splitk_reduce(const Coord& size, const Partials& partials, const Output& output,
                   Context& context) {
  splitk_reduce_with<LinearEpilogue>(size, partials, output, context);
}

}  // namespace torch_ext::reduce
