// A network of packed convolutions and norms, run in one call. maskedrl/ops/program.py records the steps.
#pragma once

#include <variant>
#include <vector>

#include "cpu/conv1d.h"
#include "cpu/group_norm_mish.h"

namespace maskedrl::cpu {

constexpr Index kNone = -1;

// Activations are numbered: 0 is the input, and i + 1 the result of step i.
struct Step {
  struct Join {};
  struct Mish {};
  struct Take {};  // channels of `shifts`

  // The layer's `x` and `threads` are filled in as it runs.
  std::variant<Conv1d, GroupNormMish, Join, Mish, Take> layer;
  Index channels, length;  // of the result
  Index source;            // none for a take
  Index other = kNone;     // a norm's residual, or what a join appends
  Index shift = kNone;     // among the channels of `shifts`: a norm's shift, a mish's gate or what is taken
  const float* bias = nullptr;  // a convolution's
};

// The last step is a convolution, and every other result is read by a later step.
struct Program {
  std::vector<Step> steps;
  View<const float, 3> x, shifts;
  // Room for the results of all steps but the last. Null if no backward pass will follow.
  float* saved;
  int threads;

  Index saved_per_entry() const {
    Index floats = 0;
    for (std::size_t i = 0; i + 1 < steps.size(); ++i) floats += steps[i].channels * steps[i].length;
    return floats;
  }
};

struct ProgramGrads {
  View<float, 3> dx, dshifts;              // may be null; both are added to
  std::vector<View<float, 1>> parameters;  // the weight's and the bias's, for each step
};

template <class Isa>
void program_forward(Isa, const Program& program, const View<float, 3>& y);

template <class Isa>
void program_backward(Isa, const Program& program, const View<const float, 3>& dy, const ProgramGrads& grads);

}  // namespace maskedrl::cpu
