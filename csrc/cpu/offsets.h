// Where each panel's values start. Bits are counted on each call, so that no index can go stale, unless the
// caller vouches for them with a memo.
#pragma once

#include <numeric>
#include <stdexcept>
#include <vector>

#include "cpu/packed.h"
#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

// Clears the lowest set bit of a word that has one, and returns its number.
MASKEDRL_INLINE Index take_lowest(Word& word) {
  Index bit;
#if defined(__BMI__)
  asm("tzcnt %1, %0" : "=r"(bit) : "r"(word) : "cc");  // GCC would zero the register first
#else
  bit = __builtin_ctzll(word);
#endif
  word &= word - 1;
  return bit;
}

class Offsets {
 public:
  // The outputs are cut into `parts`, and each panel gets an offset for each part.
  Offsets(const Packed& weight, Index parts)
      : weight_(weight),
        parts_(parts),
        starts_(weight.memo ? *weight.memo : own_starts_),
        counted_(Index(starts_.size()) == weight.panels() * parts + 1) {
    starts_.resize(weight.panels() * parts + 1);
  }

  // Every thread of the region calls this. False means that using the weight would leave its memory.
  bool count(int threads) {
    if (counted_) {
#pragma omp barrier
      return total() <= weight_.capacity;
    }
    // Where it can, a thread counts the parts that it will go on to use.
    const Index teams = std::min<Index>(parts_, threads);
#pragma omp for collapse(2) schedule(static)
    for (Index team = 0; team < teams; ++team) {
      for (Index panel = 0; panel < weight_.panels(); ++panel) {
        const Range mine = share(parts_, team, teams);
        for (Index part = mine.begin; part < mine.end; ++part)
          starts_[panel * parts_ + part + 1] = owned(panel, rows(part));
      }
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
  // The distance to the same part of a later panel: a jump that the hardware's prefetcher does not foresee.
  Index ahead(Index panel, Index part, Index panels) const {
    return start(std::min(panel + panels, weight_.panels() - 1), part) - start(panel, part);
  }
  // Fetches this part's words of a later panel, unless counting has just done so.
  MASKEDRL_INLINE void prefetch_words(Index panel, Index part, Index panels) const {
    if (counted_) prefetch(panel + panels, rows(part));
  }
  Index total() const { return starts_.back(); }

 private:
  MASKEDRL_INLINE void prefetch(Index panel, Range rows) const {
    const Word* words = weight_.bits + std::min(panel, weight_.panels() - 1) * weight_.outputs;
    for (Index row = rows.begin; row < rows.end; row += 8) __builtin_prefetch(words + row);
  }

  // More than any values can hold, if a bit names a channel that does not exist.
  Index owned(Index panel, Range rows) const {
    const Word* words = weight_.bits + panel * weight_.outputs;
    if (parts_ > 1) prefetch(panel + 2, rows);
    Index count = 0;
    Word any = 0;
#pragma GCC unroll 8
    for (Index row = rows.begin; row < rows.end; ++row)
      count += __builtin_popcountll(words[row]), any |= words[row];
    return any >> (weight_.channels_in(panel % weight_.blocks()) - 1) > 1 ? weight_.capacity + 1 : count;
  }

  const Packed& weight_;
  Index parts_;
  std::vector<Index> own_starts_, &starts_;
  bool counted_;
};

}  // namespace
}  // namespace maskedrl::cpu
