// What the Hopper kernel's steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm {

// In microseconds, but for factors and fractions. A line is 128 bytes.
struct CostConstants {
  // Each launch.
  double launch = 0.772;
  // If there is no room to set up beside the previous kernel.
  double exposed_setup = 0.553;
  double shift_setup = 0.0904;
  // Where no other block loads some of the phases.
  double shift_setup_alone = 0.336;
  double conversion_setup = 0.163;
  // Until the first stage is full.
  double first_fill_per_line = 0.0018;
  double finish_launch = 1.73;
  double finish_per_partial_value = 2.13e-06;
  // Where the result is swapped, and so stored against its rows.
  double finish_per_scattered_value = 1.13e-05;
  // In place of that launch, where a cluster adds up its slices.
  double cluster_sum = 0.122;
  double cluster_sum_per_slice = 0.038;
  double cluster_sum_per_value = 0.00021;
  double cluster_sum_per_col = 0.0079;
  // The copy that aligns an operand.
  double pack_launch = 1.89;
  double pack_per_byte = 5.5e-07;
  double pack_per_row = 1.88e-05;
  // Where the copy is so large that the product runs in parts.
  double parts_fraction = 0.166;
  double parts_per_copied_byte = 5.78e-07;

  // Each k block.
  double loader_turn = 0.131;
  double tensor_core_per_value = 2.13e-05;
  // Read by wgmma.
  double shared_memory_per_line = 0.000712;
  // Into one SM, multicast or not.
  double receive_per_line = 0.00105;
  // Of those that one SM asks L2 for itself.
  double request_per_line = 0.000272;
  // Of those that all SMs ask for together.
  double l2_per_line = 1.21e-05;
  // For that, where the blocks of a cluster have different slices and so share little.
  double sliced_l2_factor = 1.28;
  // For rows that do not start on a line.
  double straddling_factor = 1.37;
  // For those that end before their box does.
  double short_row_factor = 1.27;
  // For those that do not start on a 32-byte sector.
  double split_sector_factor = 1.3;
  // What the gathering warps take.
  double gather_per_line = 0.00332;
  // An FP8 consumer waits for its products, and then adds them up.
  double fp8_chain_factor = 1.49;
  // A consumer that shifts waits for its products, and reads a by twice as many instructions.
  double shift_factor = 1.23;
  double shift_per_line = 0.00232;
  double shift_fp32_per_line = 0.000431;

  // Each k block of 32-bit operands. An fp32 consumer loads, breaks, multiplies and adds in a
  // chain.
  double gather_a_per_line = 0.00107;
  double transpose_b_per_line = 0.00201;
  double tf32_chain = 0.0778;
  double piece_chain_per_col = 0.00491;
  double break_per_line = 0.00272;

  // Each tile.
  double tile = 0.663;
  // Of the epilogues that ping-pong hides, what still delays the main loop.
  double pingpong_fraction = 0.181;
  // A consumer's trip through its staging buffers.
  double strip = 0.313;
  // On top, for one that is narrower than a line, which TMA cannot store.
  double narrow_strip = 0.12;
  // Each 64 x 64 values of it.
  double store_by_element = 0.791;
  double store_by_columns = 0.364;
  double store_unaligned = 0.508;
  double store_partial = 0.0601;
  double load_c_per_byte = 0.393;
  double load_swapped_c = 2.25;
  double smooth_activation = 0.788;
  // For those, when no registers are left to overlap latencies.
  double full_registers_factor = 0.8;
  // Of the tiles that all SMs store at the same moment.
  double l2_write_per_byte = 6.13e-08;
  // Compact blocks may land two to an SM.
  double doubling_up_fraction = 0.184;

  // Device memory, at the speed of an H100's.
  double read_per_byte = 3.65e-07;
  double write_per_byte = 4.07e-07;
  double unaligned_write_per_byte = 1.94e-07;
  // What starting a piece of a row costs, in bytes, and the same within a sector.
  double written_piece_bytes = 14.8;
  double split_piece_bytes = 86.6;
  // Of the repeated loads of operands that outsize L2.
  double reread_fraction = 0.0345;
  // Of an operand that several clusters read, which both halves of L2 then need.
  double crossing_fraction = 0.181;
  // On top, for each request of a row that fills half a sector, and of one that every block shifts.
  double tiny_row = 1.12e-05;
  double shared_shifted_row = 3.83e-06;
  // Times the share of the SMs that load nothing.
  double idle_fraction = 0.187;
};

}  // namespace torch_ext::gemm
