// What the light kernels' steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm::light {

// In microseconds, but for factors. "Busy" is time of an SM, and "chain" latency of one warp.
struct CostConstants {
  // Device memory, at the speed of an H100's.
  double read_per_byte = 4.2e-07;
  double write_per_byte = 1.28e-07;
  double finish_launch = 1.69;
  double finish_per_partial_value = 1.21e-06;

  // The direct kernel.
  double direct_launch = 2.05;
  double cluster_launch = 1.34;
  double cluster_per_value = 0.000242;
  double busy_per_warp = 0.0394;
  double busy_per_vector = 0.000341;
  double busy_per_load = 0.0011;
  double busy_per_wide_product = 0.00257;
  double busy_per_staged_col = 0.00381;
  double busy_per_result = 9.23e-06;
  double busy_per_scattered_result = 4.23e-06;
  // For reading c, and for GELU or SiLU.
  double busy_per_addend = 0.000222;
  double busy_per_smooth_result = 7.41e-05;
  double chain_per_block = 0.136;
  double chain_per_stage = 0.555;
  double chain_per_vector = 0.0135;
  double chain_per_load = 0.00907;
  double chain_per_wide_product = 0.0214;
  double chain_per_result = 0.0233;
  double l2_per_byte = 1.59e-07;
  // Blocks that read the same small operand at once queue up at a few slices of L2.
  double queue_per_block = 0.00404;
  // What starting a piece of a row costs, in bytes.
  double l2_line_bytes = 120;
  double memory_line_bytes = 10.3;

  // The streaming kernel.
  double stream_launch = 1.59;
  double stream_per_warp = 0.0326;
  double stream_per_load = 0.00108;
  double stream_per_product = 0.000363;
  double stream_per_row = 0.00499;
  double stream_per_shuffle = 0.000218;
  double stream_per_line = 0.000437;
  double stream_per_stored_line = 0.00189;
  double stream_per_fetched_byte = 7.21e-06;
  double stream_chain_per_round = 0.143;
  double stream_chain_per_row = 0.0316;
  double stream_chain_per_load = 0.0119;
  double stream_chain_per_shuffle = 0.00564;
  // Of 16-bit values, which fall short of the full rate.
  double stream_read_per_byte = 5.27e-07;

  // cuBLAS, which they compete with in fp64 and off Hopper.
  double cublas_launch = 2.53;
  double cublas_per_padded_product = 5.86e-08;
  double cublas_per_byte = 3.75e-07;
  // For each value of k that one block adds up.
  double cublas_per_k = 0.0084;
};

}  // namespace torch_ext::gemm::light
