// The main loop for an a of 16 bits or tf32 whose rows lie in the stage as far from a 16-byte
// boundary as they do in memory. wgmma cannot address that, so each thread reads its own values.
#pragma once

#include "kernels/gemm/hopper/tf32_loop.cuh"

namespace torch_ext::gemm::hopper {

// A thread's view of a. All phases start in the same bank, so each quarter of a warp begins with
// another of the four steps of a k block.
template <Math kMath>
class ShiftedReader {
  // The values in a register.
  static constexpr int kValues = 4 / traits_of(kMath).bytes();

 public:
  static constexpr int kSteps = 4;
  using Steps = Fragment<Fragment<uint32_t, 4>, kSteps>;

  TX_DEVICE ShiftedReader(const BlockParams& block, int first_row)
      : first_step_(block.a_k_major ? lane_id() / (4 * kValues) % 4 : lane_id() % 4) {
    const int row = first_row + first_row_of_thread();
    const int k = lane_id() % 4 * kValues;
    const auto offset = [&](bool k_major, int at_k) {
      return shared::kStages + shifted_offset(block.shifts, kMath, k_major, row, at_k);
    };
    low_ = block.a_k_major ? offset(true, k) : offset(false, k);
    high_ = block.a_k_major ? low_ + 2 : offset(false, k + 1);
  }

  TX_DEVICE Steps read_k_major(int stage) const {
    const bool straddles = kValues > 1 && low_ % 4 != 0;
    constexpr int kEightRows = 8 / phases_of(kMath) * shifted_line_bytes(true, kMath);
    return read(32, [&](int step, int i) {
      const int at = stage + (low_ & ~3) + step + i % 2 * kEightRows + i / 2 * 16;
      if constexpr (kValues == 1) return shared_value<uint32_t>(at);
      const uint32_t next = straddles ? shared_value<uint32_t>(at + 4) : 0;
      return __funnelshift_r(shared_value<uint32_t>(at), next, low_ * 8);
    });
  }

  TX_DEVICE Steps read_m_major(int stage) const {
    return read(2 * shifted_line_bytes(false, kMath), [&](int step, int i) {
      const int at = stage + step + i / 2 * shifted_line_bytes(false, kMath) + i % 2 * 32 / kValues;
      if constexpr (kValues == 1) return shared_value<uint32_t>(low_ + at);
      return __byte_perm(shared_value<uint16_t>(low_ + at), shared_value<uint16_t>(high_ + at),
                         0x5410);
    });
  }

  // After one call with each of 1 and 2, the steps are in order.
  TX_DEVICE Steps exchange(const Steps& steps, int distance) const {
    return make_fragment<kSteps>([&](int step) {
      return make_fragment<4>([&](int i) {
        return (first_step_ & distance) != 0 ? steps[step ^ distance][i] : steps[step][i];
      });
    });
  }

 private:
  template <class Read>
  TX_DEVICE Steps read(int step_bytes, Read read_pair) const {
    return make_fragment<kSteps>([&](int step) {
      return make_fragment<4>(
          [&](int i) { return read_pair((step ^ first_step_) * step_bytes, i); });
    });
  }

  int first_step_;
  // Of the thread's first two values of k.
  int low_, high_;
};

template <Math kKind, int kCols>
struct ShiftedLoop {
  static constexpr Math kMath = kKind;
  static constexpr ConsumerShape kShape{kMmaRows, kCols};
  static constexpr bool kIsTf32 = kMath == Math::Tf32;
  static constexpr int kProducerRegisters = kIsTf32 ? 88 : 40;
  static constexpr int kLag = 0;
  using Reader = ShiftedReader<kMath>;

  TX_DEVICE static void convert(const BlockParams& block, int b, int box) {
    Tf32Loop<kMmaRows, kCols>::convert(block, b, box);
  }

  template <class... Args>
  TX_DEVICE static void multiply(Accumulators<kMmaRows, kCols>& accumulators,
                                 const BlockParams& block, Args&&... args) {
    if (kIsTf32 || block.b_k_major) {
      multiply_by<true>(accumulators, block, args...);
    } else if constexpr (!kIsTf32) {
      multiply_by<false>(accumulators, block, args...);
    }
  }

 private:
  template <bool kBKMajor>
  TX_DEVICE static void multiply_by(Accumulators<kMmaRows, kCols>& accumulators,
                                    const BlockParams& block, Pipeline& pipeline, int first_row,
                                    int k_blocks, const Turn<kLag>& turn) {
    const Reader reader(block, first_row);
    const uint64_t first_b =
        ptx::wgmma_descriptor(pipeline.stages_address() + block.b_offset, kBoxBytes);
    const auto pin = [](typename Reader::Steps& steps) {
#pragma unroll
      for (int i = 0; i < Reader::kSteps; ++i) ptx::pin_registers(steps[i]);
    };
    // Unless they are set, ptxas copies them in the loop and serialises the wgmmas.
    accumulators = {};
    ptx::pin_registers(accumulators[0]);
    for_each_k_block(accumulators, pipeline, k_blocks, turn, [&](bool accumulate, auto release) {
      const int stage = pipeline.stage_offset();
      auto a = reader.exchange(
          block.a_k_major ? reader.read_k_major(stage) : reader.read_m_major(stage), 1);
      // Until here the k block before runs on other registers. The other consumer fills the gap.
      ptx::wgmma_wait<0>();
      release();
      pin(a);
      a = reader.exchange(a, 2);
      pin(a);
      const uint64_t b = ptx::advance_descriptor(first_b, stage);
      if (kIsTf32 && !block.b_k_major) pipeline.wait_until_converted();
      pipeline.take_next_turn(first_row / kMmaRows);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < Reader::kSteps; ++i) {
        ptx::wgmma<TypeOf<traits_of(kMath).multiplied>, kBKMajor>(
            accumulators[0], a[i], b + i * descriptor_step(kBKMajor), accumulate || i > 0);
      }
      ptx::wgmma_commit();
      pipeline.pass_turn(first_row / kMmaRows);
    });
  }
};

}  // namespace torch_ext::gemm::hopper
