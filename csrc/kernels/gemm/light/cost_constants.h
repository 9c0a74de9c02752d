// What the light kernels' steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm::light {

// In microseconds, but for factors. "Busy" is time of an SM, and "chain" latency of one warp.
struct CostConstants {
  // Device memory, at the speed of an H100's.
  double read_per_byte = 3.98e-07;
  double write_per_byte = 1.16e-07;
  double finish_launch = 1.58;
  double finish_per_partial_value = 1.35e-06;

  // The direct kernel.
  double direct_launch = 2.05;
  double cluster_launch = 1.6;
  double cluster_per_value = 0.00023;
  double busy_per_warp = 0.0411;
  double busy_per_vector = 0.000344;
  double busy_per_load = 0.00108;
  double busy_per_wide_product = 0.0026;
  double busy_per_staged_col = 0.00386;
  double busy_per_result = 9e-06;
  double busy_per_scattered_result = 5.38e-06;
  // For reading c, and for GELU or SiLU.
  double busy_per_addend = 0.000221;
  double busy_per_smooth_result = 8.16e-05;
  double chain_per_block = 0.146;
  double chain_per_stage = 0.577;
  double chain_per_vector = 0.0163;
  double chain_per_load = 0.00892;
  double chain_per_wide_product = 0.0182;
  double chain_per_result = 0.0257;
  double l2_per_byte = 1.57e-07;
  // Blocks that read the same small operand at once queue up at a few slices of L2.
  double queue_per_block = 0.00392;
  // What starting a piece of a row costs, in bytes.
  double l2_line_bytes = 125;
  double memory_line_bytes = 11.6;

  // The streaming kernel.
  double stream_launch = 1.53;
  double stream_per_warp = 0.0328;
  double stream_per_load = 0.00109;
  double stream_per_product = 0.000355;
  double stream_per_row = 0.00497;
  double stream_per_shuffle = 0.000242;
  double stream_per_line = 0.00044;
  double stream_per_stored_line = 0.00185;
  double stream_per_fetched_byte = 8.98e-06;
  double stream_chain_per_round = 0.139;
  double stream_chain_per_row = 0.0393;
  double stream_chain_per_load = 0.0133;
  double stream_chain_per_shuffle = 0.00577;
  // Of 16-bit values, which fall short of the full rate.
  double stream_read_per_byte = 5.2e-07;

  // cuBLAS, which they compete with in fp64 and off Hopper.
  double cublas_launch = 2.31;
  double cublas_per_padded_product = 7.29e-08;
  double cublas_per_byte = 3.5e-07;
  // For each value of k that one block adds up.
  double cublas_per_k = 0.00952;
};

}  // namespace torch_ext::gemm::light
