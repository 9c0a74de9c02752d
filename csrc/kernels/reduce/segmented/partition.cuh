// How the work is cut up. Rows and segment boundaries form one path, and each warp gets an equal
// share of it (merge path), whatever the lengths of the segments.
#pragma once

#include <bit>

#include "kernels/core/launch.cuh"
#include "kernels/reduce/segmented/segments.h"
#include "kernels/reduce/warp.cuh"

namespace torch_ext::reduce {

// A warp owns one share of one strand: one outer index and one tile of columns.
struct Partition {
  Segments segments;
  int shares;
  int64_t tiles;
  int tile_cols;
  // Lanes across a tile's columns. The other bits of a lane's index count rows and segments.
  int col_lanes_log2;
  // A boundary costs as much as this many rows.
  int weight;

  TX_HOST_DEVICE int64_t warps() const { return segments.outer * tiles * shares; }
  LaunchShape shape() const {
    return {ceil_div(warps() * kWarpSize, kReduceThreads), kReduceThreads};
  }
};

// How lanes hold the columns of rows of T.
enum class Columns {
  // The rows are single values. Knowing that at compile time saves many instructions.
  Single,
  Elements,
  Vectors,
};

template <class Element, Columns kColumns>
struct LaneLayout {
  using T = Element;
  static constexpr bool kSingle = kColumns == Columns::Single;
  // Columns for each lane.
  static constexpr int kSize = kColumns == Columns::Vectors ? kVectorSize<T> : 1;
  static constexpr int kBlocksPerSm = kSingle ? 3 : kSize == 1 ? 4 : 2;
  // The rows that a lane loads before it waits for any.
  static constexpr int kRoundRows =
      sizeof(T) == 4 || sizeof(T) * kSize == 2 ? 2 * kLoadsInFlight : kLoadsInFlight;
  // What a segment costs beside its rows, in rows: the more, the fewer bytes a row has.
  static constexpr int kSegmentCost = kSingle ? 8 : kSize == 1 ? 16 : 8;

  TX_DEVICE static uint32_t width(const Partition& partition) {
    return kSingle ? 1 : partition.segments.width;
  }
  // What a row adds to a piece's offset.
  TX_DEVICE static uint32_t row_step(const Partition& partition) {
    return kSingle ? 1 : partition.segments.row_stride;
  }
  TX_DEVICE static int col_lanes_log2(const Partition& partition) {
    return kSingle ? 0 : partition.col_lanes_log2;
  }
};

// Even tiles for a row that takes `lanes` lanes.
struct Tiling {
  int64_t tiles;
  int col_lanes, col_lanes_log2;

  explicit Tiling(int64_t lanes)
      : tiles(ceil_div(lanes, kWarpSize)),
        col_lanes(ceil_div(lanes, tiles)),
        col_lanes_log2(std::bit_width(col_lanes - 1U)) {}
};

template <class Layout>
Partition make_partition(const Segments& segments, int weight, const Context& context) {
  constexpr int kSize = Layout::kSize;
  const auto [tiles, col_lanes, col_lanes_log2] = Tiling(segments.width / kSize);
  const int round_rows = Layout::kRoundRows * kWarpSize >> col_lanes_log2;

  const int64_t resident =
      int64_t{context.sm_count()} * Layout::kBlocksPerSm * kReduceThreads / kWarpSize;
  const int64_t path = segments.rows + weight * segments.count;
  // Overlapping segments can hold any number of rows, which only the device knows.
  const int64_t longest_path = segments.starts ? path * std::min(segments.count, resident) : path;
  const int64_t shares =
      std::max({std::min(resident / (segments.outer * tiles), longest_path / round_rows),
                ceil_div(path, 1 << 30), int64_t{1}});
  return {segments, static_cast<int>(shares), tiles, col_lanes * kSize, col_lanes_log2, weight};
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
  return int64_t{blockIdx.x} * (kReduceThreads / kWarpSize) +
         __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

// A segment that runs through several shares.
struct Chain {
  int64_t segment;
  int64_t rows;
  int first_share, last_share;
};

// Whole or clipped segments, which follow each other, and their rows.
struct Stretch {
  int64_t first_segment;
  int segments;
  int64_t row_begin, row_end;
};

// A warp's part of the path. Its segments are numbered from 0; the first may have begun in an
// earlier share (the head), and the last may go on in a later one (the tail).
class Share : public Stretch {
 public:
  // -1 where there is none. One segment may be both.
  int head, tail;

  TX_DEVICE Share(const Partition& partition, int index)
      : all_(partition.segments), weight_(partition.weight) {
    origin_ = all_.offsets[0];
    const int64_t last = all_.offsets[all_.count];
    TX_DEVICE_CHECK(0 <= origin_ && origin_ <= last && (all_.starts || last <= all_.rows),
                    "segments must be in order and lie within the rows");
    const int64_t path = position(last, all_.count);
    length_ = max(ceil_div(path, partition.shares), int64_t{1});
    TX_DEVICE_CHECK(length_ <= 1 << 30, "the overlapping segments hold too many rows");
    const Fragment<int64_t, 2> cut{min(index * length_, path), min((index + 1) * length_, path)};
    const auto ended =
        partition.shares == 1 ? Fragment<int64_t, 2>{0, all_.count} : segments_ended_before(cut);
    first_segment = ended[0];
    // A cut may fall within a boundary, past the segment's last row.
    const auto row_at = [&](int i) {
      return min(origin_ + cut[i] - ended[i] * weight_,
                 all_.offsets[min(ended[i] + 1, all_.count)]);
    };
    const int64_t first_begin = all_.offsets[ended[0]];
    const int64_t last_begin = all_.offsets[ended[1]];
    row_begin = row_at(0);
    row_end = row_at(1);
    const bool goes_on = last_begin < row_end;
    // The walk clips every piece to these rows, and chains begin at these offsets.
    TX_DEVICE_CHECK(ended[0] <= ended[1] && origin_ <= min(first_begin, last_begin) &&
                        origin_ <= row_begin && row_begin <= row_end && row_end <= last &&
                        (ended[1] < all_.count || !goes_on),
                    "segments must be in order and lie within the rows");
    segments = ended[1] - ended[0] + goes_on;
    head = first_begin < row_begin ? 0 : -1;
    tail = goes_on ? segments - 1 : -1;
  }

  TX_DEVICE bool is_head(int segment) const { return segment == head; }
  TX_DEVICE bool is_cut(int segment) const { return is_head(segment) | (segment == tail); }

  TX_DEVICE Chain chain(int segment) const {
    const int64_t s = first_segment + segment;
    const int64_t begin = all_.offsets[s];
    const int64_t end = all_.offsets[s + 1];
    return {s, end - begin, static_cast<int>(position(begin, s) / length_),
            static_cast<int>((position(end, s + 1) - 1) / length_)};
  }

  // Without the head and the tail.
  TX_DEVICE Stretch uncut() const {
    const int first = head + 1;
    const int count = max(segments - first - (tail >= 0), 0);
    const auto clipped = [&](int segment) {
      return min(max(all_.offsets[first_segment + segment], row_begin), row_end);
    };
    if (count == 0) return {first_segment, 0, row_begin, row_begin};
    return {first_segment + first, count, clipped(first), clipped(first + count)};
  }

  // How many rows of the segment lie before this share.
  TX_DEVICE int64_t rows_before(int segment) const {
    return is_head(segment) ? row_begin - all_.offsets[first_segment] : 0;
  }

 private:
  TX_DEVICE int64_t position(int64_t row, int64_t boundaries) const {
    return row - origin_ + boundaries * weight_;
  }

  // Two 32-ary searches at once. On unsorted offsets they still stay in bounds and agree between
  // neighbouring warps, so some warp checks every segment.
  TX_DEVICE Fragment<int64_t, 2> segments_ended_before(const Fragment<int64_t, 2>& cut) const {
    Fragment<int64_t, 2> low{0, 0};
    for (int shift = (63 - __clzll(all_.count | 1)) / 5 * 5; shift >= 0; shift -= 5) {
      const auto ended = make_fragment<2>([&](int i) {
        const int64_t count = low[i] + (int64_t{lane_id() + 1} << shift);
        return count <= all_.count && position(all_.offsets[count], count) <= cut[i];
      });
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        low[i] += int64_t{__ffs(~__ballot_sync(kAllLanes, ended[i]) | 1U << 31) - 1} << shift;
      }
    }
    return low;
  }

  const Segments& all_;
  int weight_;
  int64_t origin_;
  int64_t length_;
};

}  // namespace torch_ext::reduce
