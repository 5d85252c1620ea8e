// Both gradients in one walk over the weights, so that no transposed index is needed. With a row of dy in registers,
// each weight w from channel c does  dx[c] += w * dy  and  dw = sum(x[c] * dy),  on a tile of x and dx that stays in L1.
#include "cpu/columns.h"
#include "cpu/offsets.h"

namespace maskedrl::cpu {
namespace {

constexpr int kWidth = 4;  // vectors across a chunk: the tile is 32 KB with AVX-512
constexpr int kChunk = kWidth * kLanes;

struct Tile {
  Vec x[kBlock][kWidth], dx[kBlock][kWidth];
};

// Adds up the lanes of a stream of vectors, kLanes of them at a time, into consecutive floats.
class LaneSums {
 public:
  static constexpr unsigned kSize = 2 * kBlock;

  LaneSums(Vec* ring, float* to, bool adds) : ring_(ring), to_(to), adds_(adds) {}

  MASKEDRL_INLINE void push(Vec products) { ring_[head_++ % kSize] = products; }

  MASKEDRL_INLINE void flush() {
    for (; head_ - tail_ >= kLanes; tail_ += kLanes) write(kLanes);
    if (head_ == tail_) head_ = tail_ = 0;  // keeps to the cache lines in use
  }

  void finish() {
    const int count = int(head_ - tail_);
    if (count == 0) return;
    while (head_ - tail_ < kLanes) push(Vec{});
    write(count);
  }

 private:
  MASKEDRL_INLINE void write(int count) {
    const Vec sums = row_sums(ring_ + tail_ % kSize);
    __builtin_prefetch(to_ + 256, 1);
    store(to_, adds_ ? load(to_, count) + sums : sums, count);
    to_ += count;
  }

  Vec* ring_;
  float* to_;
  bool adds_;
  unsigned head_ = 0, tail_ = 0;
};

struct Panel {
  const Word* words;
  const float* values;
  float* dvalues;
  bool adds;  // whether dvalues already holds other chunks' sums
  Index rows;
  const float* dy;  // lined up with the overlap's first vector
  Index dy_pitch;
};

template <int V, bool Dx, bool Dw>
__attribute__((noinline)) void backpropagate(const Panel& panel, const Overlap& overlap, Tile& tile) {
  IntVec inside[V];
  for (int v = 0; v < V; ++v) {
    const IntVec column = lane_numbers() + (overlap.first_vector + v) * kLanes;
    inside[v] = (column >= int(overlap.columns.begin)) & (column < int(overlap.columns.end));
  }
  Vec ring[LaneSums::kSize];
  LaneSums sums(ring, panel.dvalues, panel.adds);
  Vec* const x_tile = tile.x[0] + overlap.first_vector;
  const Word* const words = panel.words;
  const float *values = panel.values, *dy_row = panel.dy;
  for (Index row = 0, rows = panel.rows, pitch = panel.dy_pitch; row < rows; ++row, dy_row += pitch) {
    Vec dy[V];
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) {
      dy[v] = Vec(IntVec(load(dy_row + v * kLanes)) & inside[v]);
      __builtin_prefetch(dy_row + 4 * pitch + v * kLanes);
    }
    if constexpr (Dx) __builtin_prefetch(values + 256);
    for (Word word = words[row]; word; word &= word - 1) {
      Vec* const x = x_tile + Index(__builtin_ctzll(word)) * kWidth;
      if constexpr (Dw) {
        Vec products = x[0] * dy[0];
#pragma GCC unroll 4
        for (int v = 1; v < V; ++v) products += x[v] * dy[v];
        sums.push(products);
      }
      if constexpr (Dx) {
        const float w = *values++;
#pragma GCC unroll 4
        for (int v = 0; v < V; ++v) x[kBlock * kWidth + v] += w * dy[v];
      }
    }
    if constexpr (Dw) sums.flush();
  }
  if constexpr (Dw) sums.finish();
}

float row_sum(const float* row, Index size) {
  double total = 0;  // long rows would lose digits in float
  for (Index start = 0; start < size; start += 1024) {
    Vec part{};
    for (Index i = start; i < std::min(start + 1024, size); i += kLanes) part += load(row + i, lanes_left(size - i));
    total += sum(part);
  }
  return float(total);
}

}  // namespace

template <class Isa>
void conv1d_backward(Isa, const Conv1d& conv, const View<const float, 3>& grad, const Conv1dGrads& grads) {
  const Packed& weight = conv.weight;
  const Plan plan(conv, grad.size[2]);
  const bool need_dx = bool(grads.dx), need_dw = grads.dvalues;
  const Matrix<const float> x(need_dw ? conv.x : View<const float, 3>{}, plan.x_order);
  const Matrix<const float> dy(grad, plan.y_order, conv.x.size[0] % kLanes != 0);
  const Matrix<float> dx(grads.dx, plan.x_order);
  const Index columns = conv.x.size[0] * conv.x.size[2], chunks = ceil_div(columns, kChunk), blocks = weight.blocks();
  const int threads = threads_for(2.0 * (weight.capacity + columns) * ceil_div(columns, kLanes), conv.threads);

  // Blocks of inputs share nothing that is written. Where they are too few to go round, the columns are cut into parts
  // too, each with a weight gradient of its own; these are added in order, so the result repeats to the bit.
  const Index parts = blocks >= 4 * threads ? 1 : std::min(chunks, threads / std::gcd(blocks, Index(threads)));
  const Scratch partial_dvalues(need_dw ? (parts - 1) * weight.capacity : 0);
  Offsets offsets(weight, 1);

  const auto compute = [&](Index block, Index part) {
    float* const dvalues = part == 0 ? grads.dvalues : partial_dvalues.floats() + (part - 1) * weight.capacity;
    const Range mine = share(chunks, part, parts);
    const Index begin = mine.begin * kChunk, end = mine.end * kChunk;
    const int channels = weight.channels_in(block);
    Tile tile;
    for (Index chunk = begin; chunk < end; chunk += kChunk) {
      const Index width = std::min<Index>(kChunk, columns - chunk);
      if (need_dw)
        for (int c = 0; c < channels; ++c) load_row(tile.x[c], x.row(block * kBlock + c) + chunk, width);
      if (need_dx) std::fill_n(tile.dx[0], channels * kWidth, Vec{});
      for (Index tap = 0; tap < weight.taps; ++tap) {
        const Run& run = plan.runs[tap];
        const Overlap overlap(run.x, run.size, chunk, width);
        const Index index = weight.panel(tap, block), start = offsets.start(index);
        with_constant<kWidth>(overlap.vectors, [&](auto v) {
          const Panel panel{weight.bits + index * weight.outputs,
                            conv.values + start,
                            need_dw ? dvalues + start : nullptr,
                            chunk > std::max(begin, run.x),
                            weight.outputs,
                            dy.row(0) + chunk + overlap.first_vector * kLanes - run.x + run.y,
                            dy.columns};
          if (need_dx && need_dw) backpropagate<v, true, true>(panel, overlap, tile);
          else if (need_dx) backpropagate<v, true, false>(panel, overlap, tile);
          else if (need_dw) backpropagate<v, false, true>(panel, overlap, tile);
        });
        if (need_dw && chunk == begin && Overlap(run.x, run.size, begin, end - begin).columns.size() == 0)
          std::fill(dvalues + start, dvalues + offsets.start(index + 1), 0.0f);
      }
      if (need_dx)
        for (int c = 0; c < channels; ++c) store_row(dx.row(block * kBlock + c) + chunk, tile.dx[c], width);
    }
  };

#pragma omp parallel num_threads(threads)
  {
    x.synchronise();
    dy.synchronise();
    if (offsets.count()) {
      if (grads.dbias) {
#pragma omp for schedule(static) nowait
        for (Index row = 0; row < weight.outputs; ++row) grads.dbias[row] = row_sum(dy.row(row), dy.columns);
      }
#pragma omp for schedule(static)
      for (Index item = 0; item < blocks * parts; ++item) compute(item / parts, item % parts);
      dx.synchronise();
      for (Index part = 1; need_dw && part < parts; ++part) {
        const float* partial = partial_dvalues.floats() + (part - 1) * weight.capacity;
        // A static schedule gives a thread the same entries in every round, so no barrier is needed.
#pragma omp for schedule(static) nowait
        for (Index i = 0; i < offsets.total(); ++i) grads.dvalues[i] += partial[i];
      }
    }
  }
  offsets.check();
  if (need_dw) std::fill(grads.dvalues + offsets.total(), grads.dvalues + weight.capacity, 0.0f);
}

template void conv1d_backward(Target, const Conv1d&, const View<const float, 3>&, const Conv1dGrads&);

}  // namespace maskedrl::cpu
