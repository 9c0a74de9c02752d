#include "kernels/gemm/hopper/shifted.h"

#include "kernels/gemm/hopper/tensor_map.h"

namespace torch_ext::gemm::hopper {

bool can_shift(const Operand& operand, Math math) {
  const MatrixView stored = operand.storage();
  const Coord size = operand.storage_size();
  // Every matrix of a batch has the same shifts, and every phase has a row.
  return has_shifted_kernels(math) && stored.has_plain_rows(size) && size.row >= phases_of(math) &&
         (stored.stride.outer | stored.stride.inner) % phases_of(math) == 0;
}

Shifts shifts_of(const Operand& operand, Math math) {
  return {static_cast<int>(reinterpret_cast<uintptr_t>(operand.view.data) /
                           traits_of(math).bytes() % phases_of(math)),
          static_cast<int>(operand.storage().stride.row % phases_of(math))};
}

ShiftedParams describe_phases(const Operand& operand, Math math, const TmaParams& jobs,
                              const Context& context) {
  const bool k_major = operand.k_major();
  const Box box{phase_bytes(k_major, math) / shifted_line_bytes(k_major, math),
                shifted_line_bytes(k_major, math)};
  ShiftedParams params{jobs, {}};
  for (int phase = 0; phase < phases_of(math); ++phase) {
    const int shift = shifts_of(operand, math).of(phase, math);
    MatrixView rows = operand.storage();
    // A single column may have any stride.
    rows.stride.col = 1;
    rows.data = rows.address({0, 0, phase, -shift});
    rows.stride.row *= phases_of(math);
    Coord size = operand.storage_size();
    size.row = ceil_div(size.row - phase, phases_of(math));
    size.col += shift;
    params.phases[phase] = make_tensor_map(rows, size, box, context, math == Math::Tf32);
  }
  return params;
}

}  // namespace torch_ext::gemm::hopper
