// What the bindings call. Nothing here waits for the device or allocates, so all of it can be captured in a
// graph.
#pragma once

#include <vector>

#include "../adam.h"
#include "../nearest_code.h"

namespace maskedrl::cuda {

struct Stream {
  int device;
  void* handle;
};

// Each kernel borrows device memory for as many items as its _scratch function says. Errors throw
// runtime_error.

Index grad_norm_scratch(const std::vector<adam::Slot>& slots);
void grad_norm(const std::vector<adam::Slot>& slots, float* norm, float* scratch, Stream stream);

// The scratch holds one item a slot.
void adam_step(const std::vector<adam::Slot>& slots, const adam::Settings& settings, adam::Factors* scratch,
               Stream stream);

Index nearest_code_scratch(const nearest::Problem& problem);
void nearest_code(const nearest::Problem& problem, nearest::Match* scratch, Stream stream);

}  // namespace maskedrl::cuda
