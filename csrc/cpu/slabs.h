// The convolution of conv1d.h, a few batch entries at a time where the activations outweigh the weights.
#pragma once

#include "cpu/conv1d.h"

namespace maskedrl::cpu {

template <class Isa>
void forward_in_slabs(Isa, const Conv1d& conv, const float* bias, const View<float, 3>& y);

template <class Isa>
void backward_in_slabs(Isa, const Conv1d& conv, const View<const float, 3>& dy, const Conv1dGrads& grads);

}  // namespace maskedrl::cpu
