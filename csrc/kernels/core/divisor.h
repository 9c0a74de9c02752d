// Division by a run-time constant as one multiply: a GPU has no divide instruction.
#pragma once

#include <bit>

#include "kernels/core/common.h"

namespace torch_ext {

// Exact for dividends in [0, 2^31) and divisors in [1, 2^31).
class Divisor {
 public:
  Divisor() = default;
  TX_HOST_DEVICE explicit Divisor(int value)
      : value_(value),
        shift_(31 + std::bit_width(static_cast<uint32_t>(value - 1))),
        multiplier_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value))) {}

  TX_HOST_DEVICE int value() const { return value_; }

  friend TX_HOST_DEVICE int operator/(int dividend, const Divisor& divisor) {
    const uint64_t product = uint64_t{static_cast<uint32_t>(dividend)} * divisor.multiplier_;
    return static_cast<int>(product >> divisor.shift_);
  }

  friend TX_HOST_DEVICE int operator%(int dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  int value_ = 1;
  uint32_t shift_ = 31;
  uint32_t multiplier_ = 1U << 31;
};

}  // namespace torch_ext
