// y = mish(group_norm(x) * weight + bias) + addend. x, y, dx and dshift lie in memory as
// [channel][position][batch].
#pragma once

#include "view.h"

namespace maskedrl::cpu {

struct GroupNormMish {
  View<const float, 3> x;
  const float *weight, *bias;
  Index groups;
  float eps;
  int threads;
};

struct GroupNormMishGrads {
  float *dx, *dweight, *dbias;
  float* dshift;  // dy summed over positions; may be null
};

// addend has x's shape and any strides, or is null.
template <class Isa>
void group_norm_mish_forward(Isa, const GroupNormMish& norm, const View<const float, 3>& addend, float* y);

template <class Isa>
void group_norm_mish_backward(Isa, const GroupNormMish& norm, const View<const float, 3>& dy,
                              const GroupNormMishGrads& grads);

// Mish alone: its value, or with dy its gradient.
template <class Isa>
void mish(Isa, const View<const float, 1>& x, const float* dy, float* out, int threads);

}  // namespace maskedrl::cpu
