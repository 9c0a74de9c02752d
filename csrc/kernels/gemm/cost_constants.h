// What the Hopper kernel's steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm {

// In microseconds, but for factors and fractions. A line is 128 bytes.
struct CostConstants {
  // Each launch.
  double launch = 0.279;
  // If there is no room to set up beside the previous kernel.
  double exposed_setup = 0.658;
  // For each further block.
  double cluster_setup = 0.00342;
  double shift_setup = 0.0966;
  // Where no other block loads some of the phases.
  double shift_setup_alone = 0.43;
  double conversion_setup = 0.191;
  // Until the first stage is full.
  double first_fill_per_line = 0.00137;
  double finish_launch = 2.14;
  double finish_per_partial_value = 2.66e-06;
  // Where the result is swapped, and so stored against its rows.
  double finish_per_scattered_value = 1.53e-05;
  // In place of that launch, where a cluster adds up its slices.
  double cluster_sum = 0.0952;
  double cluster_sum_per_slice = 0.0429;
  double cluster_sum_per_value = 0.000282;
  double cluster_sum_per_col = 0.00711;
  // The copy that aligns an operand.
  double pack_launch = 2.35;
  double pack_per_byte = 6.26e-07;
  double pack_per_row = 1.72e-05;

  // Each k block.
  double loader_turn = 0.133;
  double tensor_core_per_value = 1.89e-05;
  // Read by wgmma.
  double shared_memory_per_line = 0.000784;
  // Into one SM, multicast or not.
  double receive_per_line = 0.00109;
  // Of those that one SM asks L2 for itself.
  double request_per_line = 0.000245;
  // Of those that all SMs ask for together.
  double l2_per_line = 1.34e-05;
  // For that, where the blocks of a cluster have different slices and so share little.
  double sliced_l2_factor = 1.15;
  // For rows that do not start on a line.
  double straddling_factor = 1.5;
  // For those that end before their box does.
  double short_row_factor = 1.25;
  // For those that do not start on a 32-byte sector.
  double split_sector_factor = 1.35;
  // A consumer that shifts waits for its products, and reads a by twice as many instructions.
  double shift_factor = 1.31;
  double shift_per_line = 0.00163;
  double shift_fp32_per_line = 0.000408;

  // Each k block of 32-bit operands. An fp32 consumer loads, breaks, multiplies and adds in a
  // chain.
  double gather_a_per_line = 0.000821;
  double transpose_b_per_line = 0.00222;
  double tf32_chain = 0.136;
  double piece_chain_per_col = 0.0036;
  double break_per_line = 0.00293;

  // Each tile.
  double tile = 0.672;
  // Of the epilogues that ping-pong hides, what still delays the main loop.
  double pingpong_fraction = 0.0868;
  // A consumer's trip through its staging buffers.
  double strip = 0.487;
  // On top, for one that is narrower than a line, which TMA cannot store.
  double narrow_strip = 0.254;
  // Each 64 x 64 values of it.
  double store_by_element = 0.921;
  double store_by_columns = 0.506;
  double store_unaligned = 0.693;
  double store_partial = 0.0511;
  double load_c_per_byte = 0.308;
  double load_swapped_c = 2.43;
  double smooth_activation = 0.711;
  // For those, when no registers are left to overlap latencies.
  double full_registers_factor = 2.05;
  // Of the tiles that all SMs store at the same moment.
  double l2_write_per_byte = 1.11e-07;
  // Compact blocks may land two to an SM.
  double doubling_up_fraction = 0.175;

  // Device memory, at the speed of an H100's.
  double read_per_byte = 3.4e-07;
  double write_per_byte = 2.76e-07;
  double unaligned_write_per_byte = 1.02e-07;
  // What starting a piece of a row costs, in bytes, and the same within a sector.
  double written_piece_bytes = 30;
  double split_piece_bytes = 120;
  // Of the repeated loads of operands that outsize L2.
  double reread_fraction = 0.0372;
  // Of an operand that several clusters read, which both halves of L2 then need.
  double crossing_fraction = 0.321;
  // On top, for each request of a row that fills half a sector, and of one that every block shifts.
  double tiny_row = 2.05e-05;
  double shared_shifted_row = 4.14e-06;
  // Times the share of the SMs that load nothing.
  double idle_fraction = 0.112;
  // A few clusters spread less evenly over the chip than blocks.
  double bunching_fraction = 0.00957;
};

}  // namespace torch_ext::gemm
