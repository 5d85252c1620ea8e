// The forward pass for a handful of columns, as when acting in one environment, where vectors along the batch
// would be nearly empty. AVX-512 can spread packed values over their lanes in one instruction, so here
// vectors run along the input channels, and each output's lanes are added up at the end.
#pragma once

#include <atomic>

#include "cpu/matrix.h"
#include "cpu/offsets.h"

#if defined(__AVX512F__)

namespace maskedrl::cpu {
namespace {

constexpr int kNarrow = 8;                  // columns at most
constexpr int kNarrowRows = 64;             // outputs at a time: their sums fill at most 32 KB
constexpr int kQuarters = kBlock / kLanes;  // vectors in a block

// A word costs about 3 + 2 * columns cycles here whatever it holds, and 1.4 for each weight in the wide
// kernel.
inline bool narrow_wins(const Packed& weight, const Plan& plan, Index x_columns, Index y_columns) {
  double cycles = 0;
  for (const Run& run : plan.runs) cycles += run.size ? 3 + 2 * run.size : 0;
  return plan.sheets.count == 1 && y_columns <= kNarrow && x_columns <= 2 * kNarrow &&
         cycles * weight.blocks() * weight.outputs < 1.4 * weight.capacity;
}

// x is [N columns][64 channels].
template <int N>
__attribute__((noinline)) void accumulate_narrow(const Word* words, Index rows, const float* values,
                                                 const Vec* x, Vec* sums, Index pitch, Index ahead) {
  Vec inputs[N][kQuarters];
#pragma GCC unroll 32
  for (int i = 0; i < N * kQuarters; ++i) inputs[i / kQuarters][i % kQuarters] = x[i];
  for (Index row = 0; row < rows; ++row, sums += pitch) {
    __builtin_prefetch(values + ahead);
    const Word word = words[row];
    Vec total[N];
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) total[n] = sums[n];
#pragma GCC unroll 4
    for (int q = 0; q < kQuarters; ++q) {
      const float* from = values + __builtin_popcountll(_bzhi_u64(word, q * kLanes));
      __mmask16 owned;
      asm("kmovw %1, %0"
          : "=k"(owned)
          : "m"(reinterpret_cast<const __mmask16*>(words + row)[q]));  // GCC takes three steps
      // The zeroing form would wait for its register's last value on AMD. What the other lanes hold is never
      // used.
      const Vec w = _mm512_mask_expandloadu_ps(inputs[0][q], owned, from);
#pragma GCC unroll 8
      for (int n = 0; n < N; ++n) total[n] = _mm512_mask3_fmadd_ps(w, inputs[n][q], total[n], owned);
    }
    values += __builtin_popcountll(word);
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) sums[n] = total[n];
  }
}

inline void forward_narrow(const Conv1d& conv, const Plan& plan, const float* bias,
                           const Matrix<const float>& x, const Matrix<float>& y, int threads) {
  const Packed& weight = conv.weight;
  const Index parts = ceil_div(weight.outputs, kNarrowRows), block_size = x.columns * kQuarters;
  const Scratch transposed(threads * weight.blocks() * block_size * kLanes);
  Offsets offsets(weight, parts);

  const auto compute = [&](Index part, const Vec* inputs) {
    const Range rows = offsets.rows(part);
    const Index count = rows.size() * y.columns;
    Vec sums[kNarrowRows * kNarrow];
    std::fill_n(sums, ceil_div(count, kLanes) * kLanes, Vec{});
    for (Index tap = 0; tap < weight.taps; ++tap) {
      const Run& run = plan.runs[tap];
      with_constant<kNarrow>(int(run.size), [&](auto n) {
        for (Index block = 0; block < weight.blocks(); ++block) {
          const Index panel = weight.panel(tap, block);
          offsets.prefetch_words(panel, part, 2);
          accumulate_narrow<n>(weight.bits + panel * weight.outputs + rows.begin, rows.size(),
                               conv.values + offsets.start(panel, part),
                               inputs + block * block_size + run.x * kQuarters, sums + run.y, y.columns,
                               offsets.ahead(panel, part, 2));
        }
      });
    }
    float* const result = y.row(0, rows.begin);
    for (Index i = 0; i < count; i += kLanes) store(result + i, row_sums(sums + i), lanes_left(count - i));
    for (Index row = rows.begin; bias && row < rows.end; ++row)
      for (Index column = 0; column < y.columns; ++column) y.row(0, row)[column] += bias[row];
  };

  // Cores seldom run at one speed, so each takes the next part when it is free.
  std::atomic<Index> next_part{threads};
#pragma omp parallel num_threads(threads)
  {
    x.synchronise();
    if (offsets.count(threads)) {
#pragma omp for schedule(static)
      for (int thread = 0; thread < threads; ++thread) {
        Vec* const inputs = transposed.vectors() + thread * weight.blocks() * block_size;
        for (Index c = 0; c < weight.inputs; c += kLanes) {
          Vec square[kLanes];
          for (int i = 0; i < kLanes; ++i)
            square[i] = c + i < weight.inputs ? load(x.row(0, c + i), int(x.columns)) : Vec{};
          transpose(square);
          for (Index n = 0; n < x.columns; ++n)
            inputs[c / kBlock * block_size + n * kQuarters + c % kBlock / kLanes] = square[n];
        }
        for (Index part = thread; part < parts; part = next_part++) compute(part, inputs);
      }
      y.synchronise();
    }
  }
  offsets.check();
}

}  // namespace
}  // namespace maskedrl::cpu

#endif
