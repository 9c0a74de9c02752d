// What the light kernels' steps cost. `python -m benchmarks.refit light` rewrites the numbers.
#pragma once

namespace torch_ext::gemm::light {

// In microseconds, but for factors. "Busy" is time of an SM, and "chain" latency of one warp.
struct CostConstants {
  // Device memory, at the speed of an H100's.
  double read_per_byte = 2.61e-07;
  double write_per_byte = 1.36e-07;
  double finish_launch = 2.04;
  double finish_per_partial_value = 2.89e-06;

  // The direct kernel.
  double direct_launch = 1.69;
  double cluster_launch = 2.96;
  double cluster_per_value = 0.000151;
  double busy_per_warp = 0.0709;
  double busy_per_vector = 0.000313;
  double busy_per_load = 0.000985;
  double busy_per_wide_product = 0.00266;
  double busy_per_staged_col = 0.00386;
  double busy_per_result = 9.33e-06;
  double busy_per_scattered_result = 1.13e-05;
  double chain_per_block = 0.329;
  double chain_per_stage = 0.625;
  double chain_per_vector = 0.0217;
  double chain_per_load = 0.00908;
  double chain_per_wide_product = 0.00762;
  double chain_per_result = 0.0202;
  double l2_per_byte = 1.82e-07;
  // Blocks that read the same small operand at once queue up at a few slices of L2.
  double queue_per_block = 0.00536;
  // What starting a piece of a row costs, in bytes.
  double l2_line_bytes = 99.8;
  double memory_line_bytes = 10.2;

  // The streaming kernel.
  double stream_launch = 0.992;
  double stream_per_warp = 0.0453;
  double stream_per_load = 0.00103;
  double stream_per_product = 0.000324;
  double stream_per_row = 0.00438;
  double stream_per_shuffle = 0.000429;
  double stream_per_line = 0.000458;
  double stream_per_stored_line = 0.00185;
  double stream_chain = 0.0237;
  double stream_chain_per_round = 0.397;
  double stream_chain_per_row = 0.112;
  double stream_chain_per_load = 0.0081;
  double stream_chain_per_shuffle = 0.00663;
  // Of 16-bit values, which fall short of the full rate.
  double stream_read_per_byte = 6.07e-07;

  // The other paths.
  double hopper_launch = 0.193;
  double hopper_factor = 0.94;
  double cublas_launch = 2.58;
  double cublas_per_padded_product = 5.36e-08;
  double cublas_per_byte = 1.87e-07;
};

}  // namespace torch_ext::gemm::light
