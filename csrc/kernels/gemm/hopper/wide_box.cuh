// Rewrites a 32-bit b, in place in its stage, as wgmma needs it:
// K-major, and for fp32 in bf16 pieces.
#pragma once

#include "kernels/gemm/hopper/pieces.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// A square of 32 x 32 values, in the hands of one warp.
class WideBox {
 public:
  static constexpr int kSide = block_k(Math::Fp32);
  static constexpr int kBytes = kSide * kBlockKBytes;

  TX_DEVICE explicit WideBox(int offset) : offset_(offset) {}

  // A lane moves two blocks of 4 x 4. Eight lanes lie on a diagonal, and so in different banks.
  TX_DEVICE void transpose() const {
    const unsigned col = lane_id() % 8;
    const auto row_of = [&](int block) { return col ^ (lane_id() / 8 + 4 * block); };
    const auto rows = make_fragment<8>([&](int i) {
      const float4 row = at<float4>(4 * row_of(i / 4) + i % 4, col * kVectorBytes);
      return Fragment<float, 4>{row.x, row.y, row.z, row.w};
    });
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto value = [&](int j) { return rows[i / 4 * 4 + j][i % 4]; };
      at<float4>(4 * col + i % 4, row_of(i / 4) * kVectorBytes) = {value(0), value(1), value(2),
                                                                   value(3)};
    }
  }

  // A lane takes one n.
  TX_DEVICE void break_into_pieces(bool k_major, int last_pieces) const {
    Fragment<float, kSide> row;
    if (k_major) {
#pragma unroll
      for (int k = 0; k < kSide; k += 4) {
        const float4 values = at<float4>(lane_id(), k * sizeof(float));
        memcpy(&row[k], &values, sizeof(values));
      }
    } else {
      row = make_fragment<kSide>([&](int k) { return at<float>(k, lane_id() * sizeof(float)); });
    }
    __syncwarp();
    last_pieces += lane_id() / 8 * kLastPieceGroupBytes + lane_id() % 8 * kVectorBytes;
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const auto pairs = make_fragment<4>([&](int pair) {
        return pieces_of_pair(row[first_k_of(chunk, pair)], row[first_k_of(chunk, pair) + 1]);
      });
      const auto piece = [&](int i) {
        return uint4{pairs[0][i], pairs[1][i], pairs[2][i], pairs[3][i]};
      };
      at<uint4>(lane_id(), chunk * kVectorBytes) = piece(0);
      at<uint4>(lane_id(), chunk * kVectorBytes + kBlockKBytes / 2) = piece(1);
      shared_value<uint4>(last_pieces + chunk * kLastPieceChunkBytes) = piece(2);
    }
  }

 private:
  template <class T>
  TX_DEVICE T& at(unsigned row, unsigned byte) const {
    return shared_value<T>(offset_ + swizzled(row, byte));
  }

  int offset_;
};

}  // namespace torch_ext::gemm::hopper
