// How a warp works through its share of the segments.
//
// Rows and segment boundaries form one path, cut into equal shares (merge path), so every warp has
// the same work whatever the lengths. A warp takes 32 segments at a time and gives each as many
// lanes as suits most of them; the few that are longer then get the whole warp, one by one.
#pragma once

#include <bit>
#include <cassert>

#include "kernels/reduce/segmented/segments.h"
#include "kernels/reduce/warp.cuh"

// Unlike assert, this stays under NDEBUG.
#define TX_DEVICE_CHECK(condition, message) \
  ((condition) ? void() : __assert_fail("torch_ext: " message, __FILE__, __LINE__, __func__))

namespace torch_ext::reduce {

// A warp owns one share of one strand: one outer index and one tile of columns.
struct Partition {
  Segments segments;
  int shares;
  int64_t tiles;
  int tile_cols;
  // Lanes across a tile's columns. The other bits of a lane's index count rows and segments.
  int col_lanes_log2;
  int prefetch_bytes, prefetch_distance;

  TX_HOST_DEVICE int64_t warps() const { return segments.outer * tiles * shares; }
  LaunchShape shape(int warps_each = 1) const {
    return {ceil_div(warps() * warps_each * kWarpSize, kReduceThreads), kReduceThreads};
  }
};

// Lanes hold kSize columns each: a vector, or one element where the rows are not aligned.
template <int kSize>
inline constexpr int kBlocksPerSm = kSize == 1 ? 4 : 3;

template <class T, int kSize>
Partition make_partition(const Segments& segments, const Context& context) {
  const int64_t lanes = segments.width / kSize;
  const int64_t tiles = ceil_div(lanes, kWarpSize);
  const unsigned col_lanes = ceil_div(lanes, tiles);
  const int col_lanes_log2 = std::bit_width(col_lanes - 1);
  const int round_rows = kLoadsInFlight * kWarpSize >> col_lanes_log2;

  const int64_t resident = int64_t{context.sm_count()} * kBlocksPerSm<kSize> * kReduceThreads / kWarpSize * tune("WAVES", 1);
  // Overlapping segments can hold any number of rows, which only the device knows.
  const int64_t most_items = (segments.starts ? segments.rows * std::min(segments.count, resident) : segments.rows) + segments.count;
  const int64_t shares = std::max({std::min(resident / (segments.outer * tiles), most_items / (2 * round_rows)),
                                   ceil_div(segments.rows + segments.count, 1 << 30), int64_t{1}});
  const int round_bytes = round_up(round_rows * segments.width * sizeof(T), kVectorBytes);
  const int ahead = kSize == 1 && tiles <= tune("PFTILES", 1) && !segments.starts ? tune("AHEAD", policy_for(context).prefetch_rounds) : 0;
  return {segments, static_cast<int>(shares), tiles, static_cast<int>(col_lanes * kSize), col_lanes_log2,
          ahead > 0 ? round_bytes : 0, ahead * round_bytes};
}

// A warp's place in the partition. Neighbouring warps take neighbouring columns.
struct Place {
  int64_t outer;
  int64_t first_col;
  int cols;
  int share;
  // The warp with this strand's share s is first_warp + s * tiles.
  int64_t first_warp;

  TX_DEVICE Place(const Partition& partition, int64_t warp) {
    const int64_t tile = warp % partition.tiles;
    outer = warp / partition.tiles / partition.shares;
    share = warp / partition.tiles - outer * partition.shares;
    first_col = tile * partition.tile_cols;
    cols = min(partition.segments.width - first_col, int64_t{partition.tile_cols});
    first_warp = warp - share * partition.tiles;
  }
};

TX_DEVICE int64_t warp_index() {
  return int64_t{blockIdx.x} * (kReduceThreads / kWarpSize) + __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

// A segment that runs through several shares.
struct Chain {
  int64_t segment;
  int64_t rows;
  int first_share, last_share;
};

// A stretch of the path. Its segments are numbered from 0; the first may have begun in an earlier
// share (the head), and the last may go on in a later one (the tail).
class Share {
 public:
  int64_t first_segment;
  int segments;
  int64_t row_begin, row_end;
  bool has_head, has_tail;

  TX_DEVICE Share(const Partition& partition, int index) : all_(partition.segments) {
    origin_ = all_.offsets[0];
    const int64_t last = all_.offsets[all_.count];
    TX_DEVICE_CHECK(0 <= origin_ && origin_ <= last && (all_.starts || last <= all_.rows),
                    "segments must be in order and lie within the rows");
    const int64_t path = last - origin_ + all_.count;
    length_ = max(ceil_div(path, partition.shares), int64_t{1});
    TX_DEVICE_CHECK(length_ <= 1 << 30, "the overlapping segments hold too many rows");
    const Fragment<int64_t, 2> cut{min(index * length_, path), min((index + 1) * length_, path)};
    const auto ended = partition.shares == 1 ? Fragment<int64_t, 2>{0, all_.count} : segments_ended_before(cut);
    first_segment = ended[0];
    row_begin = origin_ + cut[0] - ended[0];
    row_end = origin_ + cut[1] - ended[1];
    const int64_t first_begin = all_.offsets[ended[0]];
    const bool goes_on = all_.offsets[ended[1]] < row_end;
    TX_DEVICE_CHECK(ended[0] <= ended[1] && row_begin <= row_end && (ended[1] < all_.count || !goes_on),
                    "segments must be in order and lie within the rows");
    segments = ended[1] - ended[0] + goes_on;
    has_head = first_begin < row_begin;
    has_tail = goes_on && !(has_head && segments == 1);
  }

  TX_DEVICE bool is_head(int segment) const { return has_head && segment == 0; }
  TX_DEVICE bool is_cut(int segment) const { return is_head(segment) || (has_tail && segment == segments - 1); }

  TX_DEVICE Chain chain(int segment) const {
    const int64_t s = first_segment + segment;
    const int64_t begin = all_.offsets[s];
    const int64_t end = all_.offsets[s + 1];
    return {s, end - begin, static_cast<int>((begin - origin_ + s) / length_),
            static_cast<int>((end - origin_ + s) / length_)};
  }

  // How many rows of the segment lie before this share.
  TX_DEVICE int64_t rows_before(int segment) const {
    return is_head(segment) ? row_begin - all_.offsets[first_segment] : 0;
  }

 private:
  // Two 32-ary searches at once. On unsorted offsets they still stay in bounds and agree between
  // neighbouring warps, so some warp checks every segment.
  TX_DEVICE Fragment<int64_t, 2> segments_ended_before(const Fragment<int64_t, 2>& cut) const {
    Fragment<int64_t, 2> low{0, 0};
    for (int shift = (63 - __clzll(all_.count | 1)) / 5 * 5; shift >= 0; shift -= 5) {
      const auto ended = make_fragment<2>([&](int i) {
        const int64_t count = low[i] + (int64_t{lane_id() + 1} << shift);
        return count <= all_.count && all_.offsets[count] - origin_ + count <= cut[i];
      });
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        low[i] += int64_t{__ffs(~__ballot_sync(kAllLanes, ended[i]) | 1U << 31) - 1} << shift;
      }
    }
    return low;
  }

  const Segments& all_;
  int64_t origin_;
  int64_t length_;
};

// One segment's rows within a share, as one lane sees them.
struct Piece {
  int segment;
  int64_t first_row;
  int rows;
  // False for lanes that only keep the others company in shuffles. Their `rows` is 0.
  bool active;
  int row_lanes_log2;
  // This lane takes rows row_lane, row_lane + row_lanes, ...
  int row_lane;
};

struct WalkOptions {
  // Writers give a segment a few lanes at least: one lane each would scatter their stores.
  int min_lanes_log2 = 0;
  bool cut_segments_only = false;
};

// Calls visit(piece) with all lanes, until every segment of the share has been seen.
template <class Visit>
TX_DEVICE void walk(const Partition& partition, const Share& share, bool has_cols, WalkOptions options, Visit visit) {
  const Segments& all = partition.segments;
  const int lane = lane_id();
  const int most_log2 = 5 - partition.col_lanes_log2;
  const int least_log2 = max(options.min_lanes_log2 - partition.col_lanes_log2, 0);
  const int lane_in_rows = lane >> partition.col_lanes_log2;
  const int step = options.cut_segments_only ? max(share.segments - 1, 1) : kWarpSize;
  const auto load_bounds = [&](int first) {
    const int64_t s = share.first_segment + min(first + lane, share.segments - 1);
    return Fragment<int64_t, 2>{all.offsets[s], all.offsets[s + 1]};
  };
  if (share.segments == 0) return;

  auto next_bounds = load_bounds(0);
  for (int first = 0; first < share.segments; first += step) {
    const auto [begin, end] = next_bounds.values;
    if (first + step < share.segments) next_bounds = load_bounds(first + step);
    const int count = options.cut_segments_only ? share.is_cut(first) : min(share.segments - first, kWarpSize);
    const int64_t shift = all.starts ? all.starts[share.first_segment + min(first + lane, share.segments - 1)] - begin : 0;
    TX_DEVICE_CHECK(0 <= begin + shift && begin <= end && end + shift <= all.rows,
                    "segments must be in order and lie within the rows");
    const int64_t first_row = max(begin, share.row_begin);
    const int rows = lane < count ? max(min(end, share.row_end) - first_row, int64_t{0}) : 0;

    // The fewest passes, each of which costs one trip to memory.
    int lanes_log2 = most_log2;
    unsigned too_long = 0;
    for (int candidate = most_log2 - 1, fewest = count; candidate >= least_log2; --candidate) {
      const unsigned mask = __ballot_sync(kAllLanes, rows > kLoadsInFlight << candidate);
      const int passes = ((count - 1) >> (most_log2 - candidate)) + 1 + __popc(mask);
      if (passes < fewest) {
        fewest = passes;
        lanes_log2 = candidate;
        too_long = mask;
      }
    }

    for (int next = 0; next < count || too_long != 0;) {
      int source;
      bool active = has_cols;
      if (next < count) {
        source = next + (lane_in_rows >> lanes_log2);
        active = active && source < count && (too_long >> source & 1) == 0;
        next += 1 << (most_log2 - lanes_log2);
      } else {
        source = __ffs(too_long) - 1;
        too_long &= too_long - 1;
        lanes_log2 = most_log2;
      }
      const int source_rows = __shfl_sync(kAllLanes, rows, source);
      visit(Piece{first + source, __shfl_sync(kAllLanes, first_row + shift, source),
                  active ? source_rows : 0, active, lanes_log2, lane_in_rows & ((1 << lanes_log2) - 1)});
    }
  }
}

}  // namespace torch_ext::reduce
