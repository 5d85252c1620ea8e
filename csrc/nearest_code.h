// What every nearest-code search shares. Dimensions: G groups, N rows, K codes, D coordinates.
//
// Distances are sums of squared differences. |x|^2 - 2xc + |c|^2 would cancel away the digits that decide.
#pragma once

#include <cmath>

#include "portable.h"
#include "view.h"

namespace maskedrl::nearest {

struct Problem {
  const float* x;      // (G, N, D)
  const float* codes;  // (G, K, D)
  Index* index;        // (G, N)
  Index G, N, K, D;
};

struct Match {
  float distance;  // infinite until a code is found
  int code;
};

MASKEDRL_PORTABLE Match no_match() { return {INFINITY, -1}; }

MASKEDRL_PORTABLE Match better(Match a, Match b) {
  return b.distance < a.distance || (b.distance == a.distance && b.code < a.code) ? b : a;
}

MASKEDRL_PORTABLE double exact_distance(const float* x, const float* code, Index D) {
  double total = 0;
  for (Index d = 0; d < D; ++d) total += (double(x[d]) - code[d]) * (double(x[d]) - code[d]);
  return total;
}

// Stores a row's result, given its best in each part of the codebook: `matches` is (parts, G * N).
// If float's squares overflowed or vanished, it searches again in double.
MASKEDRL_PORTABLE void settle(const Problem& p, Index row, const Match* matches, Index parts) {
  Match match = no_match();
  for (Index part = 0; part < parts; ++part) match = better(match, matches[part * p.G * p.N + row]);
  const float *x = p.x + row * p.D, *codes = p.codes + row / p.N * p.K * p.D;
  const bool trusted = match.distance < INFINITY &&
                       (match.distance > 1e-30f || exact_distance(x, codes + match.code * p.D, p.D) == 0);
  Index best = trusted ? match.code : -1;
  double least = INFINITY;
  for (Index k = 0; !trusted && k < p.K; ++k) {
    const double distance = exact_distance(x, codes + k * p.D, p.D);
    if (distance < least) least = distance, best = k;
  }
  p.index[row] = best;
}

}  // namespace maskedrl::nearest
