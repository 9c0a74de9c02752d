// What the host hands the Hopper kernel for a grouped product.
#pragma once

#include "kernels/gemm/groups.h"
#include "kernels/gemm/hopper/params.h"

namespace torch_ext::gemm::hopper {

// A group's part of the sum, or the rows from a tile's first to the end of its group.
struct alignas(16) Span {
  static constexpr int kNoGroup = -1;

  int begin, end, group;
  // Of the result.
  int matrix;
};

// Those fields of a schedule that depend on the offsets.
struct TileCount {
  int items, claims, full_bands;
  Divisor last_band_rows;
};

// The base is the schedule of the most tiles that any offsets can give, and sizes the grid.
struct GroupSchedule : Schedule {
  // These two are written by the kernel before.
  TileCount* count;
  // For each group if they cut the sum. Else for each row of tiles, whose origin.row is its number.
  Span* spans;
  bool cuts_sum, on_blocks;

  // All else stays a parameter of the kernel, and takes no register.
  TX_HOST_DEVICE Schedule exact() const {
    Schedule schedule = *this;
    schedule.items = count->items;
    schedule.claims = count->claims;
    schedule.order.full_bands = count->full_bands;
    schedule.order.last_band_rows = count->last_band_rows;
    schedule.whole_tiles = std::numeric_limits<int>::max();
    return schedule;
  }
};

// The operand that two warps copy row by row, since TMA cannot follow an index.
struct GatherJob {
  // Null if there is no such operand.
  const int32_t* index;
  const char* data;
  unsigned row_bytes;
  int cols;
  bool is_of_b;
  // Of the tile's side.
  int boxes;
};

struct GroupProducerParams {
  TmaParams tma;
  GatherJob gather;
  bool cuts_sum;
};

using GroupedParams = KernelParams<GroupSchedule, GroupProducerParams>;
using GroupedLaunch = void(ConsumerShape shape, const GroupedParams& params,
                           const Context& context);

// A group may start anywhere, and TMA only on a vector, so the groups must cut the stored rows.
void orient_for_groups(Problem& problem, const Groups& groups);

// Of an oriented problem, for groups of the mean size.
Shape grouped_shape(const Problem& problem, const Groups& groups, const Context& context);

// Launches all that comes before the product itself.
GroupedParams prepare_grouped(Problem problem, const Groups& groups, const Plan& plan,
                              Context& context);

// Checks the offsets, fills `count` and `spans`, and clears the counter. `tile_rows` are one
// block's.
void cut_groups(const Groups& groups, const GroupSchedule& schedule, int tile_rows,
                const Context& context);

}  // namespace torch_ext::gemm::hopper
