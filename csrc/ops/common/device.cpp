// The same query for Python.
#include "ops/common/device.h"

#include <torch/library.h>

namespace torch_ext::ops {
namespace {

bool device_can(c10::Device device, std::string_view ability, c10::ScalarType operands) {
  // In the order of Ability.
  constexpr std::array<std::string_view, 5> kAbilities{"run", "multiply", "fuse", "fp8",
                                                       "grouped_mm"};
  const auto* found = std::ranges::find(kAbilities, ability);
  TORCH_CHECK(found != kAbilities.end(), "_device_can: expected a known ability, got '", ability,
              "'");
  return can(device, static_cast<Ability>(found - kAbilities.begin()), operands);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_device_can(Device device, str ability, ScalarType dtype) -> bool",
              TORCH_FN(device_can));
}

}  // namespace torch_ext::ops
