// What the light kernels' steps cost. `python -m benchmarks.refit light` rewrites the numbers.
#pragma once

namespace torch_ext::gemm::light {

// In microseconds, but for factors. "Busy" is time of an SM, and "chain" latency of one warp.
struct CostConstants {
  double read_per_byte = 3.12e-07;
  double write_per_byte = 1.58e-07;
  double finish_launch = 1.98;
  double finish_per_partial_value = 2.78e-06;

  // The direct kernel.
  double direct_launch = 1.79;
  double cluster_launch = 2.75;
  double cluster_per_value = 0.000188;
  double busy_per_warp = 0.0794;
  double busy_per_vector = 0.000242;
  double busy_per_load = 0.000846;
  double busy_per_wide_product = 0.0036;
  double busy_per_staged_col = 0.00471;
  double busy_per_result = 1.55e-05;
  double busy_per_scattered_result = 1.74e-05;
  double chain_per_block = 0.409;
  double chain_per_stage = 0.683;
  double chain_per_vector = 0.0223;
  double chain_per_load = 0.00713;
  double chain_per_wide_product = 0.0126;
  double chain_per_result = 0.0286;
  double l2_per_byte = 2.39e-07;
  // What starting a piece of a row costs, in bytes.
  double l2_line_bytes = 81.5;
  double memory_line_bytes = 10.5;

  // The streaming kernel.
  double stream_launch = 1.17;
  double stream_per_warp = 0.0472;
  double stream_per_load = 0.00102;
  double stream_per_product = 0.000223;
  double stream_per_row = 0.00416;
  double stream_per_shuffle = 0.000506;
  double stream_per_line = 0.000486;
  double stream_per_stored_line = 0.00159;
  double stream_chain = 0.0262;
  double stream_chain_per_round = 0.356;
  double stream_chain_per_row = 0.0913;
  double stream_chain_per_load = 0.00782;
  double stream_chain_per_shuffle = 0.00795;
  // Of 16-bit values, which fall short of the full rate.
  double stream_read_per_byte = 3.89e-07;

  // The other paths.
  double hopper_launch = 0.135;
  double hopper_factor = 0.954;
  double cublas_launch = 2.72;
  double cublas_per_padded_product = 5.38e-08;
  double cublas_per_byte = 2.71e-07;
};

}  // namespace torch_ext::gemm::light
