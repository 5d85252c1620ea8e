// y = conv(x, w) + bias. For each chunk of y's columns and each panel, the block's 64 input rows are copied
// into a tile that stays in L1, and each weight is then one broadcast and a few fused multiply-adds.
#include "cpu/conv1d_narrow.h"
#include "cpu/matrix.h"
#include "cpu/offsets.h"

namespace maskedrl::cpu {
namespace {

// Vectors across a chunk: the tile is at most 16 KB, half of a small L1.
constexpr int kWidth = std::min(64 / kLanes, 8);
constexpr int kChunk = kWidth * kLanes;

// Rows of y, V vectors wide, interleaved so that enough sums are in flight to hide the FMA's latency.
// The next panel's weights lie `ahead` floats on.
template <int V, int Rows>
MASKEDRL_INLINE const float* accumulate_rows(const Word* words, const float* values, const Vec* tile, Vec* y,
                                             Index ahead) {
  Word word[Rows];
  const float* weights[Rows];
  Vec sums[Rows][V];
  Index common = kBlock;
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
    word[r] = words[r];
    weights[r] = values;
    __builtin_prefetch(values + ahead);
    const Index count = __builtin_popcountll(word[r]);
    values += count;
    common = std::min(common, count);
#pragma GCC unroll 8
    for (int v = 0; v < V; ++v) sums[r][v] = y[r * kWidth + v];
  }
  const auto add = [&](int r, Vec weight) __attribute__((always_inline)) {
    const Vec* x = tile + take_lowest(word[r]) * V;
#pragma GCC unroll 8
    for (int v = 0; v < V; ++v) sums[r][v] += weight * x[v];
  };
  Index done = 0;
  for (; done + 4 <= common; done += 4) {
    Quad quads[Rows];
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) quads[r] = Quad(weights[r] + done);
#pragma GCC unroll 16
    for (int i = 0; i < 4 * Rows; ++i) add(i % Rows, quads[i % Rows][i / Rows]);
  }
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
    for (Index i = done; word[r]; ++i) add(r, splat(weights[r][i]));
#pragma GCC unroll 8
    for (int v = 0; v < V; ++v) y[r * kWidth + v] = sums[r][v];
  }
  return values;
}

template <int V>
__attribute__((noinline)) void accumulate(const Word* words, Index rows, const float* values, const Vec* tile,
                                          Vec* y, Index ahead) {
  constexpr int kRows = V <= 2 ? 4 : V <= 4 ? 2 : 1;
  const Word* const end = words + rows;
  for (; end - words >= kRows; words += kRows, y += kRows * kWidth)
    values = accumulate_rows<V, kRows>(words, values, tile, y, ahead);
  for (; words < end; ++words, y += kWidth) values = accumulate_rows<V, 1>(words, values, tile, y, ahead);
}

// tile[channel][V] = `size` columns of x, after `lead` zeros and followed by zeros.
template <int V>
void fill_tile(Vec* tile, const float* x, Index pitch, int channels, Index lead, Index size) {
  for (int c = 0; c < channels; ++c, x += pitch, tile += V) {
    if (size == V * kLanes) {
      for (int v = 0; v < V; ++v) tile[v] = load(x + v * kLanes);
    } else if (lead == 0) {
      load_row(tile, x, size);
    } else {
      tile[0] = tile[V - 1] = Vec{};
      float* to = reinterpret_cast<float*>(tile) + lead;
      for (Index i = 0; i < size; i += kLanes)
        store(to + i, load(x + i, lanes_left(size - i)), lanes_left(size - i));
    }
  }
}

}  // namespace

template <class Isa>
void conv1d_forward(Isa, const Conv1d& conv, const float* bias, const View<float, 3>& output) {
  const Packed& weight = conv.weight;
  const Plan plan(conv, output.size[2], output.stride[2] == 1);
  const Matrix<const float> x(conv.x, plan.x_order, plan.sheets);
  const Matrix<float> y(output, plan.y_order, plan.sheets);
  const Index per_sheet = ceil_div(y.columns, kChunk), chunks = plan.sheets.count * per_sheet;
  const Index vectors = std::min<Index>(kWidth, ceil_div(y.columns, kLanes));
  const int threads = threads_for(plan.cycles_per_vector * chunks * vectors, conv.threads);
#if defined(__AVX512F__)
  if (narrow_wins(weight, plan, x.columns, y.columns)) return forward_narrow(conv, plan, bias, x, y, threads);
#endif

  // Threads take rows first, so that each reads only its own weights, but enough of them to repay filling a
  // tile. With many sheets they take sheets instead, which they have just copied.
  const Index most = plan.sheets.count >= 8 * threads ? 1 : threads;
  const Index by_rows = std::clamp<Index>(weight.outputs / (chunks < threads ? 16 : 128), 1, most);
  const Index parts = by_rows * ceil_div(weight.outputs, by_rows * 1024);  // a part's sums should stay in L2
  const Index items = parts * chunks, sums_size = ceil_div(weight.outputs, parts) * kWidth;
  Offsets offsets(weight, parts);
  const Scratch all_sums(threads * sums_size * kLanes);

  const auto compute = [&](Index part, Index sheet, Index chunk, Vec* sums) {
    const Range rows = offsets.rows(part);
    const Index width = std::min<Index>(kChunk, y.columns - chunk);
    Vec tile[kBlock * kWidth];
    for (Index r = 0; r < rows.size(); ++r)
      std::fill_n(sums + r * kWidth, vectors, splat(bias ? bias[rows.begin + r] : 0));
    for (Index tap = 0; tap < weight.taps; ++tap) {
      const Run& run = plan.runs[tap];
      const Overlap overlap(run.y, run.size, chunk, width);
      const Index source = chunk + overlap.columns.begin - run.y + run.x;
      with_constant<kWidth>(overlap.vectors, [&](auto v) {
        for (Index block = 0; block < weight.blocks(); ++block) {
          const Index panel = weight.panel(tap, block);
          offsets.prefetch_words(panel, part, 1);
          fill_tile<v>(tile, x.row(sheet, block * kBlock) + source, x.pitch(), weight.channels_in(block),
                       overlap.columns.begin % kLanes, overlap.columns.size());
          accumulate<v>(weight.bits + panel * weight.outputs + rows.begin, rows.size(),
                        conv.values + offsets.start(panel, part), tile, sums + overlap.first_vector,
                        offsets.ahead(panel, part, 1));
        }
      });
    }
    for (Index r = 0; r < rows.size(); ++r)
      store_row(y.row(sheet, rows.begin + r) + chunk, sums + r * kWidth, width);
  };

#pragma omp parallel num_threads(threads)
  {
    x.synchronise();
    if (offsets.count(threads)) {
#pragma omp for schedule(static)
      for (int thread = 0; thread < threads; ++thread) {
        const Range mine = share(items, thread, threads);
        for (Index item = mine.begin; item < mine.end; ++item)
          compute(item / chunks, item % chunks / per_sheet, item % per_sheet * kChunk,
                  all_sums.vectors() + thread * sums_size);
      }
      y.synchronise();
    }
  }
  offsets.check();
}

template void conv1d_forward(Target, const Conv1d&, const float*, const View<float, 3>&);

}  // namespace maskedrl::cpu
