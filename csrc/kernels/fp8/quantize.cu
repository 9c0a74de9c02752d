// Each block fills a square for each target, by a pointwise step on its inputs, and writes them.
#include "kernels/blocks/step.cuh"
#include "kernels/core/divisor.h"
#include "kernels/core/launch.cuh"
#include "kernels/fp8/square.cuh"
#include "kernels/rows/chunk.cuh"

namespace torch_ext::fp8 {
namespace {

constexpr int kMaxMatrices = 3;

struct QuantizeParams {
  Coord size;
  // In the order of a step of the MLP: the product, and then its inputs.
  MatrixView inputs[kMaxMatrices];
  Layouts targets[kMaxMatrices];
  const int32_t* index;
  int64_t input_rows;
  bool by_vector;
  blocks::GatingIn<float> gating;
  const float* scores;
  float* dots;
  // Of a norm, whose weight and bias follow its input.
  const float2* statistics;
  float offset;
  DType dtype;
  Divisor square_cols, square_rows;
};

// Where a thread's vectors lie in a square.
template <class T, int kThreads>
struct Places {
  static constexpr int kLanesPerRow = kScaleBlock / kVectorSize<T>;
  static constexpr int kRowStep = kThreads / kLanesPerRow;
  static constexpr int kCount = kScaleBlock / kRowStep;

  TX_DEVICE static int row(int i) { return threadIdx.x / kLanesPerRow + i * kRowStep; }
  TX_DEVICE static int col() { return threadIdx.x % kLanesPerRow * kVectorSize<T>; }
};

// A thread's vectors of one input.
template <class T, int kThreads>
class Reader {
 public:
  TX_DEVICE Reader(const QuantizeParams& params, int input, const Corner& corner)
      : params_(params),
        first_(static_cast<const T*>(params.inputs[input].data) +
               corner.matrix * params.inputs[input].stride.inner +
               (corner.col + Places<T, kThreads>::col()) * params.inputs[input].stride.col),
        row_bytes_(params.inputs[input].stride.row * sizeof(T)),
        first_row_(corner.row),
        row_end_(corner.col + Places<T, kThreads>::col() < params.size.col ? params.size.row : 0) {}

  // Of vector i, or -1 if that is zeros.
  TX_DEVICE int row(int i) const {
    const int own = first_row_ + Places<T, kThreads>::row(i);
    return own < row_end_ ? own : -1;
  }

  TX_DEVICE int gathered_row(int i) const {
    const int source = row(i) >= 0 ? params_.index[row(i)] : -1;
    return source < params_.input_rows ? source : -1;
  }

  TX_DEVICE const T* address(int row) const { return row_address(first_, row, row_bytes_); }

  // The hint leaves L2 to the results, which a product reads next.
  TX_DEVICE Vector<T> load(int row) const {
    return {row >= 0 ? __ldcs(reinterpret_cast<const uint4*>(address(row))) : uint4{}};
  }

 private:
  const QuantizeParams& params_;
  const T* first_;
  unsigned row_bytes_;
  int first_row_, row_end_;
};

struct Copy {
  static constexpr int kTargets = 1, kThreads = 256;

  template <class T>
  TX_DEVICE static void fill(const QuantizeParams& params, const Corner& corner,
                             Square<T, kThreads>* square) {
    constexpr int kInFlight = std::min(Places<T, kThreads>::kCount, 8);
    const Reader<T, kThreads> reader(params, 0, corner);
    const auto row = [&](int i) {
      return params.index != nullptr ? reader.gathered_row(i) : reader.row(i);
    };
    Largest<T> largest;
    const auto put = [&](int i, const Vector<T>& vector) {
      square->put(Places<T, kThreads>::row(i), Places<T, kThreads>::col(), vector);
      largest.add(vector);
    };
    if (params.by_vector) {
#pragma unroll 1
      for (int first = 0; first < Places<T, kThreads>::kCount; first += kInFlight) {
        const auto rows = make_fragment<kInFlight>([&](int i) { return row(first + i); });
        const auto vectors = make_fragment<kInFlight>([&](int i) { return reader.load(rows[i]); });
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) put(first + i, vectors[i]);
      }
    } else {
      const int cols = params.size.col - corner.col - Places<T, kThreads>::col();
#pragma unroll 2
      for (int i = 0; i < Places<T, kThreads>::kCount; ++i) {
        const int source = row(i);
        put(i, Vector<T>::of(load_elements<kVectorSize<T>>(
                   reader.address(source), params.inputs[0].stride.col, source >= 0 ? cols : 0)));
      }
    }
    square->finish(largest);
  }
};

// The last step of a norm, with the bits of its own kernel.
template <bool kIsWide>
struct Normalise {
  static constexpr int kTargets = 1, kThreads = 256;

  template <class T>
  TX_DEVICE static void fill(const QuantizeParams& params, const Corner& corner,
                             Square<T, kThreads>* square) {
    constexpr rows::Access kNarrow =
        std::is_same_v<T, __half> ? rows::Access::Half : rows::Access::BFloat16;
    using Chunk = rows::Chunk<kIsWide ? rows::Access::UpToFloat : kNarrow>;
    using At = Places<T, kThreads>;
    constexpr int kInFlight = kIsWide ? 2 : 4;
    const auto& [input, weight, bias] = params.inputs;
    const int col = corner.col + At::col();
    const int row_end = col < params.size.col ? params.size.row : 0;
    const auto of_cols = [&](const MatrixView& vector, float offset) {
      WideVector<T> x{};
      if (vector && row_end > 0)
        x = load_as<float, rows::kChunk>(vector, {.col = col}, rows::kChunk);
      return make_fragment<rows::kChunk>([&](int i) { return x[i] + offset; });
    };
    const auto factors = of_cols(weight, params.offset), biases = of_cols(bias, 0);
    Largest<T> largest;
#pragma unroll 1
    for (int first = 0; first < At::kCount; first += kInFlight) {
      const auto row = [&](int i) { return static_cast<int>(corner.row) + At::row(first + i); };
      const auto chunks = make_fragment<kInFlight>([&](int i) {
        return Chunk::load(Chunk::from_row(input, {.row = row(i)}), col, row_end - row(i));
      });
      const auto statistics = make_fragment<kInFlight>(
          [&](int i) { return row(i) < row_end ? params.statistics[row(i)] : float2{}; });
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto x = chunks[i].values(input);
        const float mean = statistics[i].x, scale = statistics[i].y;
        Vector<T> result = narrow<T>(make_fragment<rows::kChunk>(
            [&](int j) { return fmaf(multiply(x[j] - mean, scale), factors[j], biases[j]); }));
        if (row(i) >= row_end) result = {};
        square->put(At::row(first + i), At::col(), result);
        largest.add(result);
      }
    }
    square->finish(largest);
  }
};

// The last target is the hidden values.
template <bool kIsForward, bool kGated>
struct HiddenStep {
  static constexpr int kMatrices = (kIsForward ? 1 : 2) + (kGated ? 1 : 0);
  static constexpr int kTargets = kIsForward ? 1 : kMatrices;
  static constexpr int kThreads = 256;

  template <class T>
  TX_DEVICE static void fill(const QuantizeParams& params, const Corner& corner,
                             Square<T, kThreads>* squares) {
    // Shared memory holds fewer blocks of several squares, which must keep as many loads in flight.
    constexpr int kInFlight = kTargets > 1 ? 4 : 2;
    Fragment<Largest<T>, kTargets> largest{};
#pragma unroll 1
    for (int first = 0; first < Places<T, kThreads>::kCount; first += kInFlight) {
      const auto loaded = make_fragment<kInFlight>([&](int i) {
        return make_fragment<kMatrices>([&](int j) {
          const Reader<T, kThreads> reader(params, j, corner);
          return reader.load(reader.row(first + i));
        });
      });
      activations::visit<float>(params.gating.activation, [&]<class Kind>(Kind kind) {
        const blocks::Limited<T, blocks::Step<T, Kind>> step(params.gating, {kind});
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int row = Places<T, kThreads>::row(first + i);
          const auto outputs = apply<T>(params, step, loaded[i], corner.row + row, corner.col);
#pragma unroll
          for (int j = 0; j < kTargets; ++j) {
            squares[j].put(row, Places<T, kThreads>::col(), outputs[j]);
            largest[j].add(outputs[j]);
          }
        }
      });
    }
#pragma unroll
    for (int j = 0; j < kTargets; ++j) squares[j].finish(largest[j]);
  }

 private:
  template <class T>
  TX_DEVICE static Fragment<Vector<T>, kTargets> apply(const QuantizeParams& params,
                                                       const auto& step,
                                                       const Fragment<Vector<T>, kMatrices>& loaded,
                                                       int row, unsigned col) {
    const auto x = make_fragment<kMatrices>([&](int j) { return widen(loaded[j]); });
    const bool is_scored = kGated && params.scores != nullptr && row < params.size.row;
    const float score = is_scored ? params.scores[row] : 1;
    if constexpr (kIsForward && kGated) {
      const auto hidden = step.forward(x[0], x[1]);
      return {narrow<T>(make_fragment<kVectorSize<T>>([&](int i) { return hidden[i] * score; }))};
    } else if constexpr (kIsForward) {
      return {narrow<T>(step.forward(x[0]))};
    } else if constexpr (kGated) {
      float dot;
      const auto out = blocks::scored_backward<T>(step, x[0], x[1], x[2], score, dot);
      if (params.dots != nullptr) {
        dot = sum_over<Places<T, kThreads>::kLanesPerRow>(dot);
        if (is_scored && Places<T, kThreads>::col() == 0) {
          params.dots[col / kScaleBlock * params.size.row + row] = dot;
        }
      }
      return {narrow<T>(out.up), narrow<T>(out.gate), narrow<T>(out.hidden)};
    } else {
      const auto out = step.backward(x[0], x[1]);
      return {narrow<T>(out.up), narrow<T>(out.hidden)};
    }
  }
};

TX_DEVICE Corner corner_of(const QuantizeParams& params, int block) {
  const int row = block / params.square_cols;
  const auto start_of = [](int square) { return static_cast<unsigned>(square) * kScaleBlock; };
  return {static_cast<unsigned>(row / params.square_rows), start_of(row % params.square_rows),
          start_of(block % params.square_cols)};
}

template <class T, class Step>
__global__ void __launch_bounds__(Step::kThreads, Step::kTargets * sizeof(T) == 2 ? 4 : 2)
    quantize_kernel(const __grid_constant__ QuantizeParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 memory[];
  auto* const squares = reinterpret_cast<Square<T, Step::kThreads>*>(memory);
  // From the end, which the kernel before this one has left in L2.
  const Corner corner = corner_of(params, gridDim.x - 1 - blockIdx.x);
  wait_for_previous_kernel();
  Step::fill(params, corner, squares);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < Step::kTargets; ++i)
    squares[i].write(params.targets[i], corner, params.size.row, params.size.col);
#else
  __trap();
#endif
}

template <class Step>
void run(QuantizeParams params, const Context& context) {
  params.square_cols = Divisor(static_cast<int>(ceil_div(params.size.col, kScaleBlock)));
  params.square_rows = Divisor(static_cast<int>(ceil_div(params.size.row, kScaleBlock)));
  visit_floating(params.dtype, [&]<class T>(Type<T>) {
    if constexpr (Float16<T> || (std::is_same_v<T, float> && std::is_same_v<Step, Copy>)) {
      constexpr int kBytes = Step::kTargets * sizeof(Square<T, Step::kThreads>);
      const Coord& size = params.size;
      allow_shared_memory<quantize_kernel<T, Step>>(kBytes, context);
      launch(quantize_kernel<T, Step>,
             {size.inner * ceil_div(size.row, kScaleBlock) * ceil_div(size.col, kScaleBlock),
              Step::kThreads, kBytes},
             params, context);
    } else {
      throw std::logic_error("quantize: no kernel has this type");
    }
  });
}

template <bool kIsForward>
void run_hidden(QuantizeParams params, const Hidden& hidden, const Context& context) {
  params.size = hidden.size;
  params.dtype = hidden.up.dtype;
  params.input_rows = hidden.size.row;
  params.gating = hidden.gating;
  params.scores = hidden.scores;
  (hidden.gate ? run<HiddenStep<kIsForward, true>> : run<HiddenStep<kIsForward, false>>)(params,
                                                                                         context);
}

}  // namespace

void quantize(const MatrixView& input, const Coord& size, const int32_t* index, int64_t input_rows,
              const Target& target, const Context& context) {
  if (input.stride.row == 1 && input.stride.col > 1 && index == nullptr && !target.sums) {
    return quantize(input.transposed(), size.transposed(), nullptr, size.col,
                    {target.transposed, target.plain}, context);
  }
  QuantizeParams params{size,  {input},    {target},
                        index, input_rows, input.has_whole_vectors(size.col)};
  params.dtype = input.dtype;
  run<Copy>(params, context);
}

void quantize_normalised(const rows::NormForward& norm, DType dtype, const Target& target,
                         const Context& context) {
  const MatrixView& input = norm.sum ? norm.sum : norm.input;
  (input.dtype == dtype
       ? run<Normalise<false>>
       : run<Normalise<true>>)({.size = {1, 1, norm.rows, norm.cols},
                                .inputs = {input, norm.weight, norm.bias},
                                .targets = {target},
                                .statistics = norm.statistics,
                                .offset = norm.weight ? static_cast<float>(norm.offset) : 1,
                                .dtype = dtype},
                               context);
}

void quantize_hidden(const Hidden& hidden, const Context& context) {
  run_hidden<true>({.inputs = {hidden.up, hidden.gate}, .targets = {hidden.hidden}}, hidden,
                   context);
}

void quantize_hidden_backward(const Hidden& hidden, const MatrixView& grad, const Target& up_grad,
                              const Target& gate_grad, float* dots, const Context& context) {
  run_hidden<false>({.inputs = {grad, hidden.up, hidden.gate},
                     .targets = {up_grad, hidden.gate ? gate_grad : hidden.hidden, hidden.hidden},
                     .dots = dots},
                    hidden, context);
}

}  // namespace torch_ext::fp8
