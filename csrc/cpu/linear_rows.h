// A linear layer on rows in stock order, for weights too thin to repay turning the rows into columns.
#pragma once

#include "cpu/conv1d.h"

namespace maskedrl::cpu {

// Whether these kernels can take `conv`, whose outputs have `length`, and are likely to be the faster.
inline bool rows_win(const Conv1d& conv, Index length) {
  const Packed& weight = conv.weight;
  if (weight.taps != 1 || conv.x.size[2] != 1 || length != 1 || conv.padding || conv.x.stride[1] != 1)
    return false;
  // Nanoseconds for both passes, less what the two ways have in common, fitted on two cores with AVX-512.
  const double rows = double(conv.x.size[0]), vectors = 2.0 * ceil_div(weight.inputs, 32);
  const double dense = 0.38 * (rows + 17) * weight.outputs * (vectors + 1.5) + 2.6 * rows * vectors;
  const double per_vector = 0.55 * weight.capacity + 10.0 * (weight.inputs + weight.outputs);
  const double packed = 3500 + 4.0 * weight.blocks() * weight.outputs + 0.6 * weight.capacity +
                        ceil_div(conv.x.size[0], 16) * per_vector;
  return dense < packed;
}

template <class Isa>
void forward_by_rows(Isa, const Conv1d& conv, const float* bias, const View<float, 3>& y);

// The rows of dx must be contiguous, like x's.
template <class Isa>
void backward_by_rows(Isa, const Conv1d& conv, const View<const float, 3>& dy, const Conv1dGrads& grads);

}  // namespace maskedrl::cpu
