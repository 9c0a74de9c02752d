// A new epilogue: alpha * tanh(x / alpha), as Gemma caps its logits.
#include "kernels/gemm/compile_epilogue.cuh"

namespace torch_ext::gemm {
namespace {

template <class Compute>
class Softcap {
 public:
  TX_DEVICE explicit Softcap(const Output& output) : cap_(output.alpha.value) {}

  TX_DEVICE bool reads_c() const { return false; }

  template <Values V>
  TX_DEVICE void operator()(V& values) const {
    values.store(true, [&]<int kSize>(const Fragment<Compute, kSize>& x) {
      return make_fragment<kSize>([&](int i) { return cap_ * tanh(x[i] / cap_); });
    });
  }

 private:
  Compute cap_;
};

constexpr bool has_tile(Math math, ConsumerShape shape) {
  return math == Math::Bf16 && shape == ConsumerShape{64, 128};
}

}  // namespace

extern const CompiledEpilogue kSoftcap = compile_epilogue<Softcap, has_tile>();

}  // namespace torch_ext::gemm
