// How a warp works through narrow rows, where dealing lanes to segments costs more than the rows
// do. It takes a fixed window of rows at a time, and marks the last row of each segment in it.
#pragma once

#include "kernels/reduce/segmented/partition.cuh"

namespace torch_ext::reduce {

// A segment's rows, counted from the first of the stretch.
struct Bounds {
  int begin, end;
};

// How far ahead what belongs to a segment is prefetched. Prefetching the rows only costs time.
inline constexpr int kSegmentsAhead = 64;

// A window has kRun rows for each lane. An odd run keeps the lanes in different banks.
template <class Element, int kLanesLog2, int kRun = kLanesLog2 == 0 ? 15 : 31>
struct WindowLayout : LaneLayout<Element, kLanesLog2 == 0 ? Columns::Single : Columns::Elements> {
  static constexpr int kColLanesLog2 = kLanesLog2;
  static constexpr int kRoundRows = kRun;
  static constexpr int kWindowRows = kRun * kWarpSize >> kLanesLog2;
  static constexpr int kBlocksPerSm = kLanesLog2 == 0 ? 4 : 3;
  static constexpr int kSegmentCost = kLanesLog2 == 0 && sizeof(Element) == 2 ? 16 : 8;
};

template <class Layout>
class Windows {
 public:
  static constexpr int kRows = Layout::kWindowRows;
  static constexpr int kWords = ceil_div(kRows, kWarpSize) + 1;
  // A bit for each row, from the top bit of a word down, and a spare word.
  using Marks = uint32_t[kWords];

  // The window's first row.
  int begin = 0;
  // The segments that end in it.
  int first_ended = 0, last_ended = -1;
  // The first row of the first of these.
  int open_since = 0;

  TX_DEVICE Windows(const Partition& partition, const Stretch& stretch, Marks& marks)
      : partition_(partition), stretch_(stretch), marks_(marks) {}

  TX_DEVICE bool has_more() const { return last_ended + 1 < stretch_.segments; }
  TX_DEVICE void advance() { begin += kRows; }

  // Whether any segment ends in the window. Bad segments end the walk.
  TX_DEVICE bool mark_ends() {
    const int end = begin + kRows;
    const int lane = lane_id();
    if (next_.end > end) return false;
    __syncwarp();
    if (lane < kWords) marks_[lane] = 0;
    __syncwarp();
    first_ended = last_ended + 1;
    open_since = next_.begin;
    int count = kWarpSize;
    Bounds own;
#pragma unroll 1
    while (count == kWarpSize) {
      const int segment = last_ended + 1 + lane;
      own = bounds(segment, is_valid_);
      prefetch_bounds(segment);
      const bool ends = segment < stretch_.segments && own.end <= end;
      const uint32_t row = own.end - 1 - begin;
      if (ends && own.begin < own.end && row < kRows)
        atomicOr(&marks_[row / kWarpSize], 1U << 31 >> row % kWarpSize);
      count = __popc(__ballot_sync(kAllLanes, ends));
      last_ended += count;
    }
    next_ = shuffle(own, count);
    __syncwarp();
    if (__all_sync(kAllLanes, is_valid_)) return last_ended >= first_ended;
    last_ended = stretch_.segments;
    return false;
  }

  // The marks of 32 rows from `row` of the window on.
  TX_DEVICE uint32_t marks_from(uint32_t row) const {
    return __funnelshift_l(marks_[row / kWarpSize + 1], marks_[row / kWarpSize], row);
  }

  // Calls visit(segment, column, bounds) in some lane, for each column of each ended segment.
  template <class Visit>
  TX_DEVICE void for_each_ended(int cols, Visit visit) const {
    // Exact for the 1024 items that a batch of segments can have.
    const int reciprocal = 65535U / cols + 1;
#pragma unroll 1
    for (int first = first_ended; first <= last_ended; first += kWarpSize) {
      int checked = 1;
      const Bounds own = bounds(first + lane_id(), checked);
      if constexpr (Layout::kSingle) {
        if (first + lane_id() <= last_ended) visit(first + lane_id(), 0, own);
      } else {
        const int items = min(last_ended + 1 - first, kWarpSize) * cols;
#pragma unroll 1
        for (int item = lane_id(); item - lane_id() < items; item += kWarpSize) {
          const int source = item * reciprocal >> 16;
          const Bounds found = shuffle(own, source);
          if (item < items) visit(first + source, item - source * cols, found);
        }
      }
    }
  }

  TX_DEVICE void check() const {
    TX_DEVICE_CHECK(is_valid_, "segments must be in order and lie within the rows");
  }

 private:
  TX_DEVICE Bounds bounds(int segment, int& is_valid) const {
    const auto [first, second] = partition_.segments.offsets.pair(
        stretch_.first_segment + min(segment, stretch_.segments - 1));
    const int64_t row_begin = max(first, stretch_.row_begin);
    const int64_t row_end = min(second, stretch_.row_end);
    is_valid &= row_begin <= row_end;
    return {static_cast<int>(row_begin - stretch_.row_begin),
            static_cast<int>(row_end - stretch_.row_begin)};
  }

  // Each batch of bounds decides whether the next is needed, so misses would come one by one.
  TX_DEVICE void prefetch_bounds(int segment) const {
    const int ahead = segment + kSegmentsAhead;
    if (ahead < stretch_.segments)
      prefetch_to_l2(partition_.segments.offsets.address(stretch_.first_segment + ahead));
  }

  const Partition& partition_;
  const Stretch& stretch_;
  Marks& marks_;
  // The first segment that has not ended. Its end is 0 until it has been read.
  Bounds next_{0, 0};
  int is_valid_ = 1;
};

}  // namespace torch_ext::reduce
