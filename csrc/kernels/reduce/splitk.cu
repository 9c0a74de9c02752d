// Split-K reduction of strided partials.
#include "kernels/reduce/slices.cuh"
#include "kernels/reduce/splitk.h"

namespace torch_ext::reduce {

// Cuts the partials into `chunks` runs. Chunk i lands at outer index i * size.outer.
template <class T>
struct StridedLocator {
  static constexpr bool kHasWholeVectors = false;
  static constexpr bool kIsFlat = false;
  Coord size;
  Partials partials;
  int64_t chunks;
  int64_t chunk_length;

  TX_DEVICE Slices<T> operator()(int64_t item) const {
    Coord at;
    at.col = pop_digit(item, ceil_div(size.col, kVectorSize<T>)) * kVectorSize<T>;
    at.row = pop_digit(item, size.row);
    at.inner = pop_digit(item, size.inner);
    at.outer = pop_digit(item, size.outer);
    if (item >= chunks) return {};
    const int64_t begin = item * chunk_length;
    const T* first = static_cast<const T*>(partials.first.data) + at.dot(partials.first.stride);
    at.outer += item * size.outer;
    return {first + begin * partials.stride,
            min(chunk_length, partials.count - begin),
            partials.stride,
            partials.first.stride.col,
            static_cast<int>(min(size.col - at.col, int64_t{kVectorSize<T>})),
            at};
  }
};

// For a result of one contiguous row. With a few partials, finding an item's four indices would
// take longer than memory does.
template <class T>
struct FlatLocator {
  static constexpr bool kHasWholeVectors = false;
  static constexpr bool kIsFlat = true;
  int64_t cols;
  Partials partials;

  TX_DEVICE Slices<T> operator()(int64_t item) const {
    const int64_t col = item * kVectorSize<T>;
    return {static_cast<const T*>(partials.first.data) + col,
            col < cols ? partials.count : 0,
            partials.stride,
            1,
            static_cast<int>(min(cols - col, int64_t{kVectorSize<T>})),
            {0, 0, 0, col}};
  }
};

// In one launch.
template <class T, class Compute>
void sum_whole(const Coord& size, const Partials& partials, int64_t items, int lanes,
               const Output& output, const Context& context) {
  const auto sum_by = [&](const auto& locator) {
    // With few loads for each thread, it takes more threads to keep memory busy.
    if constexpr (std::is_same_v<T, float> && std::is_same_v<Compute, float>) {
      constexpr int kFew = kSlicesInFlight / 2;
      if (partials.count <= kFew) {
        return sum_slices<T, Compute, kFew>(locator, items, lanes, output, context);
      }
    }
    sum_slices<T, Compute>(locator, items, lanes, output, context);
  };
  if constexpr (std::is_same_v<T, float> && std::is_same_v<Compute, float>) {
    if (size.volume() == size.col && partials.first.stride.col == 1) {
      return sum_by(FlatLocator<T>{size.col, partials});
    }
  }
  sum_by(StridedLocator<T>{size, partials, 1, partials.count});
}

template <class T, class Compute>
void sum_partials(const Coord& size, const Partials& partials, const Output& output,
                  Context& context) {
  // More lanes would leave a block less than 64 contiguous bytes of each slice.
  constexpr int kMaxLanes = 64;
  const int64_t items = size.volume() / size.col * ceil_div(size.col, kVectorSize<T>);
  const int64_t resident_threads = int64_t{context.sm_count()} * 1024;
  const int useful_lanes = lanes_for(partials.count, kMaxLanes);
  const int lanes =
      std::min<int64_t>(useful_lanes, std::bit_ceil<uint64_t>(ceil_div(resident_threads, items)));

  // A small result cannot fill the device by itself, so a first pass shortens a long stack.
  const int64_t rounds = ceil_div(partials.count, lanes * kSlicesInFlight);
  const int64_t chunks = std::min(rounds, resident_threads / (items * lanes));
  if (rounds <= 4 || chunks < 2) {
    return sum_whole<T, Compute>(size, partials, items, lanes, output, context);
  }
  const MatrixView sums =
      allocate_matrix({chunks * size.outer, size.inner, size.row, size.col},
                      sizeof(Compute) == 8 ? DType::Double : DType::Float, kVectorBytes, context);
  const StridedLocator<T> chunked{size, partials, chunks, ceil_div(partials.count, chunks)};
  sum_slices<T, Compute>(chunked, chunks * items, lanes, Output{.out = sums}, context);
  sum_partials<Compute, Compute>(size, {sums, chunks, size.outer * sums.stride.outer}, output,
                                 context);
}

void splitk_reduce(const Coord& size, const Partials& partials, const Output& output,
                   Context& context) {
  const bool wide = output.out.dtype == DType::Double || output.c.dtype == DType::Double;
  visit_floating(partials.first.dtype, [&]<class T>(Type<T>) {
    if constexpr (!std::is_same_v<T, double>) {
      if (!wide) return sum_partials<T, float>(size, partials, output, context);
    }
    sum_partials<T, double>(size, partials, output, context);
  });
}

}  // namespace torch_ext::reduce
