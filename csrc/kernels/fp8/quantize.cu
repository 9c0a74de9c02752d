// Each block fills a square for each target, by a pointwise step on its inputs, and writes them.
#include "kernels/blocks/activation_point.cuh"
#include "kernels/blocks/steps.cuh"
#include "kernels/core/launch.cuh"
#include "kernels/fp8/square.cuh"

namespace torch_ext::fp8 {
namespace {

constexpr int kMaxMatrices = 3;

struct QuantizeParams {
  Coord size;
  // In the order of a step of the MLP: the product, and then its inputs.
  MatrixView inputs[kMaxMatrices];
  Target targets[kMaxMatrices];
  const int32_t* index;
  int64_t input_rows;
  bool by_vector;
  Activation activation;
  const float* scores;
  float* dots;
};

// Where a thread's vectors lie in a square.
template <class T>
struct Places {
  static constexpr int kLanesPerRow = kScaleBlock / kVectorSize<T>;
  static constexpr int kRowStep = kThreads / kLanesPerRow;
  static constexpr int kCount = kScaleBlock / kRowStep;

  TX_DEVICE static int row(int i) { return threadIdx.x / kLanesPerRow + i * kRowStep; }
  TX_DEVICE static int col() { return threadIdx.x % kLanesPerRow * kVectorSize<T>; }
};

// Of the thread's vector i, or null if that is zeros.
template <class T>
TX_DEVICE const T* address_of(const QuantizeParams& params, int input, Coord at, int i) {
  at.row += Places<T>::row(i);
  at.col += Places<T>::col();
  if (at.row >= params.size.row || at.col >= params.size.col) return nullptr;
  if (params.index != nullptr) at.row = params.index[at.row];
  const MatrixView& matrix = params.inputs[input];
  const bool is_inside = static_cast<uint64_t>(at.row) < static_cast<uint64_t>(params.input_rows);
  return is_inside ? static_cast<const T*>(matrix.data) + at.dot(matrix.stride) : nullptr;
}

// The hint leaves L2 to the results, which a product reads next.
template <class T>
TX_DEVICE Vector<T> load_once(const T* first) {
  return {first != nullptr ? __ldcs(reinterpret_cast<const uint4*>(first)) : uint4{}};
}

struct Copy {
  static constexpr int kTargets = 1;

  template <class T>
  TX_DEVICE static void fill(const QuantizeParams& params, const Coord& corner, Square<T>* square) {
    constexpr int kInFlight = 8;
    float largest = 0;
    const auto put = [&](int i, const Vector<T>& vector) {
      square->put(Places<T>::row(i), Places<T>::col(), vector);
      largest = largest_of(widen(vector), largest);
    };
#pragma unroll 1
    for (int first = 0; first < Places<T>::kCount; first += params.by_vector ? kInFlight : 1) {
      const auto address = [&](int i) { return address_of<T>(params, 0, corner, first + i); };
      if (params.by_vector) {
        const auto addresses = make_fragment<kInFlight>(address);
        const auto vectors =
            make_fragment<kInFlight>([&](int i) { return load_once(addresses[i]); });
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) put(first + i, vectors[i]);
      } else {
        const T* const from = address(0);
        const int left = from != nullptr ? params.size.col - corner.col - Places<T>::col() : 0;
        put(first,
            Vector<T>::of(load_elements<kVectorSize<T>>(from, params.inputs[0].stride.col, left)));
      }
    }
    square->finish(largest);
  }
};

// Of the forward step's outputs, only the first is a target. The last target is the hidden values.
template <class Steps, bool kGated>
struct HiddenStep {
  template <class Point>
  using Step = std::conditional_t<kGated, typename Steps::template Gated<Point>,
                                  typename Steps::template Plain<Point>>;
  static constexpr int kInputs = Step<void>::kInputs;
  static constexpr int kTargets = Steps::kIsForward ? 1 : Step<void>::kOutputs;

  template <class T>
  TX_DEVICE static void fill(const QuantizeParams& params, const Coord& corner,
                             Square<T>* squares) {
    constexpr int kInFlight = 4;
    Fragment<float, kTargets> largest{};
#pragma unroll 1
    for (int first = 0; first < Places<T>::kCount; first += kInFlight) {
      const auto loaded = make_fragment<kInFlight>([&](int i) {
        return make_fragment<1 + kInputs>(
            [&](int j) { return load_once(address_of<T>(params, j, corner, first + i)); });
      });
      activations::visit(params.activation, [&]<class Kind>(Kind) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int row = Places<T>::row(first + i);
          const auto outputs = apply<T, Kind>(params, loaded[i], corner.row + row, corner.col);
#pragma unroll
          for (int j = 0; j < kTargets; ++j) {
            squares[j].put(row, Places<T>::col(), outputs[j]);
            largest[j] = largest_of(widen(outputs[j]), largest[j]);
          }
        }
      });
    }
#pragma unroll
    for (int j = 0; j < kTargets; ++j) squares[j].finish(largest[j]);
  }

 private:
  template <class T, class Kind>
  TX_DEVICE static auto apply(const QuantizeParams& params,
                              const Fragment<Vector<T>, 1 + kInputs>& loaded, int64_t row,
                              int64_t col) {
    constexpr int kSize = kVectorSize<T>;
    const bool is_scored = kGated && params.scores != nullptr && row < params.size.row;
    const float score = is_scored ? params.scores[row] : 1;
    const auto wide = make_fragment<1 + kInputs>([&](int j) { return widen(loaded[j]); });
    Fragment<Fragment<float, kSize>, kTargets> outputs;
    float dot = 0;
#pragma unroll
    for (int e = 0; e < kSize; ++e) {
      const auto results = Step<blocks::ActivationPoint<T, Kind>>::apply(
          Steps::kIsForward ? wide[0][e] : multiply(wide[0][e], score),
          make_fragment<std::max(kInputs, 1)>([&](int j) { return wide[min(1 + j, kInputs)][e]; }));
#pragma unroll
      for (int j = 0; j < kTargets; ++j) outputs[j][e] = results[j];
      dot = fmaf(wide[0][e], results[kTargets - 1], dot);
      outputs[kTargets - 1][e] *= score;
    }
    if (kGated && !Steps::kIsForward && params.dots != nullptr) {
      dot = sum_over<Places<T>::kLanesPerRow>(dot);
      if (is_scored && Places<T>::col() == 0) {
        params.dots[col / kScaleBlock * params.size.row + row] = dot;
      }
    }
    return make_fragment<kTargets>([&](int j) { return narrow<T>(outputs[j]); });
  }
};

template <class T, class Step>
__global__ void __launch_bounds__(kThreads, Step::kTargets == 1 ? 4 : 2)
    quantize_kernel(const __grid_constant__ QuantizeParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 memory[];
  auto* const squares = reinterpret_cast<Square<T>*>(memory);
  const unsigned cols = ceil_div(params.size.col, kScaleBlock);
  const unsigned rows = ceil_div(params.size.row, kScaleBlock);
  const Coord corner{0, blockIdx.x / cols / rows, blockIdx.x / cols % rows * kScaleBlock,
                     blockIdx.x % cols * kScaleBlock};
  wait_for_previous_kernel();
  Step::fill(params, corner, squares);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < Step::kTargets; ++i) squares[i].write(params.targets[i], corner, params.size);
#else
  __trap();
#endif
}

template <class Step>
void run(const QuantizeParams& params, const Context& context) {
  visit_floating(params.inputs[0].dtype, [&]<class T>(Type<T>) {
    if constexpr (Float16<T> || (std::is_same_v<T, float> && std::is_same_v<Step, Copy>)) {
      constexpr int kBytes = Step::kTargets * sizeof(Square<T>);
      const Coord& size = params.size;
      allow_shared_memory<quantize_kernel<T, Step>>(kBytes, context);
      launch(quantize_kernel<T, Step>,
             {size.inner * ceil_div(size.row, kScaleBlock) * ceil_div(size.col, kScaleBlock),
              kThreads, kBytes},
             params, context);
    } else {
      throw std::logic_error("quantize: no kernel has this type");
    }
  });
}

template <class Steps>
void run_hidden(QuantizeParams params, const Hidden& hidden, const Context& context) {
  params.size = hidden.size;
  params.input_rows = hidden.size.row;
  params.activation = hidden.activation;
  params.scores = hidden.scores;
  (hidden.gate ? run<HiddenStep<Steps, true>> : run<HiddenStep<Steps, false>>)(params, context);
}

}  // namespace

void quantize(const MatrixView& input, const Coord& size, const int32_t* index, int64_t input_rows,
              const Target& target, const Context& context) {
  if (input.stride.row == 1 && input.stride.col > 1 && index == nullptr && !target.sums) {
    return quantize(input.transposed(), size.transposed(), nullptr, size.col,
                    {target.transposed, target.plain}, context);
  }
  run<Copy>({size, {input}, {target}, index, input_rows, input.has_whole_vectors(size.col)},
            context);
}

void quantize_hidden(const Hidden& hidden, const Context& context) {
  run_hidden<blocks::ForwardSteps>({.inputs = {hidden.up, hidden.gate}, .targets = {hidden.hidden}},
                                   hidden, context);
}

void quantize_hidden_backward(const Hidden& hidden, const MatrixView& grad, const Target& up_grad,
                              const Target& gate_grad, float* dots, const Context& context) {
  run_hidden<blocks::BackwardSteps>(
      {.inputs = {grad, hidden.up, hidden.gate},
       .targets = {up_grad, hidden.gate ? gate_grad : hidden.hidden, hidden.hidden},
       .dots = dots},
      hidden, context);
}

}  // namespace torch_ext::fp8
