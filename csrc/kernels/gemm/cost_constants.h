// What the Hopper kernel's steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm {

// In microseconds, but for factors and fractions. A line is 128 bytes.
struct CostConstants {
  // Each launch.
  double launch = 0.39;
  // If there is no room to set up beside the previous kernel.
  double exposed_setup = 0.769;
  // For each further block.
  double cluster_setup = 0.0103;
  double shift_setup = 0.297;
  double conversion_setup = 0.334;
  // Until the first stage is full.
  double first_fill_per_line = 0.000896;
  double finish_launch = 2.48;
  double finish_per_partial_value = 3.43e-06;
  // Where the result is swapped, and so stored against its rows.
  double finish_per_scattered_value = 8.36e-06;
  // In place of that launch, where a cluster adds up its slices.
  double cluster_sum = 0.392;
  double cluster_sum_per_slice = 0.112;
  double cluster_sum_per_value = 0.00054;
  // The copy that aligns an operand.
  double pack_launch = 2.12;
  double pack_per_byte = 5.96e-07;
  double pack_per_row = 1.35e-05;

  // Each k block.
  double loader_turn = 0.121;
  double tensor_core_per_value = 1.99e-05;
  // Read by wgmma.
  double shared_memory_per_line = 0.000843;
  // Into one SM, multicast or not.
  double receive_per_line = 0.00116;
  // Of those that one SM asks L2 for itself.
  double request_per_line = 0.000308;
  // Of those that all SMs ask for together.
  double l2_per_line = 1.46e-05;
  // For rows that do not start on a line.
  double straddling_factor = 1.71;
  // For those that end before their box does.
  double short_row_factor = 1.38;
  // A consumer that shifts waits for its products, and reads a by twice as many instructions.
  double shift_factor = 1.25;
  double shift_per_line = 0.00147;
  double shift_fp32_per_line = 0.000727;

  // Each k block of 32-bit operands. An fp32 consumer loads, breaks, multiplies and adds in a
  // chain.
  double gather_a_per_line = 0.000801;
  double transpose_b_per_line = 0.00211;
  double piece_chain_per_col = 0.00299;
  double break_per_line = 0.00336;

  // Each tile.
  double tile = 0.623;
  // A consumer's trip through its staging buffers.
  double strip = 0.503;
  // On top, for one that is narrower than a line, which TMA cannot store.
  double narrow_strip = 0.244;
  // Each 64 x 64 values of it.
  double store_by_element = 1.06;
  double store_unaligned = 0.552;
  double store_partial = 0.0897;
  double load_c_per_byte = 0.25;
  double smooth_activation = 0.734;
  // For those, when no registers are left to overlap latencies.
  double full_registers_factor = 1.58;
  // Of the tiles that all SMs store at the same moment.
  double l2_write_per_byte = 1.36e-07;
  // Compact blocks may land two to an SM.
  double doubling_up_fraction = 0.211;

  // Device memory.
  double read_per_byte = 3.34e-07;
  double write_per_byte = 2.35e-07;
  double unaligned_write_per_byte = 1.13e-07;
  // Of the repeated loads of operands that outsize L2.
  double reread_fraction = 0.101;
  // A few clusters spread less evenly over the chip than blocks.
  double bunching_fraction = 0.0132;
};

}  // namespace torch_ext::gemm
