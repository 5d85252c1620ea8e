// MaskedAdam over many tensors. Pointers travel by value in the kernels' arguments, so no table is copied to
// the device and a graph can replay the launches. The includer supplies `launch`.
#pragma once

#include <algorithm>

#include "cuda/kernels.h"

namespace maskedrl::cuda {
namespace multi_tensor {

constexpr int kThreads = 256;
constexpr int kChunk = 8 * kThreads;  // entries a block

// Both tables are sized to the 4 KB that every driver allows for a kernel's arguments.
struct StepTable {
  static constexpr int kCapacity = 480;
  Index* steps[kCapacity];
};

struct SlotTable {
  static constexpr int kCapacity = 42;
  adam::Slot slots[kCapacity];
  Index first_block[kCapacity];
  int count;
};

static_assert(sizeof(StepTable) + sizeof(adam::Settings) + 16 <= 4096 && sizeof(SlotTable) + 8 <= 4096);

// Calls visit(table, its first slot, its first block, its blocks) until every slot has been in a table.
template <class Visit>
void for_each_table(const std::vector<adam::Slot>& slots, Visit visit) {
  Index before = 0;
  for (std::size_t first = 0; first < slots.size(); first += SlotTable::kCapacity) {
    SlotTable table{};
    table.count = int(std::min<std::size_t>(SlotTable::kCapacity, slots.size() - first));
    Index blocks = 0;
    for (int s = 0; s < table.count; ++s) {
      table.slots[s] = slots[first + s];
      table.first_block[s] = blocks;
      blocks += ceil_div(table.slots[s].count, kChunk);
    }
    visit(table, first, before, blocks);
    before += blocks;
  }
}

struct Chunk {
  int slot;
  Index first, last;
};

__device__ __forceinline__ Chunk this_chunk(const SlotTable& table) {
  int slot = 0;  // the last that starts at or before this block, which passes over empty ones
  for (int end = table.count; end - slot > 1;) {
    const int middle = (slot + end) / 2;
    if (table.first_block[middle] <= blockIdx.x) slot = middle;
    else end = middle;
  }
  const Index first = (blockIdx.x - table.first_block[slot]) * kChunk, count = table.slots[slot].count;
  return {slot, first, first + kChunk < count ? first + kChunk : count};
}

// The total, in thread 0. A fixed tree and no atomics keep it the same in every run.
template <class T>
__device__ T block_sum(T value) {
  __shared__ T parts[kThreads];
  parts[threadIdx.x] = value;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) parts[threadIdx.x] = value += parts[threadIdx.x + half];
  }
  return value;
}

__global__ void sum_squares(const __grid_constant__ SlotTable table, float* sums) {
  const Chunk chunk = this_chunk(table);
  const adam::Slot& slot = table.slots[chunk.slot];
  float total = 0;
  for (Index i = chunk.first + threadIdx.x; i < chunk.last; i += kThreads) {
    const float grad = adam::gradient(slot, slot.index ? slot.index[i] : i);
    total += grad * grad;
  }
  total = block_sum(total);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

__global__ void root_of_sum(const float* sums, Index count, float* norm) {
  double total = 0;
  for (Index i = threadIdx.x; i < count; i += kThreads) total += sums[i];
  total = block_sum(total);
  if (threadIdx.x == 0) *norm = float(sqrt(total));
}

// A launch of its own, so that no block reads a count while another writes it, and double's pow stays out of
// `update`.
__global__ void count_steps(const __grid_constant__ StepTable table, int count, adam::Settings settings,
                            adam::Factors* factors) {
  const int s = blockIdx.x * kThreads + threadIdx.x;
  if (s < count) factors[s] = adam::factors(settings, ++*table.steps[s]);
}

__global__ void update(const __grid_constant__ SlotTable table, const adam::Factors* factors) {
  const Chunk chunk = this_chunk(table);
  const adam::Slot slot = table.slots[chunk.slot];
  const adam::Factors f = factors[chunk.slot];
  for (Index i = chunk.first + threadIdx.x; i < chunk.last; i += kThreads) {
    const Index at = slot.index ? slot.index[i] : i;
    // These loads come before any store, so that they are in flight together.
    float weight = slot.param[at], grad = adam::gradient(slot, at);
    float mean = slot.exp_avg[i], square = slot.exp_avg_sq[i];
    weight = slot.max_exp_avg_sq ? adam::update<true>(f, weight, grad, mean, square, slot.max_exp_avg_sq + i)
                                 : adam::update<false>(f, weight, grad, mean, square, nullptr);
    if (slot.ema && f.ema_rate != 0) slot.ema[i] = adam::average(f, slot.ema[i], weight);
    slot.param[at] = weight;
    slot.exp_avg[i] = mean;
    slot.exp_avg_sq[i] = square;
  }
}

}  // namespace multi_tensor

Index grad_norm_scratch(const std::vector<adam::Slot>& slots) {
  Index blocks = 0;
  for (const adam::Slot& slot : slots) blocks += ceil_div(slot.count, multi_tensor::kChunk);
  return blocks;
}

void grad_norm(const std::vector<adam::Slot>& slots, float* norm, float* scratch, Stream stream) {
  using namespace multi_tensor;
  for_each_table(slots, [&](const SlotTable& table, std::size_t, Index first_block, Index blocks) {
    launch(sum_squares, blocks, kThreads, stream, table, scratch + first_block);
  });
  launch(root_of_sum, 1, kThreads, stream, scratch, grad_norm_scratch(slots), norm);
}

void adam_step(const std::vector<adam::Slot>& slots, const adam::Settings& settings, adam::Factors* scratch,
               Stream stream) {
  using namespace multi_tensor;
  for (std::size_t first = 0; first < slots.size(); first += StepTable::kCapacity) {
    StepTable table{};
    const int count = int(std::min<std::size_t>(StepTable::kCapacity, slots.size() - first));
    for (int s = 0; s < count; ++s) table.steps[s] = slots[first + s].step;
    launch(count_steps, ceil_div(count, kThreads), kThreads, stream, table, count, settings, scratch + first);
  }
  for_each_table(slots, [&](const SlotTable& table, std::size_t first_slot, Index, Index blocks) {
    launch(update, blocks, kThreads, stream, table, scratch + first_slot);
  });
}

}  // namespace maskedrl::cuda
