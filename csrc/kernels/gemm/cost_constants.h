// What the Hopper kernel's steps cost. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

namespace torch_ext::gemm {

// In microseconds, but for factors and fractions. A line is 128 bytes.
struct CostConstants {
  // Each launch.
  double launch = 0.845;
  // If there is no room to set up beside the previous kernel.
  double exposed_setup = 0.598;
  double shift_setup = 0.0839;
  // Where no other block loads some of the phases.
  double shift_setup_alone = 0.291;
  double conversion_setup = 0.129;
  // Until the first stage is full.
  double first_fill_per_line = 0.00181;
  double finish_launch = 1.72;
  double finish_per_partial_value = 2.04e-06;
  // In place of that launch, where a cluster adds up its slices.
  double cluster_sum = 0.141;
  double cluster_sum_per_slice = 0.0338;
  double cluster_sum_per_value = 0.000174;
  double cluster_sum_per_col = 0.00972;
  // The copy that aligns an operand.
  double pack_launch = 1.88;
  double pack_per_byte = 5.68e-07;
  double pack_per_row = 1.72e-05;
  // Where the copy is so large that the product runs in parts.
  double parts_fraction = 0.177;
  double parts_per_copied_byte = 5.47e-07;

  // Each k block.
  double loader_turn = 0.117;
  double tensor_core_per_value = 2.14e-05;
  // Read by wgmma.
  double shared_memory_per_line = 0.000744;
  // Into one SM, multicast or not.
  double receive_per_line = 0.00109;
  // Of those that one SM asks L2 for itself.
  double request_per_line = 0.000277;
  // Of those that all SMs ask for together.
  double l2_per_line = 1.2e-05;
  // For that, where the blocks of a cluster have different slices and so share little.
  double sliced_l2_factor = 1.32;
  // For rows that do not start on a line.
  double straddling_factor = 1.38;
  // For those that end before their box does.
  double short_row_factor = 1.22;
  // For those that do not start on a 32-byte sector.
  double split_sector_factor = 1.29;
  // What the gathering warps take.
  double gather_per_line = 0.0037;
  // An FP8 consumer waits for its products, and then adds them up.
  double fp8_chain_factor = 1.52;
  // A consumer that shifts waits for its products, and reads a by twice as many instructions.
  double shift_factor = 1.22;
  double shift_per_line = 0.00227;
  double shift_fp32_per_line = 0.000472;

  // Each k block of 32-bit operands. An fp32 consumer loads, breaks, multiplies and adds in a
  // chain.
  double gather_a_per_line = 0.000984;
  double transpose_b_per_line = 0.00191;
  double tf32_chain = 0.0654;
  double piece_chain_per_col = 0.00473;
  double break_per_line = 0.00279;

  // Each tile.
  double tile = 0.669;
  // Of the epilogues that ping-pong hides, what still delays the main loop.
  double pingpong_fraction = 0.172;
  // A consumer's trip through its staging buffers.
  double strip = 0.302;
  // On top, for one that is narrower than a line, which TMA cannot store.
  double narrow_strip = 0.155;
  // Each 64 x 64 values of it.
  double store_by_element = 0.723;
  double store_by_columns = 0.475;
  double store_transposed = 0.0308;
  double store_unaligned = 0.486;
  double store_partial = 0.0774;
  double load_c_per_byte = 0.344;
  double load_swapped_c = 1.49;
  double smooth_activation = 0.775;
  // For those, when no registers are left to overlap latencies.
  double full_registers_factor = 1.27;
  // Of the tiles that all SMs store at the same moment.
  double l2_write_per_byte = 5.75e-08;
  // Compact blocks may land two to an SM.
  double doubling_up_fraction = 0.191;

  // Device memory, at the speed of an H100's.
  double read_per_byte = 3.7e-07;
  double write_per_byte = 4.41e-07;
  double unaligned_write_per_byte = 3.2e-07;
  // What starting a piece of a row costs, in bytes, and the same within a sector.
  double written_piece_bytes = 10.6;
  double split_piece_bytes = 81;
  // Of the repeated loads of operands that outsize L2.
  double reread_fraction = 0.0328;
  // Of an operand that several clusters read, which both halves of L2 then need.
  double crossing_fraction = 0.159;
  // On top, for each request of a row that fills half a sector, and of one that every block shifts.
  double tiny_row = 1.21e-05;
  double shared_shifted_row = 3.65e-06;
  // Times the share of the SMs that load nothing.
  double idle_fraction = 0.214;
};

}  // namespace torch_ext::gemm
