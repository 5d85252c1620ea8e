// Sharing work among OpenMP threads. Loops marked `omp for` here belong to their caller's parallel region.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/vec.h"

namespace maskedrl::cpu {
namespace {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// One of `parts` near-equal pieces of [0, total).
inline Range share(Index total, Index part, Index parts) {
  return {total * part / parts, total * (part + 1) / parts};
}

// Waking a thread and moving data to its cache costs tens of microseconds, so small jobs use fewer.
inline int threads_for(double cycles, int available) {
  return int(std::clamp(cycles / 75000, 1.0, double(available)));
}

// Uninitialised, aligned memory.
class Scratch {
 public:
  explicit Scratch(Index floats) : vectors_(floats ? new Aligned[ceil_div(floats, kLanes)] : nullptr) {}
  Vec* vectors() const { return reinterpret_cast<Vec*>(vectors_.get()); }
  float* floats() const { return reinterpret_cast<float*>(vectors_.get()); }

 private:
  struct Aligned {
    Vec lanes;
  };
  std::unique_ptr<Aligned[]> vectors_;
};

}  // namespace
}  // namespace maskedrl::cpu
