// The counter-based generator of maskedrl/ops/dropout.py.
#pragma once

#include "cpu/tokens.h"
#include "cpu/vec.h"

namespace maskedrl::cpu {
namespace {

// For the entries first, first + 1, ...: 0 where dropped, else the factor that keeps the mean.
MASKEDRL_INLINE Vec dropout_factors(const Dropout& dropout, Index first) {
  using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
  constexpr std::uint32_t kLevels = 1 << 24;
  if (!dropout.threshold) return splat(1);
  Bits bits = ((Bits(lane_numbers()) + std::uint32_t(first)) ^ dropout.seed[0]) * 0x7feb352d;
  bits = ((bits ^ bits >> 16) + dropout.seed[1]) * 0x21f0aaad;
  bits = (bits ^ bits >> 15) * 0x735a2d97;
  return IntVec(bits >> 8) < int(dropout.threshold)
             ? Vec{}
             : splat(float(kLevels) / float(kLevels - dropout.threshold));
}

}  // namespace
}  // namespace maskedrl::cpu
