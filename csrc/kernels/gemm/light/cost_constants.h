// What the light kernels' steps cost. `python -m benchmarks.refit light` rewrites the numbers.
#pragma once

namespace torch_ext::gemm::light {

// In microseconds, but for factors. "Busy" is time of an SM, and "chain" latency of one warp.
struct CostConstants {
  // Device memory, at the speed of an H100's.
  double read_per_byte = 2.91e-07;
  double write_per_byte = 1.09e-07;
  double finish_launch = 1.96;
  double finish_per_partial_value = 2.6e-06;

  // The direct kernel.
  double direct_launch = 1.87;
  double cluster_launch = 3.14;
  double cluster_per_value = 0.000174;
  double busy_per_warp = 0.0582;
  double busy_per_vector = 0.000309;
  double busy_per_load = 0.00107;
  double busy_per_wide_product = 0.00264;
  double busy_per_staged_col = 0.00419;
  double busy_per_result = 7.72e-06;
  double busy_per_scattered_result = 1.12e-05;
  double chain_per_block = 0.305;
  double chain_per_stage = 0.621;
  double chain_per_vector = 0.0227;
  double chain_per_load = 0.00842;
  double chain_per_wide_product = 0.0064;
  double chain_per_result = 0.022;
  double l2_per_byte = 1.92e-07;
  // Blocks that read the same small operand at once queue up at a few slices of L2.
  double queue_per_block = 0.00529;
  // What starting a piece of a row costs, in bytes.
  double l2_line_bytes = 99.2;
  double memory_line_bytes = 10.2;

  // The streaming kernel.
  double stream_launch = 1.13;
  double stream_per_warp = 0.0441;
  double stream_per_load = 0.00103;
  double stream_per_product = 0.00034;
  double stream_per_row = 0.00397;
  double stream_per_shuffle = 0.000352;
  double stream_per_line = 0.000429;
  double stream_per_stored_line = 0.00185;
  double stream_per_fetched_byte = 1.4e-05;
  double stream_chain = 0.0212;
  double stream_chain_per_round = 0.326;
  double stream_chain_per_row = 0.114;
  double stream_chain_per_load = 0.0104;
  double stream_chain_per_shuffle = 0.00547;
  // Of 16-bit values, which fall short of the full rate.
  double stream_read_per_byte = 5.99e-07;

  // The other paths.
  double hopper_launch = 0.293;
  double hopper_factor = 0.923;
  double cublas_launch = 2.67;
  double cublas_per_padded_product = 5.49e-08;
  double cublas_per_byte = 1.94e-07;
};

}  // namespace torch_ext::gemm::light
