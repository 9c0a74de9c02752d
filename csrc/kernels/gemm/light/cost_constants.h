// What the light kernels' steps cost. `python -m benchmarks.refit light` rewrites the numbers.
#pragma once

namespace torch_ext::gemm::light {

// In microseconds, but for factors. "Busy" is time of an SM, and "chain" latency of one warp.
struct CostConstants {
  double read_per_byte = 3.22e-07;
  double write_per_byte = 2.3e-07;
  double finish_launch = 1.78;
  double finish_per_partial_value = 1.47e-06;

  // The direct kernel.
  double direct_launch = 2.05;
  double cluster_launch = 2.53;
  double cluster_per_value = 0.00025;
  double busy_per_warp = 0.0904;
  double busy_per_vector = 0.000276;
  double busy_per_load = 0.00102;
  double busy_per_wide_product = 0.00318;
  double busy_per_staged_col = 0.00371;
  double busy_per_result = 2.39e-05;
  double busy_per_scattered_result = 3.24e-05;
  double chain_per_block = 0.443;
  double chain_per_stage = 0.57;
  double chain_per_vector = 0.0293;
  double chain_per_load = 0.00469;
  double chain_per_wide_product = 0.0235;
  double chain_per_result = 0.0429;
  double l2_per_byte = 2.49e-07;
  // What starting a piece of a row costs, in bytes.
  double l2_line_bytes = 72.3;
  double memory_line_bytes = 10.8;

  // The streaming kernel.
  double stream_launch = 1.43;
  double stream_per_warp = 0.0288;
  double stream_per_load = 0.000905;
  double stream_per_product = 0.000261;
  double stream_per_row = 0.0145;
  double stream_per_shuffle = 0.000464;
  double stream_per_line = 0.000438;
  double stream_per_stored_line = 0.00212;
  double stream_chain = 0.0862;
  double stream_chain_per_round = 0.525;
  double stream_chain_per_row = 0.245;

  // The other paths.
  double hopper_launch = 0.144;
  double hopper_factor = 0.896;
  double cublas_launch = 2.64;
  double cublas_per_padded_product = 5.79e-08;
  double cublas_per_byte = 2.76e-07;
};

}  // namespace torch_ext::gemm::light
