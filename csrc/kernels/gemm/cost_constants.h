// What the Hopper kernel's steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm {

// In microseconds, but for factors and fractions. A line is 128 bytes.
struct CostConstants {
  // Each launch.
  double launch = 0.467;
  // If there is no room to set up beside the previous kernel.
  double exposed_setup = 0.631;
  double cluster_setup = 0.0189;
  // Until the first stage is full.
  double first_fill_per_line = 0.00114;
  double finish_launch = 2.09;
  double finish_per_partial_value = 3.41e-06;
  // Where the result is swapped, and so stored against its rows.
  double finish_per_scattered_value = 6.71e-06;

  // Each k block.
  double loader_turn = 0.111;
  double tensor_core_per_value = 2.05e-05;
  // Read by wgmma.
  double shared_memory_per_line = 0.000786;
  // Into one SM, multicast or not.
  double receive_per_line = 0.00108;
  // Of those that one SM asks L2 for itself.
  double request_per_line = 0.000388;
  // Of those that all SMs ask for together.
  double l2_per_line = 1.54e-05;
  // For rows that do not start on a line.
  double straddling_factor = 1.45;

  // Each k block of 32-bit operands. An fp32 consumer loads, breaks, multiplies and adds in a
  // chain.
  double gather_a_per_line = 0.00105;
  double transpose_b_per_line = 0.00269;
  double piece_chain_per_col = 0.00355;
  double break_per_line = 0.00294;

  // Each tile.
  double tile = 0.562;
  // A consumer's trip through its staging buffers.
  double strip = 0.413;
  // On top, for one that is narrower than a line, which TMA cannot store.
  double narrow_strip = 0.21;
  // Each 64 x 64 values of it.
  double store_by_element = 0.97;
  double store_unaligned = 0.4;
  double store_partial = 0.168;
  double load_c_per_byte = 0.312;
  double smooth_activation = 0.907;
  // For those, when no registers are left to overlap latencies.
  double full_registers_factor = 1.47;
  // Of the tiles that all SMs store at the same moment.
  double l2_write_per_byte = 2.35e-07;
  // Compact blocks may land two to an SM.
  double doubling_up_fraction = 0.362;

  // Device memory.
  double read_per_byte = 3.3e-07;
  double write_per_byte = 2.39e-07;
  // Of the repeated loads of operands that outsize L2.
  double reread_fraction = 0.0842;
  // A few clusters spread less evenly over the chip than blocks.
  double bunching_fraction = 0.0168;
};

}  // namespace torch_ext::gemm
