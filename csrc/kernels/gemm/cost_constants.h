// What the Hopper kernel's steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm {

// In microseconds, but for factors and fractions.
struct CostConstants {
  // Each launch.
  double launch = 1.15;
  // No room to set up beside the previous kernel.
  double launch_without_overlap = 0.195;
  // Until the first stage is full.
  double fill_per_line = 0.000831;
  double finish_launch = 1.33;
  double finish_per_partial = 1.61e-06;
  // An element of a large swapped result.
  double finish_per_scattered = 4.37e-06;

  // Each k block. A line is 128 bytes of an operand.
  double mma_per_element = 2.04e-05;
  // Read by wgmma.
  double shared_per_line = 0.000646;
  double issue = 0.135;
  double issue_further_box = 0.0321;
  // Spread over the stages in flight.
  double load_latency = 0.135;
  // For each further block of the cluster.
  double cluster_latency = 0.0474;
  // The link into one SM, multicast or not.
  double receive_per_line = 0.000949;
  // Requested by one SM.
  double ingest_per_line = 0.000313;
  // On top, for every line that arrives.
  double received_line_fraction = 1.84;
  // Requested by all SMs together.
  double l2_per_line = 1.36e-05;
  // For rows that do not start on a cache line.
  double straddle_factor = 1.39;

  // Each k block of 32-bit operands. An fp32 consumer loads, splits, multiplies and adds in a
  // chain. Of an M-major tf32 a.
  double gather_per_line = 0.00102;
  double transpose_per_line = 0.00268;
  double pieces_mma_per_element = 6.71e-05;
  double pieces_chain_per_col = 0.00512;
  double pieces_per_line = 0.00151;

  // Each tile. A strip is 64 columns of 64 rows of 16-bit values.
  double tile = 0.39;
  double strip = 0.164;
  double elementwise_strip_factor = 2.76;
  double elementwise_fp32_strip_factor = 1.65;
  // Stored without TMA.
  double narrow_strip = 0.211;
  double source_strip_per_byte = 0.232;
  double activation_strip = 0.79;
  double pingpong_fused_factor = 1.14;
  // None are left to overlap latencies.
  double full_registers_factor = 1.39;
  double partial_strip = 0.367;
  // Compact blocks may land two to an SM.
  double crowding_fraction = 0.253;

  // Memory. Operands that outsize L2 have a fraction of their repeated loads come from there.
  double read_per_byte = 3.7e-07;
  double write_per_byte = 3.04e-07;
  double reread_fraction = 0.053;
  // Its blocks are not all at the same k.
  double stream_k_reread_fraction = 0.0657;
  // Each half of L2 holds a shared operand.
  double second_copy_fraction = 0.117;
  // A few clusters spread less evenly than blocks.
  double bunched_fraction = 0.0318;
};

}  // namespace torch_ext::gemm
