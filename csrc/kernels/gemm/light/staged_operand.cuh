// An operand of the direct kernel on its way through shared memory. Its rows keep their distance
// from a 16-byte boundary there, so whole vectors copy them however they are aligned.
#pragma once

#include "kernels/core/divisor.h"
#include "kernels/core/ptx/copy.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/gemm/light/run.h"

namespace torch_ext::gemm::light {

// A lane of an mma holds values of one of eight rows, and of one of four neighbouring k.
inline constexpr int kLaneRows = 8;
inline constexpr int kLaneDepth = 4;

struct OperandLayout {
  const char* data;
  // In bytes, as all below.
  Coord stride;
  int64_t line_stride;
  bool k_major;
  Divisor vectors_per_line;
  // A thread copies the same vector of lines so far apart, which are equally aligned.
  int lines_per_pass, vectors_per_pass;
  int64_t pass_stride;
  // Within a stage.
  int offset, end, pitch, row_step, k_step;

  OperandLayout(const Operand& operand, const StagedLines& lines, int tile_rows, int threads,
                int start)
      : data(static_cast<const char*>(operand.view.data)),
        k_major(operand.k_major()),
        offset(start) {
    const int bytes = size_of(operand.view.dtype);
    const Coord& elements = operand.view.stride;
    stride = {elements.outer * bytes, elements.inner * bytes, elements.row * bytes,
              elements.col * bytes};
    line_stride = k_major ? stride.row : stride.col;
    const bool is_aligned = operand.storage().has_aligned_rows(operand.storage_size().col);
    vectors_per_line = Divisor(lines.most_vectors() - (is_aligned ? 1 : 0));
    const int period = is_aligned ? 1 : kVectorBytes / bytes;
    lines_per_pass = std::max(threads / vectors_per_line.value() / period, 1) * period;
    vectors_per_pass = std::min(lines_per_pass, lines.count) * vectors_per_line.value();
    pass_stride = lines_per_pass * line_stride;
    pitch = lines.most_vectors() * kVectorBytes + static_cast<int>(line_stride % kVectorBytes);
    if (bank_conflicts(pitch + kVectorBytes, bytes) < bank_conflicts(pitch, bytes)) {
      pitch += kVectorBytes;
    }
    row_step = k_major ? pitch : bytes;
    k_step = k_major ? bytes : pitch;
    // Rows past the edge are read too, and feed no stored sum.
    const int overhang = kVectorBytes + (k_major ? 0 : tile_rows * bytes);
    end = round_up(start + lines.count * pitch + overhang, kVectorBytes);
  }

 private:
  // Among the lines that a warp reads at once.
  int bank_conflicts(int candidate, int bytes) const {
    const int span = (k_major ? kLaneDepth : kLaneRows) * bytes;
    const auto banks = static_cast<uint32_t>((uint64_t{1} << span / 4) - 1);
    uint32_t taken = 0;
    for (int line = 0; line < (k_major ? kLaneRows : kLaneDepth); ++line) {
      taken |= std::rotl(banks, line * candidate / 4);
    }
    return kWarpSize - std::popcount(taken);
  }
};

// A block's tile of one operand.
template <class T>
class StagedOperand {
 public:
  // `at` has the tile's first row and first k.
  TX_DEVICE StagedOperand(const OperandLayout& layout, const Coord& at, int rows)
      : layout_(layout),
        next_(layout.data + at.dot(layout.stride)),
        start_(layout.offset + reinterpret_cast<uintptr_t>(next_) % kVectorBytes),
        rows_(rows) {}

  // By all threads: starts to copy the next `depth` values of k, and zeros up to a whole step.
  // All but the last are whole steps, which keep the distance from a boundary.
  TX_DEVICE void load(uint32_t stage, int depth) {
    const int filled = layout_.k_major ? rows_ : depth;
    const int lines = layout_.k_major ? rows_ : round_up(depth, mma_depth(sizeof(T)));
    const int line_bytes = (layout_.k_major ? depth : rows_) * sizeof(T);
#pragma unroll 1
    for (int i = threadIdx.x; i < layout_.vectors_per_pass; i += blockDim.x) {
      int line = i / layout_.vectors_per_line;
      uint32_t to = stage + start_ + line * layout_.pitch;
      const int byte = i % layout_.vectors_per_line * kVectorBytes - to % kVectorBytes;
      const int bytes = min(max(line_bytes - byte, 0), kVectorBytes);
      const char* from = next_ + line * layout_.line_stride + byte;
      const int pass = layout_.lines_per_pass;
#pragma unroll 1
      for (to += byte; line < lines; line += pass, to += pass * layout_.pitch) {
        ptx::copy_bytes_async(to, from, line < filled ? bytes : 0);
        from = advance(from, layout_.pass_stride);
      }
    }
    next_ += depth * layout_.stride.col;
  }

  // Of a lane's first value, in a stage, for a warp whose rows begin at `row`.
  TX_DEVICE int own_offset(int row) const {
    return start_ + (row + lane_id() / kLaneDepth) * layout_.row_step +
           lane_id() % kLaneDepth * layout_.k_step;
  }

  // An mma's registers for one step: [eight rows][half of the step]. The order of k in a step is
  // immaterial, so long as both operands have the same.
  template <int kGroups>
  TX_DEVICE auto read(const char* own, int k) const {
    return make_fragment<kGroups>([&](int group) {
      return make_fragment<2>([&](int half) {
        const auto at = [&](int quad) {
          return own +
                 (group * kLaneRows * layout_.row_step + (k + quad * kLaneDepth) * layout_.k_step);
        };
        if constexpr (Float16<T>) {
          return __byte_perm(*reinterpret_cast<const uint16_t*>(at(2 * half)),
                             *reinterpret_cast<const uint16_t*>(at(2 * half + 1)), 0x5410);
        } else {
          return static_cast<double>(*reinterpret_cast<const T*>(at(half)));
        }
      });
    });
  }

 private:
  const OperandLayout& layout_;
  const char* next_;
  int start_;
  int rows_;
};

}  // namespace torch_ext::gemm::light
