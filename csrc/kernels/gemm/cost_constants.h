// What the Hopper kernel's steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm {

// In microseconds, but for factors and fractions. A line is 128 bytes.
struct CostConstants {
  // Each launch.
  double launch = 0.368;
  // If there is no room to set up beside the previous kernel.
  double exposed_setup = 0.68;
  // For each further block.
  double cluster_setup = 0.00557;
  double shift_setup = 0.189;
  double conversion_setup = 0.246;
  // Until the first stage is full.
  double first_fill_per_line = 0.000906;
  double finish_launch = 2.54;
  double finish_per_partial_value = 2.62e-06;
  // Where the result is swapped, and so stored against its rows.
  double finish_per_scattered_value = 1.41e-05;
  // In place of that launch, where a cluster adds up its slices.
  double cluster_sum = 0.123;
  double cluster_sum_per_slice = 0.0969;
  double cluster_sum_per_value = 0.000334;
  double cluster_sum_per_col = 0.00448;
  // The copy that aligns an operand.
  double pack_launch = 2.21;
  double pack_per_byte = 5.97e-07;
  double pack_per_row = 1.45e-05;

  // Each k block.
  double loader_turn = 0.13;
  double tensor_core_per_value = 1.99e-05;
  // Read by wgmma.
  double shared_memory_per_line = 0.000808;
  // Into one SM, multicast or not.
  double receive_per_line = 0.00113;
  // Of those that one SM asks L2 for itself.
  double request_per_line = 0.000298;
  // Of those that all SMs ask for together.
  double l2_per_line = 1.37e-05;
  // For rows that do not start on a line.
  double straddling_factor = 1.42;
  // For those that end before their box does.
  double short_row_factor = 1.59;
  // For those that do not start on a 32-byte sector.
  double split_sector_factor = 1.32;
  // A consumer that shifts waits for its products, and reads a by twice as many instructions.
  double shift_factor = 1.34;
  double shift_per_line = 0.00135;
  double shift_fp32_per_line = 0.000479;

  // Each k block of 32-bit operands. An fp32 consumer loads, breaks, multiplies and adds in a
  // chain.
  double gather_a_per_line = 0.000776;
  double transpose_b_per_line = 0.00228;
  double tf32_chain = 0.116;
  double piece_chain_per_col = 0.00342;
  double break_per_line = 0.00313;

  // Each tile.
  double tile = 0.687;
  // Of the epilogues that ping-pong hides, what still delays the main loop.
  double pingpong_fraction = 0.08;
  // A consumer's trip through its staging buffers.
  double strip = 0.478;
  // On top, for one that is narrower than a line, which TMA cannot store.
  double narrow_strip = 0.211;
  // Each 64 x 64 values of it.
  double store_by_element = 1.1;
  double store_by_columns = 0.454;
  double store_unaligned = 0.694;
  double store_partial = 0.0586;
  double load_c_per_byte = 0.218;
  double load_swapped_c = 1.68;
  double smooth_activation = 0.567;
  // For those, when no registers are left to overlap latencies.
  double full_registers_factor = 2.14;
  // Of the tiles that all SMs store at the same moment.
  double l2_write_per_byte = 1.24e-07;
  // Compact blocks may land two to an SM.
  double doubling_up_fraction = 0.271;

  // Device memory, at the speed of an H100's.
  double read_per_byte = 3.44e-07;
  double write_per_byte = 2.7e-07;
  double unaligned_write_per_byte = 1.08e-07;
  // Of the repeated loads of operands that outsize L2.
  double reread_fraction = 0.0871;
  // Of an operand that several clusters read, which both halves of L2 then need.
  double crossing_fraction = 0.135;
  // On top, for each request of a row that fills half a sector, and of one that every block shifts.
  double tiny_row = 2.95e-05;
  double shared_shifted_row = 6.42e-06;
  // A few clusters spread less evenly over the chip than blocks.
  double bunching_fraction = 0.00869;
};

}  // namespace torch_ext::gemm
