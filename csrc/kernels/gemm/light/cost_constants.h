// What the light kernels' steps cost. `python -m benchmarks.refit light` rewrites the numbers.
#pragma once

namespace torch_ext::gemm::light {

// In microseconds, but for factors. "Busy" is time of an SM, and "chain" latency of one warp.
struct CostConstants {
  // Device memory, at the speed of an H100's.
  double read_per_byte = 2.89e-07;
  double write_per_byte = 1.2e-07;
  double finish_launch = 2.09;
  double finish_per_partial_value = 2.61e-06;

  // The direct kernel.
  double direct_launch = 1.75;
  double cluster_launch = 3.29;
  double cluster_per_value = 0.000162;
  double busy_per_warp = 0.0626;
  double busy_per_vector = 0.000315;
  double busy_per_load = 0.00102;
  double busy_per_wide_product = 0.00272;
  double busy_per_staged_col = 0.004;
  double busy_per_result = 8.42e-06;
  double busy_per_scattered_result = 1.14e-05;
  double chain_per_block = 0.321;
  double chain_per_stage = 0.631;
  double chain_per_vector = 0.0217;
  double chain_per_load = 0.0086;
  double chain_per_wide_product = 0.00683;
  double chain_per_result = 0.0206;
  double l2_per_byte = 1.9e-07;
  // Blocks that read the same small operand at once queue up at a few slices of L2.
  double queue_per_block = 0.00543;
  // What starting a piece of a row costs, in bytes.
  double l2_line_bytes = 95.7;
  double memory_line_bytes = 10.2;

  // The streaming kernel.
  double stream_launch = 1.03;
  double stream_per_warp = 0.0441;
  double stream_per_load = 0.00107;
  double stream_per_product = 0.000328;
  double stream_per_row = 0.00422;
  double stream_per_shuffle = 0.00041;
  double stream_per_line = 0.000444;
  double stream_per_stored_line = 0.00183;
  double stream_chain = 0.0225;
  double stream_chain_per_round = 0.384;
  double stream_chain_per_row = 0.108;
  double stream_chain_per_load = 0.00876;
  double stream_chain_per_shuffle = 0.0062;
  // Of 16-bit values, which fall short of the full rate.
  double stream_read_per_byte = 5.88e-07;

  // The other paths.
  double hopper_launch = 0.243;
  double hopper_factor = 0.917;
  double cublas_launch = 2.63;
  double cublas_per_padded_product = 5.51e-08;
  double cublas_per_byte = 1.84e-07;
};

}  // namespace torch_ext::gemm::light
