#include "cpu/expand.h"

#include "cpu/offsets.h"

namespace maskedrl::cpu {
namespace {

// Walks the dense weight in patches that stay in cache. For each, calls prepare(first, count) on its
// contiguous stretches, and then visit(place in dense, place in values) on its owned entries. Returns how
// many are owned.
template <class Prepare, class Visit>
Index walk(const Packed& weight, bool transposed, int available, Prepare prepare, Visit visit) {
  const Index taps = weight.taps;
  const Index row_step = transposed ? taps : weight.inputs * taps,
              channel_step = transposed ? weight.outputs * taps : taps;
  const int threads = threads_for(double(weight.outputs) * weight.inputs * taps / 2, available);
  const Index patch_rows = std::max<Index>(64 / taps, 8);
  Offsets offsets(weight, threads);
  std::vector<Index> cursors(threads * (taps + 16));  // spaced so that threads share no cache line

#pragma omp parallel num_threads(threads)
  if (offsets.count(threads)) {
#pragma omp for schedule(static)
    for (int part = 0; part < threads; ++part) {
      const Range rows = offsets.rows(part);
      Index* const next = &cursors[part * (taps + 16)];
      for (Index block = 0; block < weight.blocks(); ++block) {
        const Index corner = block * kBlock * channel_step, channels = weight.channels_in(block);
        for (Index tap = 0; tap < taps; ++tap) next[tap] = offsets.start(weight.panel(tap, block), part);
        for (Index first = rows.begin; first < rows.end; first += patch_rows) {
          const Index end = std::min(first + patch_rows, rows.end);
          if (transposed)
            for (Index c = 0; c < channels; ++c)
              prepare(corner + c * channel_step + first * taps, (end - first) * taps);
          else
            for (Index row = first; row < end; ++row) prepare(corner + row * row_step, channels * taps);
          for (Index tap = 0; tap < taps; ++tap) {
            const Word* words = weight.bits + weight.panel(tap, block) * weight.outputs;
            Index at = next[tap];
            for (Index row = first; row < end; ++row)
              for (Word word = words[row]; word; word &= word - 1)
                visit(corner + row * row_step + tap + __builtin_ctzll(word) * channel_step, at++);
            next[tap] = at;
          }
        }
      }
    }
  }
  offsets.check();
  return offsets.total();
}

}  // namespace

template <class Isa, class T>
void expand(Isa, const Packed& weight, bool transposed, const T* values, const T* base, T* dense,
            int threads) {
  walk(
      weight, transposed, threads,
      [=](Index first, Index count) {
        base ? std::copy_n(base + first, count, dense + first) : std::fill_n(dense + first, count, T(0));
      },
      [=](Index place, Index value) { dense[place] += values[value]; });
}

template <class Isa, class T>
void gather(Isa, const Packed& weight, bool transposed, const T* dense, T* values, int threads) {
  const Index owned = walk(
      weight, transposed, threads,
      [=](Index first, Index count) {
        for (Index i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(dense + first + i);
      },
      [=](Index place, Index value) { values[value] = dense[place]; });
  std::fill(values + owned, values + weight.capacity, T(0));
}

template <class Isa>
Index pack_bits(Isa, const View<const bool, 3>& mask, Word* bits, int threads) {
  const Packed shape{bits, mask.size[2], mask.size[1], mask.size[0], 0};
  Index owned = 0;
#pragma omp parallel for schedule(static) reduction(+ : owned) num_threads(threads_for(mask.numel(), threads))
  for (Index row = 0; row < shape.outputs; ++row) {
    for (Index block = 0; block < shape.blocks(); ++block) {
      for (Index tap = 0; tap < shape.taps; ++tap) {
        const bool* flags = mask.data + (row * shape.inputs + block * kBlock) * shape.taps + tap;
        Word word = 0;
#pragma GCC unroll 8
        for (int c = shape.channels_in(block) - 1; c >= 0; --c) word = 2 * word + flags[c * shape.taps];
        bits[shape.panel(tap, block) * shape.outputs + row] = word;
        owned += __builtin_popcountll(word);
      }
    }
  }
  return owned;
}

template Index pack_bits(Target, const View<const bool, 3>&, Word*, int);
template void expand(Target, const Packed&, bool, const float*, const float*, float*, int);
template void expand(Target, const Packed&, bool, const double*, const double*, double*, int);
template void gather(Target, const Packed&, bool, const float*, float*, int);
template void gather(Target, const Packed&, bool, const double*, double*, int);

}  // namespace maskedrl::cpu
