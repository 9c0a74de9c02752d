// What an epilogue is made of. It is a struct of these operations, with kTraits and with
//
//   template <class Values> void operator()(Values& values) const {
//     values.each_part([&](const auto& part, auto& x, const auto& loaded...) {...}, inputs...);
//   }
//
// `x` has a thread's values in one row of the product, and `loaded` those of each input. Nothing
// here says where they come from: the Hopper kernel's registers, or a product in memory.
#pragma once

#include "kernels/core/stream.cuh"
#include "kernels/epilogues/traits.h"

namespace torch_ext::epilogues {

struct Plus {
  TX_DEVICE float operator()(float a, float b) const { return a + b; }
  TX_DEVICE double operator()(double a, double b) const { return a + b; }
};

struct Larger {
  TX_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over the lanes whose indices differ in the bits from kLow up to kHigh.
template <int kLow, int kHigh, class X, class Combine>
TX_DEVICE X over_lanes(X value, Combine combine) {
#pragma unroll
  for (int distance = kLow; distance < kHigh; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Where a thread's values lie. Neighbouring lanes hold the rest of a span of columns. The row may
// lie past the end, and so may some of the columns.
template <int kValues, int kLanesInSpan, int kRun = 1>
struct Part {
  static constexpr int kSize = kValues, kLanes = kLanesInSpan, kSpan = kSize * kLanes;
  int row, col;
  // From one run of neighbouring columns to the next.
  int step;
  int row_end, cols;
  unsigned lane;
  // Of the thread's parts in a strip of 16 rows.
  bool is_first, is_last;

  // Of value i, from `col`.
  TX_DEVICE int offset(int i) const { return i / kRun * step + i % kRun; }
  TX_DEVICE bool is_vector() const { return kRun == 1 && step == 1; }
  TX_DEVICE bool has(int i) const { return row < row_end && col + offset(i) < cols; }
  TX_DEVICE int nearest_row() const { return min(row, row_end - 1); }

  // Combines element(i) over the span, in four chains, which hide each other's latency.
  template <class Element, class Combine>
  TX_DEVICE auto fold(Element element, Combine combine) const {
    static_assert(kSize >= 4);
    auto chains = make_fragment<4>(element);
#pragma unroll
    for (int i = 4; i < kSize; ++i) chains[i % 4] = combine(chains[i % 4], element(i));
    return over_lanes<1, kLanes>(
        combine(combine(chains[0], chains[1]), combine(chains[2], chains[3])), combine);
  }
};

// A value for each row.
template <class X>
struct RowIn {
  const X* data;

  TX_DEVICE X load(const auto& part) const { return data[part.nearest_row()]; }
};

// A value for each column.
template <class T>
struct ColumnIn {
  const T* data;

  template <class P>
  TX_DEVICE auto load(const P& part) const {
    return make_fragment<P::kSize>([&](int i) {
      return convert<Wide<T>>(data[min(part.col + part.offset(i), part.cols - 1)]);
    });
  }
};

template <class T>
struct TypedTile {
  Tile tile;

  TX_DEVICE T* address(unsigned row, unsigned col) const {
    return row_address(static_cast<T*>(tile.data) + col, row, tile.row_bytes);
  }
};

// Each value of a tile is used once, so the hints keep it from pushing the operands out of L2.
template <class T>
struct TileIn : TypedTile<T> {
  // Past the end it repeats the last row. Beyond the columns are zeros, or a vector's padding.
  template <class P>
  TX_DEVICE Vector<T, P::kSize> load(const P& part) const {
    Vector<T, P::kSize> loaded;
    if (part.is_vector()) {
      const auto* words =
          reinterpret_cast<const uint4*>(this->address(part.nearest_row(), part.col));
#pragma unroll
      for (int i = 0; i < loaded.kBytes / kVectorBytes; ++i) loaded.words[i] = __ldcs(words + i);
      return loaded;
    }
    const int step = this->tile.col_step;
    const T* first = this->address(part.nearest_row(), part.col * step);
    return loaded.of(make_fragment<P::kSize>([&](int i) {
      return part.col + part.offset(i) < part.cols ? first[part.offset(i) * step] : T{};
    }));
  }
};

// It may be absent.
template <class T>
struct TileOut : TypedTile<T> {
  template <class P>
  TX_DEVICE void store(const P& part, const Fragment<Wide<T>, P::kSize>& x) const {
    if constexpr (P::kSize == kVectorSize<T>) {
      if (part.is_vector()) return store_vector(part, narrow<T>(x));
    }
    if (this->tile.data == nullptr) return;
    const int step = this->tile.col_step;
    T* first = this->address(part.row, part.col * step);
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      if (part.has(i)) first[part.offset(i) * step] = convert<T>(x[i]);
    }
  }

  // It keeps clear of branches, so that the compiler can interleave a whole strip.
  TX_DEVICE void store_vector(const auto& part, const Vector<T>& vector) const {
    const uint4& x = vector.words[0];
    asm volatile(
        "{.reg .pred p; setp.ne.s32 p, %5, 0; @p st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};}" ::
            "l"(this->address(part.row, part.col)),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w),
        "r"(int{part.has(0) && this->tile.data != nullptr}));
  }
};

// A value for each span of each row, as [span][row].
template <class X>
struct RowPartials {
  X* data;
  unsigned rows;

  // All of the span's lanes have the same.
  template <class P>
  TX_DEVICE void store(const P& part, const X& value) const {
    if (part.row >= part.row_end || part.lane % P::kLanes != 0) return;
    data[uint64_t{static_cast<unsigned>(part.col) / P::kSpan} * rows + part.row] = value;
  }

  template <class P>
  TX_DEVICE void add_up(const P& part, X own) const {
    store(part, over_lanes<1, P::kLanes>(own, Plus{}));
  }
};

// The columns' sums over each strip of 16 rows, for a dense product that is rounded. Their rows are
// padded to lines. They may be absent.
template <class T>
struct ColumnPartials {
  TileOut<Wide<T>> strips;

  // The caller keeps `sums` from one part to the next.
  template <class P>
  TX_DEVICE void add(const P& part, WideVector<T>& sums, const WideVector<T>& x) const {
    if (part.is_first) sums = {};
    if (part.row < part.row_end) sums = torch_ext::add(sums, x);
    if (!part.is_last || strips.tile.data == nullptr) return;
    sums = make_fragment<P::kSize>(
        [&](int i) { return over_lanes<P::kLanes, kWarpSize>(sums[i], Plus{}); });
    if (part.lane >= P::kLanes || part.col >= part.cols) return;
    Wide<T>* first = strips.address(static_cast<unsigned>(part.row) / kStripRows, part.col);
    part.is_vector() ? store_vector(first, sums) : store(first, part.step, P::kSize, sums);
  }
};

// What an epilogue sees of an input's load. Values in flight stay packed until then.
template <class X>
TX_DEVICE const X& opened(const X& loaded) {
  return loaded;
}

template <class T, int kSize>
TX_DEVICE auto opened(const Vector<T, kSize>& loaded) {
  if constexpr (kSize == kVectorSize<T>) {
    return widen(loaded);
  } else {
    return convert_each<Wide<T>>(loaded.unpack());
  }
}

}  // namespace torch_ext::epilogues
