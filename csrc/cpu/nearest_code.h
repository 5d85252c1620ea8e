#pragma once

#include "../nearest_code.h"

namespace maskedrl::cpu {

template <class Isa>
void nearest_code(Isa, const nearest::Problem& problem, int threads);

}  // namespace maskedrl::cpu
