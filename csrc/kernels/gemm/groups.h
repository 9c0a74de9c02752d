// Products over groups whose bounds only the device knows.
#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/adapted.h"
#include "kernels/reduce/indices.h"

namespace torch_ext::gemm {

// Where groups cut the rows, b has an inner matrix for each. Where they cut the sum, the result
// has. The bias has an outer one for each in both cases.
struct Groups {
  // count + 1 entries. Unless they rise within [0, length], a device assertion fails.
  reduce::Indices offsets;
  int64_t count;
  int64_t length;
  bool cut_sum;
  // The offsets are multiples of kScaleBlock, which spares a cut sum of FP8 its copy.
  bool on_blocks = false;
};

constexpr bool group_tile(Math math, ConsumerShape shape) {
  return shape == ConsumerShape{64, 128} || block_tile(math, shape) ||
         (traits_of(math).bytes() <= 2 && shape == ConsumerShape{64, 256});
}

// Where path_for gives Hopper. No operand is empty. There may be a term if the groups cut the rows
// of an `a` of 16 bits that is not gathered.
void run_grouped(Problem problem, const Groups& groups, const Forced& forced, Context& context,
                 std::span<const Term> terms = {});

// These two go before and after another library's product. The first checks the offsets. The second
// writes zeros for the rows in no group, or for the empty groups, which are whole vectors each.
void narrow_offsets(const Groups& groups, int32_t* offsets, const Context& context);
void clear_ungrouped(const Groups& groups, void* out, int64_t bytes_each, const Context& context);

}  // namespace torch_ext::gemm
