// MaskedAdam's pass over many tensors. It is bound by memory, so work is shared out by entries.
#include "cpu/adam.h"

#include <algorithm>

#include "cpu/vec.h"

namespace maskedrl::cpu {
namespace {

using adam::Factors;
using adam::Slot;

constexpr Index kChunk = 2048;         // entries whose weights are still in L1 when the average reads them
constexpr Index kPerThread = 1 << 14;  // fewer entries do not repay waking a thread
constexpr Index kMany = 1 << 21;       // beyond any cache, so a faster core may as well take more shares

// Calls visit(slot number, first entry, entries, chunk number) for each chunk.
template <class Visit>
void for_each_chunk(const std::vector<Slot>& slots, int threads, Visit visit) {
  Index total = 0;
  for (const Slot& slot : slots) total += slot.count;
  const int shares = int(std::clamp<Index>(total / kPerThread, 1, total < kMany ? threads : 12 * threads));
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (shares > 1)
  for (int share = 0; share < shares; ++share) {
    const Index low = total * share / shares, high = total * (share + 1) / shares;
    Index before = 0, chunk = 0;
    for (std::size_t s = 0; s < slots.size(); before += slots[s++].count)
      for (Index first = 0; first < slots[s].count; first += kChunk, ++chunk)
        if (low <= before + first && before + first < high)
          visit(s, first, std::min(kChunk, slots[s].count - first), chunk);
  }
}

// A chunk of the parameter or its gradient, side by side: in place without an index, else copied to `buffer`.
template <class T>
MASKEDRL_INLINE T* gather(T* dense, const Index* index, Index first, Index count, float* buffer) {
  if (!index) return dense + first;
  for (Index i = 0; i < count; ++i) buffer[i] = dense[index[first + i]];
  return buffer;
}

// Likewise the gradient, with the penalty's.
MASKEDRL_INLINE const float* gradients(const Slot slot, Index first, Index count, float* buffer) {
  if (!slot.importance) return gather(slot.grad, slot.index, first, count, buffer);
  if (slot.index) {
    for (Index i = 0; i < count; ++i) buffer[i] = adam::gradient(slot, slot.index[first + i]);
  } else {
#pragma omp simd
    for (Index i = 0; i < count; ++i) buffer[i] = adam::gradient(slot, first + i);
  }
  return buffer;
}

float sum_of_squares(const float* values, Index count) {
  Vec sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes)
    for (int j = 0; j < 4; ++j) sums[j] += load(values + i + j * kLanes) * load(values + i + j * kLanes);
  for (; i < count; i += kLanes) {
    const Vec rest = load(values + i, lanes_left(count - i));
    sums[0] += rest * rest;
  }
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <bool Amsgrad>
void update_chunk(const Slot& slot, const Factors f, Index first, Index count) {
  float weight_buffer[kChunk], grad_buffer[kChunk];
  float* weights = gather(slot.param, slot.index, first, count, weight_buffer);
  const float* grads = gradients(slot, first, count, grad_buffer);
  float *means = slot.exp_avg + first, *squares = slot.exp_avg_sq + first;
  float* peaks = Amsgrad ? slot.max_exp_avg_sq + first : squares;
#pragma omp simd
  for (Index i = 0; i < count; ++i)
    weights[i] = adam::update<Amsgrad>(f, weights[i], grads[i], means[i], squares[i], peaks + i);
  if (slot.ema && f.ema_rate != 0) {
    float* averages = slot.ema + first;
#pragma omp simd
    for (Index i = 0; i < count; ++i) averages[i] = adam::average(f, averages[i], weights[i]);
  }
  if (slot.index)
    for (Index i = 0; i < count; ++i) slot.param[slot.index[first + i]] = weights[i];
}

}  // namespace

template <class Isa>
float grad_norm(Isa, const std::vector<Slot>& slots, int threads) {
  Index chunks = 0;
  for (const Slot& slot : slots) chunks += ceil_div(slot.count, kChunk);
  std::vector<float> sums(chunks);
  for_each_chunk(slots, threads, [&](std::size_t s, Index first, Index count, Index chunk) {
    float buffer[kChunk];
    sums[chunk] = sum_of_squares(gradients(slots[s], first, count, buffer), count);
  });
  double total = 0;
  for (float part : sums) total += part;
  return float(std::sqrt(total));
}

template <class Isa>
void adam_step(Isa, const std::vector<Slot>& slots, const adam::Settings& settings, int threads) {
  std::vector<Factors> factors(slots.size());
  for (std::size_t s = 0; s < slots.size(); ++s) {
    const Index step = ++*slots[s].step;
    factors[s] = s > 0 && step == *slots[s - 1].step ? factors[s - 1] : adam::factors(settings, step);
  }
  for_each_chunk(slots, threads, [&](std::size_t s, Index first, Index count, Index) {
    (slots[s].max_exp_avg_sq ? update_chunk<true> : update_chunk<false>)(slots[s], factors[s], first, count);
  });
}

template float grad_norm(Target, const std::vector<Slot>&, int);
template void adam_step(Target, const std::vector<Slot>&, const adam::Settings&, int);

}  // namespace maskedrl::cpu
