#pragma once

#include <initializer_list>

#include "cpu/vec.h"

namespace maskedrl::cpu {
namespace {

// e^u = 2^n e^r with |r| <= ln(2) / 2, to about one unit in the last place. NaN stays NaN.
MASKEDRL_INLINE Vec exp(Vec u) {
  constexpr float kRound = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec rounded = u * 1.44269504f + kRound, n = rounded - kRound;
  const Vec r = u - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact in products
  Vec series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + term;
  return series * Vec((IntVec(rounded) - IntVec(splat(kRound)) + 127) << 23);
}

}  // namespace
}  // namespace maskedrl::cpu
