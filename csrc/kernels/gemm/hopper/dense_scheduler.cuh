// The scheduler of a dense product, split or not. A worker starts on a claim of its own, and takes
// further ones from a counter. One that starts late, as when NCCL holds its SM, finds none left.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// Source is a Schedule, whose `exact` may add what only the device knows.
template <class Source>
class ClaimScheduler {
 public:
  using Params = Source;
  static constexpr bool kGrouped = false;

  TX_DEVICE explicit ClaimScheduler(const Source& schedule) : schedule_(schedule) {}

  TX_DEVICE static void set_up(const Schedule& schedule) {
    const int others = schedule.order.cluster.size() - 1;
    if (others == 0) return;
    delivered().init(1);
    collected().init(others);
  }

  TX_DEVICE WorkTile first() const {
    const Schedule& schedule = schedule_.exact();
    if (is_limited()) wait_for_previous_kernel();
    return take_from(schedule, Claim::own(schedule, cluster().index_of(blockIdx.x)), true);
  }

  // Draws the next claim's number: no sooner, or a worker would hoard, and no later, so that the
  // latency is hidden. Each claim draws once, so the launch's last draw wraps the counter to 0 for
  // the next launch.
  TX_DEVICE void on_start() {
    if (rank() != 0) return;
    drawn_ = ptx::increment_wrapping(schedule_.counter, claims() - 1);
  }

  TX_DEVICE WorkTile next() {
    const Schedule& schedule = schedule_.exact();
    Claim claim = shared_value<Claim>(kClaim);
    const bool is_new = claim.is_done();
    if (is_new) {
      const int count = claims();
      const int number = agree_on_claim(count);
      if (number >= count) return {.is_last = 1};
      claim = Claim::numbered(schedule, number);
    }
    return take_from(schedule, claim, is_new);
  }

 protected:
  const Source& schedule_;

 private:
  // The cluster's first block draws for all, and posts the number into the others' mailboxes.
  static constexpr int kMailbox = shared::kScheduler + 2 * shared::kBarrierBytes;
  // Kept here, since a loader has few registers.
  static constexpr int kClaim = kMailbox + sizeof(int);
  static_assert(kClaim + sizeof(Claim) <= shared::kStageBarriers);

  TX_DEVICE static ptx::Mbarrier delivered() { return {shared_at(shared::kScheduler)}; }
  TX_DEVICE static ptx::Mbarrier collected() {
    return {shared_at(shared::kScheduler + shared::kBarrierBytes)};
  }

  TX_DEVICE const Cluster& cluster() const { return schedule_.order.cluster; }
  TX_DEVICE bool is_limited() const {
    return std::is_same_v<Source, Schedule> && __builtin_expect(bool{schedule_.limit}, 0);
  }
  TX_DEVICE int claims() const {
    return is_limited() ? claims_within_limit(schedule_) : schedule_.exact().claims;
  }
  TX_DEVICE int rank() const { return cluster().rank_of(blockIdx.x); }

  TX_DEVICE WorkTile take_from(const Schedule& schedule, Claim claim, bool is_new) const {
    WorkTile tile = claim.next(schedule, rank());
    if (is_limited()) apply_limit(tile, schedule, rank());
    const bool draws = schedule_.counter != nullptr;
    tile.is_last = !draws && claim.is_done();
    tile.reports_start = draws && is_new;
    shared_value<Claim>(kClaim) = claim;
    return tile;
  }

  TX_DEVICE int agree_on_claim(int claims) {
    int claim = schedule_.workers.value() + drawn_;
    if (cluster().size() == 1) return claim;
    if (rank() == 0) {
      collected().wait(parity_ ^ 1);
#pragma unroll 1
      for (int other = 1; other < cluster().size(); ++other) {
        ptx::store_in_block(other, shared_at(kMailbox), claim, delivered());
      }
    } else {
      delivered().arrive_expecting(sizeof(claim));
      delivered().wait(parity_);
      claim = shared_value<int>(kMailbox);
      // After the last number, the first block may be gone.
      if (claim < claims) collected().arrive_in_block(0);
    }
    parity_ ^= 1;
    return claim;
  }

  int drawn_ = 0;
  int parity_ = 0;
};

using DenseScheduler = ClaimScheduler<Schedule>;

}  // namespace torch_ext::gemm::hopper
