// Conv1d and ConvTranspose1d on packed weights. Activations are (B, channels, length) with any strides.
#pragma once

#include "cpu/packed.h"

namespace maskedrl::cpu {

// A tap joins position j of the short side to position j * stride + tap * dilation - padding of the long
// side. The long side is the input, or the output if transposed.
struct Conv1d {
  Packed weight;
  const float* values;
  Index stride, padding, dilation;
  bool transposed;
  View<const float, 3> x;
  int threads;
};

// Any of these may be null.
struct Conv1dGrads {
  View<float, 3> dx;
  float* dvalues;
  float* dbias;
};

template <class Isa>
void conv1d_forward(Isa, const Conv1d& conv, const float* bias, const View<float, 3>& y);

template <class Isa>
void conv1d_backward(Isa, const Conv1d& conv, const View<const float, 3>& dy, const Conv1dGrads& grads);

}  // namespace maskedrl::cpu
