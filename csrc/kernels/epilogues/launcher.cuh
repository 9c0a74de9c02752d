// Compiles an epilogue, for operands of type T, into every kernel that may run it.
#pragma once

#include "kernels/epilogues/fused.cuh"
#include "kernels/epilogues/launcher.h"
#include "kernels/epilogues/pass.cuh"
#include "kernels/gemm/hopper/grouped.cuh"

namespace torch_ext::epilogues {

template <class E>
constexpr bool has_grouped_tile(gemm::Math math, gemm::ConsumerShape shape) {
  return E::kTraits.has_tile(math, shape) && shape.may_gather();
}

template <class T, class E>
void Launcher::run(const E& epilogue, const MatrixView& room) {
  if (!plan_) {
    return run_passes(room, [&](const Placement& placement) {
      launch_pass<T>(Params<E>{epilogue, placement}, context_);
    });
  }
  if constexpr (Float16<T>) {
    constexpr auto kMath = std::is_same_v<T, __half> ? gemm::Math::Fp16 : gemm::Math::Bf16;
    const auto with_epilogue = [&]<class Base>(const Base& params) {
      return hopper::WithEpilogue<Base, Params<E>>{
          params, {epilogue, placement_of(product_.problem.output.out)}};
    };
    if constexpr (E::kTraits.grouped) {
      if (product_.groups) {
        return hopper::launch_grouped<Fused<T, E>, kMath, has_grouped_tile<E>>(
            plan_->consumer, with_epilogue(prepare_grouped()), context_);
      }
    }
    if constexpr (E::kTraits.dense) {
      run_dense([&](const hopper::DenseParams& params) {
        hopper::launch_tile<hopper::TmaProducer<kMath>, Fused<T, E>, kMath, E::kTraits.has_tile>(
            plan_->consumer, with_epilogue(params), context_);
      });
    }
  }
}

template <class T, class Loop, class E>
bool Launcher::run_in_fp8(const E& epilogue) {
  if (!plan_) return false;
  run_dense([&](const hopper::DenseParams& params) {
    using Producer = std::conditional_t<E::kTraits.factors == 2, hopper::PairedFp8Producer,
                                        hopper::TmaProducer<gemm::Math::Fp8>>;
    const hopper::WithEpilogue<hopper::DenseParams, Params<E>> all{
        params, {epilogue, placement_of(product_.problem.output.out)}};
    hopper::launch_gemm<hopper::DenseScheduler, Producer, Loop, Fused<T, E>>(
        all, params.scheduler.workers.value(), context_);
  });
  return true;
}

}  // namespace torch_ext::epilogues
