// Both gradients in one walk over the weights, so that no transposed index is needed. With a row of dy in
// registers, each weight w from channel c does  dx[c] += w * dy  and  dw = sum(x[c] * dy),  on a tile of x
// and dx that stays in L1.
#include "cpu/matrix.h"
#include "cpu/offsets.h"

namespace maskedrl::cpu {
namespace {

constexpr int kWidth = 4;  // vectors across a chunk: the tile is 32 KB with AVX-512
constexpr int kChunk = kWidth * kLanes;

struct Tile {
  Vec x[kBlock][kWidth], dx[kBlock][kWidth];
};

// Takes the next N channels of a word, or all that it has. Lane i of the result, for i < N, is a share of the
// sum over the lanes of product(channel i, i), and the whole sum once N is kLanes.
template <int N, class Product>
MASKEDRL_INLINE Vec lane_sums(Word& word, const Product& product, int first = 0) {
  if constexpr (N == 1) {
    return product(take_lowest(word), first);
  } else {
    Vec a = lane_sums<N / 2>(word, product, first), b{};
    if (__builtin_expect(word != 0, 1)) b = lane_sums<N / 2>(word, product, first + N / 2);
    exchange<N / 2>(a, b, Lanes{});
    return a + b;
  }
}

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
  float* dvalues = panel.dvalues;
  const bool adds = panel.adds;
  Vec* x_tile = tile.x[0] + overlap.first_vector;
  asm("" : "+r"(x_tile));  // or GCC adds the two terms again for every weight
  const Word* const words = panel.words;
  const float *values = panel.values, *dy_row = panel.dy;
  for (Index row = 0, rows = panel.rows, pitch = panel.dy_pitch; row < rows; ++row, dy_row += pitch) {
    Vec dy[V];
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) {
      dy[v] = load(dy_row + v * kLanes, inside[v]);
      __builtin_prefetch(dy_row + 4 * pitch + v * kLanes);
    }
    if constexpr (Dx) __builtin_prefetch(values + 256);
    if constexpr (Dw) __builtin_prefetch(dvalues + 256, 1);
    const auto product = [&](Index channel, int i) __attribute__((always_inline)) {
      Vec* const x = x_tile + channel * kWidth;
      Vec products{};
      if constexpr (Dw) {
        products = x[0] * dy[0];
#pragma GCC unroll 4
        for (int v = 1; v < V; ++v) products += x[v] * dy[v];
      }
      if constexpr (Dx) {
        const float w = values[i];
#pragma GCC unroll 4
        for (int v = 0; v < V; ++v) x[kBlock * kWidth + v] += w * dy[v];
      }
      return products;
    };
    for (Word word = words[row]; word;) {
      const int count = lanes_left(__builtin_popcountll(word));
      const Vec sums = lane_sums<kLanes>(word, product);
      values += count;
      if constexpr (Dw) {
        store(dvalues, adds ? load(dvalues, count) + sums : sums, count);
        dvalues += count;
      }
    }
  }
}

float row_sum(const Matrix<const float>& matrix, Index sheets, Index row) {
  double total = 0;  // long rows would lose digits in float
  for (Index sheet = 0; sheet < sheets; ++sheet) {
    for (Index start = 0; start < matrix.columns; start += 1024) {
      const Index end = std::min(start + 1024, matrix.columns);
      Vec part{};
      for (Index i = start; i < end; i += kLanes)
        part += load(matrix.row(sheet, row) + i, lanes_left(end - i));
      total += sum(part);
    }
  }
  return float(total);
}

}  // namespace

template <class Isa>
void conv1d_backward(Isa, const Conv1d& conv, const View<const float, 3>& grad, const Conv1dGrads& grads) {
  const Packed& weight = conv.weight;
  const bool need_dx = bool(grads.dx), need_dw = grads.dvalues;
  const Plan plan(conv, grad.size[2], grad.stride[2] == 1 && (!need_dx || grads.dx.stride[2] == 1));
  const Matrix<const float> x(need_dw ? conv.x : View<const float, 3>{}, plan.x_order, plan.sheets);
  const Matrix<const float> dy(grad, plan.y_order, plan.sheets);
  const Matrix<float> dx(grads.dx, plan.x_order, plan.sheets);
  const Index columns = plan.sheets.batch * conv.x.size[2], blocks = weight.blocks();
  const Index per_sheet = ceil_div(columns, kChunk), chunks = plan.sheets.count * per_sheet;
  const int threads =
      threads_for(plan.cycles_per_vector * plan.sheets.count * ceil_div(columns, kLanes), conv.threads);

  // Blocks of inputs share nothing that is written. Where they are too few to go round, the chunks are cut
  // into parts too, each with a weight gradient of its own; these are added in order, so the result repeats
  // to the bit. With many sheets, each thread keeps to those that it has just copied.
  const Index by_blocks =
      blocks >= 4 * threads ? 1 : std::min(chunks, threads / std::gcd(blocks, Index(threads)));
  const Index parts = plan.sheets.count >= 8 * threads ? threads : by_blocks;
  const Scratch partial_dvalues(need_dw ? (parts - 1) * weight.capacity : 0);
  std::vector<char> written(parts * weight.panels());
  Offsets offsets(weight, 1);

  const auto compute_chunk = [&](Index block, Index sheet, Index chunk, float* dvalues, char* written) {
    const Index width = std::min<Index>(kChunk, columns - chunk);
    const int channels = weight.channels_in(block);
    Tile tile;
    for (int c = 0; need_dw && c < channels; ++c)
      load_row(tile.x[c], x.row(sheet, block * kBlock + c) + chunk, width);
    if (need_dx) std::fill_n(tile.dx[0], channels * kWidth, Vec{});
    for (Index tap = 0; tap < weight.taps; ++tap) {
      const Run& run = plan.runs[tap];
      const Overlap overlap(run.x, run.size, chunk, width);
      const Index index = weight.panel(tap, block), start = offsets.start(index);
      with_constant<kWidth>(overlap.vectors, [&](auto v) {
        const Panel panel{weight.bits + index * weight.outputs,
                          conv.values + start,
                          need_dw ? dvalues + start : nullptr,
                          written[tap] != 0,
                          weight.outputs,
                          dy.row(sheet, 0) + chunk + overlap.first_vector * kLanes - run.x + run.y,
                          dy.pitch()};
        if (!panel.adds) written[tap] = true;
        if (need_dx && need_dw) backpropagate<v, true, true>(panel, overlap, tile);
        else if (need_dx) backpropagate<v, true, false>(panel, overlap, tile);
        else if (need_dw) backpropagate<v, false, true>(panel, overlap, tile);
      });
    }
    for (int c = 0; need_dx && c < channels; ++c)
      store_row(dx.row(sheet, block * kBlock + c) + chunk, tile.dx[c], width);
  };

  const auto compute = [&](Index block, Index part) {
    float* const dvalues =
        part == 0 ? grads.dvalues : partial_dvalues.floats() + (part - 1) * weight.capacity;
    char* const taps_written = &written[(block * parts + part) * weight.taps];
    const Range mine = share(chunks, part, parts);
    for (Index chunk = mine.begin; chunk < mine.end; ++chunk)
      compute_chunk(block, chunk / per_sheet, chunk % per_sheet * kChunk, dvalues, taps_written);
    for (Index tap = 0; need_dw && tap < weight.taps; ++tap) {
      const Index index = weight.panel(tap, block);
      if (!taps_written[tap])
        std::fill(dvalues + offsets.start(index), dvalues + offsets.start(index + 1), 0.0f);
    }
  };

#pragma omp parallel num_threads(threads)
  {
    x.synchronise();
    dy.synchronise();
    if (offsets.count(threads)) {
      if (grads.dbias) {
#pragma omp for schedule(static) nowait
        for (Index row = 0; row < weight.outputs; ++row)
          grads.dbias[row] = row_sum(dy, plan.sheets.count, row);
      }
      // Cores seldom run at one speed. No sum depends on which of them takes an item.
      if (parts == 1 && blocks >= 4 * threads) {
#pragma omp for schedule(dynamic)
        for (Index block = 0; block < blocks; ++block) compute(block, 0);
      } else {
#pragma omp for schedule(static)
        for (Index item = 0; item < blocks * parts; ++item) compute(item % blocks, item / blocks);
      }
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
