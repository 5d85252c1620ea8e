// The widest float vector of the instruction set being compiled. Arithmetic, comparison and ?: work lane by
// lane.
#pragma once

#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "cpu/isa.h"
#include "view.h"

#define MASKEDRL_INLINE inline __attribute__((always_inline))

namespace maskedrl::cpu {
namespace {  // each instruction set gets its own copy of these

constexpr int kLanes = std::is_same_v<Target, Avx512> ? 16 : std::is_same_v<Target, Avx2> ? 8 : 4;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));
using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4)));

MASKEDRL_INLINE Vec splat(float value) { return value - Vec{}; }
MASKEDRL_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
MASKEDRL_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

// 0, 1, 2, ...
MASKEDRL_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// The lanes where `mask` is all ones; the rest read as zero and their memory is not touched.
MASKEDRL_INLINE Vec load(const float* from, IntVec mask) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(_mm512_movepi32_mask(__m512i(mask)), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(mask));
#else
  if (mask[0] & mask[1] & mask[2] & mask[3]) return load(from);
  return Vec{mask[0] ? from[0] : 0, mask[1] ? from[1] : 0, mask[2] ? from[2] : 0, mask[3] ? from[3] : 0};
#endif
}

// Likewise the first `count` lanes, for count in [0, kLanes].
MASKEDRL_INLINE Vec load(const float* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(_bzhi_u32(0xffff, count), from);
#else
  return count == kLanes ? load(from) : load(from, lane_numbers() < count);
#endif
}

MASKEDRL_INLINE void store(float* to, Vec value, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, _bzhi_u32(0xffff, count), value);
#else
  if (count == kLanes) return store(to, value);
  for (int i = 0; i < kLanes - 1; ++i)
    if (i < count) to[i] = value[i];
#endif
}

MASKEDRL_INLINE int lanes_left(Index count) { return count < kLanes ? int(count) : kLanes; }

MASKEDRL_INLINE Vec sqrt(Vec value) {
  for (int i = 0; i < kLanes; ++i) value[i] = __builtin_sqrtf(value[i]);
  return value;
}

using Lanes = std::make_integer_sequence<int, kLanes>;

// Lane i of the result is the i-th of these lanes of a and b, numbered one after the other.
template <int... From>
MASKEDRL_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, From...);
#else
  return __builtin_shuffle(a, b, IntVec{From...});
#endif
}

// Lane i of the result is lane from[i] of `value`.
MASKEDRL_INLINE Vec permute(Vec value, IntVec from) {
#if defined(__clang__)
  Vec result;
  for (int i = 0; i < kLanes; ++i) result[i] = value[from[i]];
  return result;
#else
  return __builtin_shuffle(value, from);
#endif
}

// Four floats, each to be broadcast. That is one load and four shuffles, for loops that are bound by loads.
class Quad {
 public:
  Quad() = default;
  MASKEDRL_INLINE explicit Quad(const float* from) {
#if defined(__AVX512F__)
    repeated_ = _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
#elif defined(__AVX2__)
    repeated_ = _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
    repeated_ = load(from);
#endif
  }

  // For a constant i.
  MASKEDRL_INLINE Vec operator[](int i) const {
    return i == 0   ? pick<0>(Lanes{})
           : i == 1 ? pick<1>(Lanes{})
           : i == 2 ? pick<2>(Lanes{})
                    : pick<3>(Lanes{});
  }

 private:
  template <int Which, int... I>
  MASKEDRL_INLINE Vec pick(std::integer_sequence<int, I...>) const {
    return shuffle<(I / 4 * 4 + Which)...>(repeated_, repeated_);
  }

  Vec repeated_;
};

// One level of a transpose: a's lanes that have bit Gap set trade places with b's that do not.
template <int Gap, int... I>
MASKEDRL_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
  const Vec low = shuffle<(I & Gap ? kLanes + I - Gap : I)...>(a, b);
  b = shuffle<(I & Gap ? kLanes + I : I + Gap)...>(a, b);
  a = low;
}

template <int Gap = kLanes / 2>
MASKEDRL_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i)
    if (!(i & Gap)) exchange<Gap>(rows[i], rows[i + Gap], Lanes{});
  if constexpr (Gap > 1) transpose<Gap / 2>(rows);
}

// Lane i of the result is the sum of rows[i], for kLanes rows.
template <int Gap = 1>
MASKEDRL_INLINE Vec row_sums(const Vec* rows) {
  if constexpr (Gap == kLanes) {
    return *rows;
  } else {
    Vec a = row_sums<2 * Gap>(rows), b = row_sums<2 * Gap>(rows + Gap);
    exchange<Gap>(a, b, Lanes{});
    return a + b;
  }
}

template <int Gap = kLanes / 2>
MASKEDRL_INLINE float sum(Vec a) {
  Vec b = a;
  exchange<Gap>(a, b, Lanes{});
  if constexpr (Gap > 1) return sum<Gap / 2>(a + b);
  return a[0] + b[0];
}

}  // namespace
}  // namespace maskedrl::cpu
