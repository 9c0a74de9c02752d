// What the Hopper kernel's steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm {

// In microseconds, but for factors and fractions. A line is 128 bytes.
struct CostConstants {
  // Each launch.
  double launch = 0.301;
  // If there is no room to set up beside the previous kernel.
  double exposed_setup = 0.603;
  // For each further block.
  double cluster_setup = 0.00389;
  double shift_setup = 0.11;
  // Where no other block loads some of the phases.
  double shift_setup_alone = 0.362;
  double conversion_setup = 0.201;
  // Until the first stage is full.
  double first_fill_per_line = 0.00115;
  double finish_launch = 2.29;
  double finish_per_partial_value = 2.82e-06;
  // Where the result is swapped, and so stored against its rows.
  double finish_per_scattered_value = 1.48e-05;
  // In place of that launch, where a cluster adds up its slices.
  double cluster_sum = 0.101;
  double cluster_sum_per_slice = 0.0508;
  double cluster_sum_per_value = 0.000293;
  double cluster_sum_per_col = 0.00708;
  // The copy that aligns an operand.
  double pack_launch = 2.4;
  double pack_per_byte = 6.43e-07;
  double pack_per_row = 1.69e-05;

  // Each k block.
  double loader_turn = 0.142;
  double tensor_core_per_value = 1.96e-05;
  // Read by wgmma.
  double shared_memory_per_line = 0.000817;
  // Into one SM, multicast or not.
  double receive_per_line = 0.00114;
  // Of those that one SM asks L2 for itself.
  double request_per_line = 0.000244;
  // Of those that all SMs ask for together.
  double l2_per_line = 1.32e-05;
  // For rows that do not start on a line.
  double straddling_factor = 1.45;
  // For those that end before their box does.
  double short_row_factor = 1.25;
  // For those that do not start on a 32-byte sector.
  double split_sector_factor = 1.43;
  // A consumer that shifts waits for its products, and reads a by twice as many instructions.
  double shift_factor = 1.34;
  double shift_per_line = 0.00161;
  double shift_fp32_per_line = 0.00044;

  // Each k block of 32-bit operands. An fp32 consumer loads, breaks, multiplies and adds in a
  // chain.
  double gather_a_per_line = 0.000808;
  double transpose_b_per_line = 0.00221;
  double tf32_chain = 0.126;
  double piece_chain_per_col = 0.00344;
  double break_per_line = 0.00305;

  // Each tile.
  double tile = 0.635;
  // Of the epilogues that ping-pong hides, what still delays the main loop.
  double pingpong_fraction = 0.0901;
  // A consumer's trip through its staging buffers.
  double strip = 0.486;
  // On top, for one that is narrower than a line, which TMA cannot store.
  double narrow_strip = 0.227;
  // Each 64 x 64 values of it.
  double store_by_element = 0.979;
  double store_by_columns = 0.48;
  double store_unaligned = 0.712;
  double store_partial = 0.0536;
  double load_c_per_byte = 0.274;
  double load_swapped_c = 2.13;
  double smooth_activation = 0.585;
  // For those, when no registers are left to overlap latencies.
  double full_registers_factor = 2.11;
  // Of the tiles that all SMs store at the same moment.
  double l2_write_per_byte = 1.15e-07;
  // Compact blocks may land two to an SM.
  double doubling_up_fraction = 0.172;

  // Device memory, at the speed of an H100's.
  double read_per_byte = 3.48e-07;
  double write_per_byte = 2.62e-07;
  double unaligned_write_per_byte = 1.03e-07;
  // Of the repeated loads of operands that outsize L2.
  double reread_fraction = 0.0476;
  // Of an operand that several clusters read, which both halves of L2 then need.
  double crossing_fraction = 0.254;
  // On top, for each request of a row that fills half a sector, and of one that every block shifts.
  double tiny_row = 2.23e-05;
  double shared_shifted_row = 4.54e-06;
  // Times the share of the SMs that load nothing.
  double idle_fraction = 0.122;
  // A few clusters spread less evenly over the chip than blocks.
  double bunching_fraction = 0.0101;
};

}  // namespace torch_ext::gemm
