#include "kernels/gemm/hopper/shifted.h"

#include "kernels/gemm/hopper/tensor_map.h"

namespace torch_ext::gemm::hopper {

bool can_shift(const Operand& operand) {
  const MatrixView stored = operand.storage();
  const Coord size = operand.storage_size();
  // Every matrix of a batch has the same shifts, and every phase has a row.
  return size_of(stored.dtype) == 2 && stored.has_plain_rows(size) && size.row >= kPhases &&
         (stored.stride.outer | stored.stride.inner) % kPhases == 0;
}

Shifts shifts_of(const Operand& operand) {
  return {static_cast<int>(reinterpret_cast<uintptr_t>(operand.view.data) / 2 % kPhases),
          static_cast<int>(operand.storage().stride.row % kPhases)};
}

ShiftedParams describe_phases(const Operand& operand, const TmaParams& jobs,
                              const Context& context) {
  const bool k_major = operand.k_major();
  const Box box{phase_bytes(k_major) / shifted_line_bytes(k_major), shifted_line_bytes(k_major)};
  ShiftedParams params{jobs, {}};
  for (int phase = 0; phase < kPhases; ++phase) {
    const int shift = shifts_of(operand).of(phase);
    MatrixView rows = operand.storage();
    // A single column may have any stride.
    rows.stride.col = 1;
    rows.data = rows.address({0, 0, phase, -shift});
    rows.stride.row *= kPhases;
    Coord size = operand.storage_size();
    size.row = ceil_div(size.row - phase, kPhases);
    size.col += shift;
    params.phases[phase] = make_tensor_map(rows, size, box, context);
  }
  return params;
}

}  // namespace torch_ext::gemm::hopper
