// One task's share of a weight, as maskedrl/masks/layout.py defines it.
#pragma once

#include <vector>

#include "view.h"

namespace maskedrl::cpu {

using Word = std::uint64_t;
constexpr int kBlock = 64;  // input channels in a word

// A panel is one tap and one block of inputs: a word for each output, and those words' values back to back.
struct Packed {
  const Word* bits;  // [tap][block][output]
  Index taps, inputs, outputs;
  Index capacity;  // the length of values, at least the number of set bits
  // If given, the first call leaves its offsets here, for later ones with the same bits, shapes and threads.
  std::vector<Index>* memo = nullptr;

  Index blocks() const { return ceil_div(inputs, kBlock); }
  Index panels() const { return taps * blocks(); }
  Index panel(Index tap, Index block) const { return tap * blocks() + block; }
  int channels_in(Index block) const { return int(block + 1 < blocks() ? kBlock : inputs - block * kBlock); }
};

}  // namespace maskedrl::cpu
