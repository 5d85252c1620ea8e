// Where each panel's values start. Counting bits on every call costs about 3% and spares an index that could go stale.
#pragma once

#include <numeric>
#include <stdexcept>
#include <vector>

#include "cpu/packed.h"
#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

class Offsets {
 public:
  // The outputs are cut into `parts`, and each panel gets an offset for each part.
  Offsets(const Packed& weight, Index parts) : weight_(weight), parts_(parts), starts_(weight.panels() * parts + 1) {}

  // Every thread of the region calls this. False means that using the weight would leave its memory.
  bool count() {
    const Index panels = weight_.panels();
#pragma omp for schedule(static)
    for (Index item = 0; item < panels * parts_; ++item) {
      const Index part = item / panels, panel = item % panels;
      const Word* words = weight_.bits + panel * weight_.outputs;
      const Range rows = this->rows(part);
      Index owned = 0;
      Word any = 0;
#pragma GCC unroll 4
      for (Index row = rows.begin; row < rows.end; ++row) owned += __builtin_popcountll(words[row]), any |= words[row];
      const bool past_last_channel = any >> (weight_.channels_in(panel % weight_.blocks()) - 1) > 1;
      starts_[panel * parts_ + part + 1] = past_last_channel ? weight_.capacity + 1 : owned;
    }
#pragma omp single
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    return total() <= weight_.capacity;
  }

  // Exceptions cannot leave a parallel region, so this is called after it.
  void check() const {
    if (total() > weight_.capacity) throw std::invalid_argument("the mask does not fit the packed values");
  }

  Range rows(Index part) const { return share(weight_.outputs, part, parts_); }
  Index start(Index panel, Index part = 0) const { return starts_[panel * parts_ + part]; }
  Index total() const { return starts_.back(); }

 private:
  const Packed& weight_;
  Index parts_;
  std::vector<Index> starts_;
};

}  // namespace
}  // namespace maskedrl::cpu
