// Sorts the slots by expert, as a graph's edges are sorted by one of their ends.
#include "kernels/blocks/routing.h"
#include "kernels/core/launch.cuh"
#include "kernels/reduce/edges/kernels.h"

namespace torch_ext::blocks {
namespace {

constexpr int kRoutingThreads = 256;

struct RoutingParams {
  Routing routing;
  const int32_t* sorted_slots;
};

__global__ void __launch_bounds__(kRoutingThreads)
    routing_kernel(const __grid_constant__ RoutingParams params) {
  const Routing& routing = params.routing;
  const int64_t place = int64_t{blockIdx.x} * kRoutingThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (place >= routing.slots) return;
  const int32_t slot = params.sorted_slots[place];
  routing.slot_of_place[place] = slot;
  routing.token_of_place[place] = slot / static_cast<int32_t>(routing.slots_per_token);
  routing.place_of_slot[slot] = static_cast<int32_t>(place);
}

}  // namespace

void route(const Routing& routing, Context& context) {
  using reduce::GroupingArrays;
  GroupingArrays sorted(context.allocate_array<int32_t>(GroupingArrays::words(routing.slots, 0)),
                        routing.slots);
  sorted.header = nullptr;
  sorted.offsets = routing.offsets;
  reduce::regroup({.edges = routing.slots, .keys = routing.ids, .groups = routing.experts}, sorted,
                  context);
  launch(routing_kernel, {ceil_div(routing.slots, kRoutingThreads), kRoutingThreads},
         {routing, sorted.edge}, context);
}

}  // namespace torch_ext::blocks
