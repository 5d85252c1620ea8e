#pragma once

#include <vector>

#include "../adam.h"

namespace maskedrl::cpu {

// The Euclidean norm of the slots' gradients. It does not depend on the thread count.
template <class Isa>
float grad_norm(Isa, const std::vector<adam::Slot>& slots, int threads);

template <class Isa>
void adam_step(Isa, const std::vector<adam::Slot>& slots, const adam::Settings& settings, int threads);

}  // namespace maskedrl::cpu
