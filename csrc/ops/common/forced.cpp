#include "ops/common/forced.h"

#include <c10/util/Synchronized.h>

#include <atomic>

namespace torch_ext::ops {

namespace {

struct Override {
  gemm::Forced forced;
  std::optional<gemm::light::Plan> light_plan;
};
c10::Synchronized<Override> current_override;
// Spares ordinary calls the lock.
std::atomic<bool> is_forced = false;

Override get_override() {
  if (!is_forced) return {};
  return current_override.withLock([](const Override& current) { return current; });
}

}  // namespace

void force_route(const gemm::Forced& forced, const std::optional<gemm::light::Plan>& light_plan) {
  current_override.withLock([&](Override& current) {
    current = {forced, light_plan};
    is_forced =
        forced.cublas || forced.plan || forced.hopper || forced.observe != nullptr || light_plan;
  });
}

gemm::Forced forced_route() { return get_override().forced; }
std::optional<gemm::light::Plan> forced_light_plan() { return get_override().light_plan; }

}  // namespace torch_ext::ops
