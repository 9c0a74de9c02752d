// Runs a product and then a pointwise step of the MLP on it, fused or one after the other. Both
// round the product to the operands' type first, as PyTorch's layers do.
//
// Steps has kIsForward, kOfExperts, and Plain and Gated: templates of an ActivationPoint that meet
// StripPass's Step. Experts are always gated.
#pragma once

#include "kernels/blocks/activation_point.cuh"
#include "kernels/blocks/mlp.h"
#include "kernels/blocks/strip_pass.cuh"
#include "kernels/blocks/whole_tiles.cuh"
#include "kernels/gemm/cost.h"

namespace torch_ext::blocks {

struct HiddenParams {
  PassTensors tensors;
  Activation activation;
  bool is_gated;
};

template <class T, class Steps, class Visit>
TX_DEVICE void with_pass(const HiddenParams& params, const int& row_end, Visit visit) {
  activations::visit(params.activation, [&]<class Kind>(Kind) {
    using Point = ActivationPoint<T, Kind>;
    if (Steps::kOfExperts || params.is_gated) {
      visit(StripPass<T, typename Steps::template Gated<Point>>(params.tensors, row_end));
    } else if constexpr (!Steps::kOfExperts) {
      visit(StripPass<T, typename Steps::template Plain<Point>>(params.tensors, row_end));
    }
  });
}

template <class T, class Steps>
class HiddenEpilogue {
  using ConsumerTile = gemm::hopper::ConsumerTile;

 public:
  using Params = HiddenParams;

  TX_DEVICE HiddenEpilogue(const Output& output, const Params& params)
      : output_(output), params_(params) {}

  TX_DEVICE bool reads_c() const { return false; }

  template <Values V>
  TX_DEVICE void operator()(V& values) const {
    // With the larger tile's fewer stages, the burst would hold up the operands.
    if constexpr (!V::kShape.fills_registers()) prefetch_inputs(values.tile(), V::kShape);
    if (Steps::kIsForward && output_.bias) {
      values.combine_bias([](const auto& x, const auto& b) { return add(x, b); });
    }
    const auto rounded = values.rounded();
    // A parameter takes no register.
    const int& row_end = Steps::kOfExperts ? values.tile().row_end : params_.tensors.rows;
    with_pass<T, Steps>(params_, row_end, [&](const auto& pass) { rounded.run(pass); });
  }

 private:
  // Each of the consumer's threads takes a row.
  TX_DEVICE void prefetch_inputs(const ConsumerTile& tile, gemm::ConsumerShape shape) const {
    // What L2 fetches at a time.
    constexpr int kStep = 64 / sizeof(T);
    const PassTensors& tensors = params_.tensors;
    const int in_tile = threadIdx.x % gemm::hopper::kWarpgroupSize;
    const unsigned row = tile.row + in_tile;
    if (in_tile >= shape.rows || row >= tile.row_end) return;
    const uint64_t first = uint64_t{row} * tensors.row_bytes / sizeof(T) + tile.col;
#pragma unroll
    for (const void* input : tensors.inputs) {
      if (input == nullptr) return;
#pragma unroll
      for (int col = 0; col < shape.cols; col += kStep) {
        if (tile.col + col < tile.col_end)
          prefetch_to_l2(static_cast<const T*>(input) + first + col);
      }
    }
  }

  const Output& output_;
  const Params& params_;
};

inline constexpr int kPassWarps = 4;

// The product lies in the first output. Each warp takes a strip.
template <class T, class Steps>
__global__ void __launch_bounds__(kPassWarps* kWarpSize)
    hidden_kernel(const __grid_constant__ HiddenParams params) {
  constexpr int kStripCols = kStripRowBytes / sizeof(T);
  const PassTensors& tensors = params.tensors;
  const unsigned blocks_per_row = ceil_div(tensors.cols, kPassWarps * kStripCols);
  const int row = blockIdx.x / blocks_per_row * kStripRows;
  const int col = (blockIdx.x % blocks_per_row * kPassWarps + threadIdx.x / kWarpSize) * kStripCols;
  wait_for_previous_kernel();
  if (col >= tensors.cols) return;
  with_pass<T, Steps>(params, tensors.rows, [&](const auto& pass) {
    const auto place = pass.place(row, col);
    pass.run(place, pass.load(place), pass.load(tensors.outputs[0], place));
  });
}

template <class Step, bool kIsForward>
gemm::Shape with_step(gemm::Shape shape) {
  // The forward step costs about as much as a plain store through the staging buffers.
  shape.smooth_activation = !kIsForward;
  shape.c_bytes = kIsForward ? 0 : 2 * Step::kInputs;
  return shape;
}

// The fused kernel has few tiles and cannot split K, so a small product may be faster without it.
// Which outputs are wanted plays no part, as that must not change the bits.
template <class Step, bool kIsForward>
std::optional<gemm::Plan> fused_plan(const gemm::Problem& problem, const gemm::Forced& forced,
                                     const Context& context) {
  if (problem.k() == 0 ||
      gemm::path_for(problem.a.view.dtype, false, forced, context) != gemm::Path::Hopper) {
    return std::nullopt;
  }
  const gemm::Shape fused = with_step<Step, kIsForward>(whole_tile_shape(problem, context));
  const gemm::Plan plan = gemm::choose_plan(fused, forced);
  if (forced.plan) return plan == *forced.plan ? std::optional(plan) : std::nullopt;
  const gemm::Shape plain = gemm::hopper::shape_of(problem, 0, context);
  const int matrices = 1 + Step::kInputs + Step::kOutputs;
  const double apart = gemm::estimate_time(plain, gemm::choose_plan(plain)) +
                       gemm::estimate_pass(plain, 2.0 * matrices * problem.size.volume());
  return gemm::estimate_time(fused, plan) <= apart ? std::optional(plan) : std::nullopt;
}

template <class Steps>
void run_hidden(gemm::Problem problem, const Hidden& hidden, PassTensors tensors,
                const gemm::Forced& forced, Context& context) {
  const DType dtype = problem.a.view.dtype;
  tensors.rows = static_cast<int>(problem.size.row);
  tensors.cols = static_cast<int>(problem.size.col);
  const int64_t row_bytes = hidden.pitch * size_of(dtype);
  if (row_bytes > UINT32_MAX) {
    throw std::length_error("mlp: expected a row of hidden values to take under 4 GiB, got " +
                            std::to_string(row_bytes) + " bytes");
  }
  tensors.row_bytes = static_cast<unsigned>(row_bytes);
  std::ranges::fill(tensors.output_row_bytes, tensors.row_bytes);
  const HiddenParams params{tensors, hidden.activation, hidden.gate != nullptr};
  problem.output.out = {tensors.outputs[0], dtype, {.row = hidden.pitch, .col = 1}};
  visit_floating(dtype, [&]<class T>(Type<T>) {
    if constexpr (Float16<T>) {
      using Gated = typename Steps::template Gated<void>;
      using Plain = typename Steps::template Plain<void>;
      const auto plan_for = params.is_gated ? fused_plan<Gated, Steps::kIsForward>
                                            : fused_plan<Plain, Steps::kIsForward>;
      if (const auto plan = plan_for(problem, forced, context)) {
        return run_whole_tiles<T, HiddenEpilogue<T, Steps>>(problem, *plan, params, context);
      }
    }
    gemm::run(problem, {.forced = forced}, context);
    const int64_t blocks = ceil_div(problem.size.row, kStripRows) *
                           ceil_div(problem.size.col * sizeof(T), kPassWarps * kStripRowBytes);
    launch(hidden_kernel<T, Steps>, {blocks, kPassWarps * kWarpSize}, params, context);
  });
}

}  // namespace torch_ext::blocks
