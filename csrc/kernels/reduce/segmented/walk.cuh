// How a warp works through its share. It takes 32 segments at a time and gives each as many lanes
// as suits most of them; the few that are longer then get the whole warp, one by one.
#pragma once

#include "kernels/reduce/segmented/partition.cuh"

namespace torch_ext::reduce {

// One segment's rows within a share, as one lane sees them.
struct Piece {
  int segment;
  // Of its first row, in steps of the layout from row 0.
  int64_t offset;
  int rows;
  // False for lanes that only keep the others company in shuffles. Their `rows` is 0.
  bool active;
  int row_lanes_log2;
  // This lane takes rows row_lane, row_lane + row_lanes, ...
  int row_lane;
};

struct WalkOptions {
  // The most rows of a segment for each of its lanes.
  int lane_rows;
  bool cut_segments_only = false;
};

// How a batch of segments is dealt to the lanes.
struct Deal {
  int row_lanes_log2;
  // The segments that get the whole warp instead.
  unsigned too_long;
};

// Finds the fewest passes. `rows` is the lane's segment's.
TX_DEVICE Deal deal_lanes(int rows, int count, int lane_rows, int most_log2) {
  Deal best{most_log2, 0};
  int fewest = count;
#pragma unroll 1
  for (int lanes_log2 = 0; lanes_log2 < most_log2; ++lanes_log2) {
    const unsigned too_long = __ballot_sync(kAllLanes, rows > lane_rows << lanes_log2);
    const int passes = ((count - 1) >> (most_log2 - lanes_log2)) + 1 + __popc(too_long);
    if (passes < fewest) {
      fewest = passes;
      best = {lanes_log2, too_long};
    }
    // More lanes would double the passes for the short segments.
    if (2 * (passes - __popc(too_long)) > fewest) break;
  }
  return best;
}

// Calls visit(piece) with all lanes, until every segment of the share has been seen.
template <class Layout, class Visit>
TX_DEVICE void walk(const Partition& partition, const Share& share, bool has_cols,
                    WalkOptions options, Visit visit) {
  const Segments& all = partition.segments;
  const int lane = lane_id();
  const int col_lanes_log2 = Layout::col_lanes_log2(partition);
  const int most_log2 = 5 - col_lanes_log2;
  const int lane_in_rows = lane >> col_lanes_log2;
  const int step = options.cut_segments_only ? max(share.segments - 1, 1) : kWarpSize;
  const auto segment_of_lane = [&](int first) {
    return share.first_segment + min(first + lane, share.segments - 1);
  };
  if (share.segments == 0) return;

  bool is_valid = true;
  auto next_bounds = all.offsets.pair(segment_of_lane(0));
#pragma unroll 1
  for (int first = 0; first < share.segments; first += step) {
    const auto [begin, end] = next_bounds;
    next_bounds = all.offsets.pair(segment_of_lane(first + step));
    const int count =
        options.cut_segments_only ? share.is_cut(first) : min(share.segments - first, kWarpSize);
    int64_t shift = 0;
    const int64_t first_row = max(begin, share.row_begin);
    const int64_t end_row = min(end, share.row_end);
    is_valid &= first_row <= end_row;
    if (all.starts) {
      const int64_t start = all.starts[segment_of_lane(first)];
      is_valid &= 0 <= start && start <= all.rows - (end - begin) && begin >= 0;
      shift = start - begin;
    }
    const int rows = is_valid && lane < count ? end_row - first_row : 0;
    const int64_t offset = (first_row + shift) * Layout::row_step(partition);

    const Deal deal = deal_lanes(rows, count, options.lane_rows, most_log2);
    int lanes_log2 = deal.row_lanes_log2;
    unsigned too_long = deal.too_long;
    const unsigned dealt = ~too_long & (count == kWarpSize ? kAllLanes : (1U << count) - 1);
#pragma unroll 1
    for (int next = 0; next < count || too_long != 0; next += 1 << (most_log2 - lanes_log2)) {
      int source = next + (lane_in_rows >> lanes_log2);
      bool active = has_cols & (dealt >> source & 1);
      if (next >= count) {
        source = 31 - __clz(too_long);
        too_long ^= 1U << source;
        lanes_log2 = most_log2;
        active = has_cols;
      }
      const int source_rows = shuffle(rows, source);
      visit(Piece{first + source, shuffle(offset, source), active ? source_rows : 0, active,
                  lanes_log2, lane_in_rows & ((1 << lanes_log2) - 1)});
    }
  }
  // Outside the loop, where the call does not crowd the registers. Bad segments were left empty.
  TX_DEVICE_CHECK(is_valid, "segments must be in order and lie within the rows");
}

}  // namespace torch_ext::reduce
