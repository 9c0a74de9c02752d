// The segmented scan of a window, which costs the same whatever the lengths of its segments. Rows
// are loaded side by side, and change lanes in shared memory, so that each lane folds a run of
// consecutive rows. It leaves its state after every row, where a segment finds it at its last.
#pragma once

#include "kernels/reduce/segmented/rows.cuh"
#include "kernels/reduce/segmented/windows.cuh"

namespace torch_ext::reduce {

// Only the floats of training get these kernels, to keep the build short.
template <class T>
inline constexpr bool kScans = std::is_same_v<ComputeType<T>, float>;

template <class Layout, class Operator, int kInputs>
class Scan {
  static constexpr int kRun = Layout::kRoundRows;
  static constexpr int kColLanes = 1 << Layout::kColLanesLog2;
  static constexpr int kRowLanes = kWarpSize / kColLanes;

 public:
  using T = typename Layout::T;
  using State = typename Operator::Local;
  using Window = Windows<Layout>;
  // Entry i is row i * row lanes + this lane's. Past the stretch it is undefined.
  using Loaded = Fragment<Fragment<T, kRun>, 2>;

  // A warp's shared memory.
  struct Memory {
    State slots[kRun * kWarpSize];
    typename Window::Marks marks;
  };

  TX_DEVICE Scan(const Partition& partition, const Place& place, const Stretch& stretch,
                 Memory& memory, const void* x, const void* w = nullptr)
      : partition_(partition),
        memory_(memory),
        window_(partition, stretch, memory.marks),
        rows_(stretch.row_end - stretch.row_begin),
        cols_(Layout::kSingle ? 1 : place.cols),
        first_col_(Layout::kSingle ? 0 : place.first_col) {
    const int64_t corner = place.outer * partition.segments.outer_stride +
                           stretch.row_begin * Layout::row_step(partition);
    inputs_[0] = static_cast<const T*>(x) + corner;
    inputs_[1] = static_cast<const T*>(w) + corner;
  }

  // Calls visit(window) for each window in which a segment ends, once its slots hold the states of
  // term(x, w). Their positions count from the stretch's first row.
  template <class Term, class Visit>
  TX_DEVICE void run(const Operator& op, Term term, Visit visit) {
    using Value = typename Operator::Value;
    // Of the rows since the last mark.
    State carry = Operator::identity();
#pragma unroll 1
    for (; window_.has_more(); window_.advance()) {
      const Loaded loaded = load();
      const bool has_ends = window_.mark_ends();
      if constexpr (kInputs > 0) {
        const auto terms = make_fragment<kRun>([&](int i) {
          return term(convert<Value>(loaded[0][i]), convert<Value>(loaded[1][i]));
        });
        carry = has_ends ? scan(op, terms, carry) : Operator::combine(carry, fold(op, terms));
      }
      if (has_ends) visit(window_);
    }
    window_.check();
  }

  // What is kept for a row of the window: its state, or any Kept that fits there.
  template <class Kept = State>
  TX_DEVICE Kept& slot(int row, int col = 0) const {
    static_assert(sizeof(Kept) <= sizeof(State));
    return reinterpret_cast<Kept&>(memory_.slots[row * kColLanes + col]);
  }

  // Of a segment that ends in the window.
  TX_DEVICE State state_of(Bounds bounds, int col) const {
    const bool has_rows = kInputs > 0 && bounds.begin < bounds.end;
    return has_rows ? slot(bounds.end - 1 - window_.begin, col) : Operator::identity();
  }

  TX_DEVICE Loaded load() const {
    const uint32_t row_step = Layout::row_step(partition_);
    const int first_row = window_.begin + row_lane();
    // Spare lanes repeat the last column.
    const int64_t first =
        uint64_t{row_step} * static_cast<uint32_t>(first_row) + first_col_ + min(col(), cols_ - 1);
    const int64_t step = uint64_t{row_step} * kRowLanes;
    Loaded loaded{};
    const auto load_rows = [&](auto is_inside) {
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const T* from = inputs_[input] + first;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          loaded[input][i] = is_inside(i) ? *from : T{};
          from = Layout::kSingle ? from + kWarpSize : advance(from, step);
        }
      }
    };
    if (window_.begin + Window::kRows <= rows_) {
      load_rows([](int) { return true; });
    } else {
      const int last = (rows_ - 1 - first_row) >> (5 - Layout::kColLanesLog2);
      load_rows([&](int i) { return i <= last; });
    }
    return loaded;
  }

 private:
  using Terms = Fragment<typename Operator::Value, kRun>;

  TX_DEVICE static int col() { return lane_id() % kColLanes; }
  TX_DEVICE static int row_lane() { return lane_id() / kColLanes; }

  TX_DEVICE State fold(const Operator& op, const Terms& terms) const {
    Fragment<State, 1> state{Operator::identity()};
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      state[0] = op.fold(state[0], terms[i], window_.begin + row_lane() + i * kRowLanes);
    combine_lanes<Operator>(state, Layout::kColLanesLog2, 5);
    return state[0];
  }

  // Returns the next carry.
  TX_DEVICE State scan(const Operator& op, Terms terms, State carry) const {
    using Value = typename Operator::Value;
    const int first = row_lane() * kRun;
    if constexpr (kRowLanes > 1) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) slot<Value>(i * kRowLanes, lane_id()) = terms[i];
      __syncwarp();
      terms = make_fragment<kRun>([&](int i) { return slot<Value>(first + i, col()); });
    }
    const uint32_t marks = window_.marks_from(first) & ~(~0U >> kRun);
    State state = row_lane() == 0 ? carry : Operator::identity();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      state = op.fold(state, terms[i], window_.begin + first + i);
      slot(first + i, col()) = state;
      if (marks & 1U << 31 >> i) state = Operator::identity();
    }
    if constexpr (kRowLanes > 1) state = join_runs(state, marks);
    __syncwarp();
    return state;
  }

  // The same scan over the runs' last states, which the first segment to end in a run still lacks.
  TX_DEVICE State join_runs(State state, uint32_t marks) const {
    const uint32_t marked = __ballot_sync(kAllLanes, marks != 0) | 1;
    const int nearest = (lane_id() - __clz(marked << (31 - lane_id()))) / kColLanes;
#pragma unroll
    for (int runs = 1; runs < kRowLanes; runs *= 2) {
      const State before = shuffle(state, lane_id() - runs * kColLanes);
      if (runs <= row_lane() - nearest) state = Operator::combine(before, state);
    }
    const State before = shuffle(state, lane_id() - kColLanes);
    if (marks != 0 && row_lane() > 0) {
      State& total = slot(row_lane() * kRun + __clz(marks), col());
      total = Operator::combine(before, total);
    }
    return shuffle(state, kWarpSize - kColLanes + col());
  }

  const Partition& partition_;
  Memory& memory_;
  Window window_;
  int rows_, cols_;
  int64_t first_col_;
  const T* inputs_[2];
};

}  // namespace torch_ext::reduce
