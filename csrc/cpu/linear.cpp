// A dense layer and both its gradients from one product: a row-major matrix times a panel of 64 columns.
#include "cpu/parallel.h"
#include "cpu/tokens.h"

namespace maskedrl::cpu {
namespace {

constexpr int kColumns = 64, kVectors = kColumns / kLanes;  // across a panel
constexpr int kRows = 6, kWidth = kLanes == 16 ? 4 : 2;     // a tile's sums take 3/4 of the registers

// Memory that will be needed next. A product fetches it a little at each step, while it keeps the FMAs busy.
// The address is a number, since it may lie past a tensor's end.
struct Ahead {
  std::uintptr_t address;
  Index bytes;

  Ahead part(Index index, Index parts) const { return {address + bytes * index / parts, bytes / parts}; }
};

// Calls emit(row, vector, sum) for each entry of matrix (rows, depth) times panel (depth, kVectors).
template <class Emit>
__attribute__((noinline)) void multiply(const float* matrix, Index rows, Index depth, const Vec* panel,
                                        Ahead first, Ahead second, const Emit emit) {
  const Index steps = ceil_div(rows, kRows) * (kVectors / kWidth) * depth;
  const Index first_step = ceil_div(first.bytes, steps), second_step = ceil_div(second.bytes, steps);
  for (Index top = 0; top < rows; top += kRows) {
    const float* row[kRows];
    for (int r = 0; r < kRows; ++r) row[r] = matrix + std::min(top + r, rows - 1) * depth;
    for (int left = 0; left < kVectors; left += kWidth) {
      Vec sums[kRows][kWidth] = {};
      for (Index k = 0; k < depth; ++k) {
        __builtin_prefetch(reinterpret_cast<const void*>(first.address += first_step), 0, 2);
        __builtin_prefetch(reinterpret_cast<const void*>(second.address += second_step), 0, 2);
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
          for (int v = 0; v < kWidth; ++v) sums[r][v] += row[r][k] * panel[k * kVectors + left + v];
        }
      }
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kWidth; ++v)
          if (top + r < rows) emit(top + r, left + v, sums[r][v]);
      }
    }
  }
}

// Where a panel's columns lie in a tensor of `channels` channels. A small batch fills it from several tokens.
struct Columns {
  Index batch, channels, start[kVectors];
  int lanes[kVectors];

  static Index panels(const Tokens& x) { return ceil_div(x.size[0] * ceil_div(x.size[2], kLanes), kVectors); }

  Columns(const Tokens& x, Index channels, Index panel) : batch(x.size[2]), channels(channels) {
    const Index per_token = ceil_div(batch, kLanes);
    for (int v = 0; v < kVectors; ++v) {
      const Index token = (panel * kVectors + v) / per_token,
                  first = (panel * kVectors + v) % per_token * kLanes;
      lanes[v] = token < x.size[0] ? lanes_left(batch - first) : 0;
      start[v] = lanes[v] ? token * channels * batch + first : 0;
    }
  }

  // The memory of the panel `later` on. A larger batch's panels are not in one piece, and are left alone.
  Ahead ahead(const float* tensor, int later) const {
    const Index bytes = channels * kColumns * sizeof(float);
    return {std::uintptr_t(tensor + start[0]) + later * bytes, batch <= kColumns ? bytes : 0};
  }

  MASKEDRL_INLINE Vec read(const float* tensor, Index channel, int v) const {
    return load(tensor + start[v] + channel * batch, lanes[v]);
  }
  MASKEDRL_INLINE void write(float* tensor, Index channel, int v, Vec value) const {
    store(tensor + start[v] + channel * batch, value, lanes[v]);
  }
};

// panel[column] = the channels [first, first + kColumns) of x at that column, zero past the last.
void fill_transposed(Vec* panel, const Tokens& x, const Columns& columns, Index first) {
  for (int across = 0; across < kVectors; ++across, first += kLanes) {
    for (int v = 0; v < kVectors; ++v) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] = first + i < x.size[1] ? columns.read(x.data, first + i, v) : Vec{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) panel[(v * kLanes + i) * kVectors + across] = square[i];
    }
  }
}

int threads_for(const Linear& layer) {
  const Index panels = Columns::panels(layer.x);
  return int(
      std::min<Index>(panels, threads_for(0.5 * kVectors * panels * layer.weight.numel(), layer.threads)));
}

}  // namespace

template <class Isa>
void linear_forward(Isa, const Linear& layer, const float* bias, bool relu, float* y) {
  const Index outputs = layer.weight.size[0], inputs = layer.weight.size[1];
  const int threads = threads_for(layer);
  const Scratch panels(threads * inputs * kColumns);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    Vec* const panel = panels.vectors() + thread * inputs * kVectors;
    const Range mine = share(Columns::panels(layer.x), thread, threads);
    for (Index index = mine.begin; index < mine.end; ++index) {
      const Columns from(layer.x, inputs, index), to(layer.x, outputs, index);
      for (Index c = 0; c < inputs; ++c)
        for (int v = 0; v < kVectors; ++v) panel[c * kVectors + v] = from.read(layer.x.data, c, v);
      const float floor = relu ? 0 : -__builtin_inff();
      multiply(layer.weight.data, outputs, inputs, panel, from.ahead(layer.x.data, 1), to.ahead(y, 1),
               [=](Index o, int v, Vec value) {
                 value += bias[o];
                 to.write(y, o, v, value < floor ? splat(floor) : value);
               });
    }
  }
}

// Each thread sums a weight gradient of its own, as [block of inputs][output][input], and these are added in
// order.
template <class Isa>
void linear_backward(Isa, const Linear& layer, const float* dy, const float* rectified,
                     const LinearGrads& grads) {
  const Index outputs = layer.weight.size[0], inputs = layer.weight.size[1];
  const Index blocks = grads.dweight ? ceil_div(inputs, kColumns) : 0, block_size = outputs * kVectors;
  const Index part_size = blocks * block_size + outputs;  // in vectors; the bias comes last
  const int threads = threads_for(layer);
  const Scratch transposed(grads.dx ? outputs * inputs : 0), panels(threads * outputs * kColumns);
  const Scratch parts(threads * part_size * kLanes);
  const auto total = [&](Index at) {
    Vec sum{};
    for (int thread = 0; thread < threads; ++thread) sum += parts.vectors()[thread * part_size + at];
    return sum;
  };

#pragma omp parallel num_threads(threads)
  {
    if (grads.dx) {
#pragma omp for schedule(static)
      for (Index c = 0; c < inputs; c += kLanes) {
        for (Index o = 0; o < outputs; o += kLanes) {
          Vec square[kLanes] = {};
          const int height = lanes_left(outputs - o), width = lanes_left(inputs - c);
          for (int i = 0; i < height; ++i) square[i] = load(layer.weight.data + (o + i) * inputs + c, width);
          transpose(square);
          for (int i = 0; i < width; ++i)
            store(transposed.floats() + (c + i) * outputs + o, square[i], height);
        }
      }
    }
#pragma omp for schedule(static)
    for (int thread = 0; thread < threads; ++thread) {
      Vec *const panel = panels.vectors() + thread * block_size, *const part =
                                                                     parts.vectors() + thread * part_size;
      Vec x_panel[kColumns * kVectors];
      std::fill_n(part, part_size, Vec{});
      const Range mine = share(Columns::panels(layer.x), thread, threads);
      for (Index index = mine.begin; index < mine.end; ++index) {
        const Columns in(layer.x, inputs, index), out(layer.x, outputs, index);
        for (Index o = 0; o < outputs; ++o) {
          Vec dbias{};
          for (int v = 0; v < kVectors; ++v) {
            Vec grad = out.read(dy, o, v);
            if (rectified) grad = out.read(rectified, o, v) <= 0 ? Vec{} : grad;
            dbias += panel[o * kVectors + v] = grad;
          }
          part[blocks * block_size + o] += dbias;
        }
        if (float* const dx = grads.dx)
          multiply(transposed.floats(), inputs, outputs, panel, in.ahead(layer.x.data, 0), in.ahead(dx, 1),
                   [=](Index c, int v, Vec value) { in.write(dx, c, v, value); });
        for (Index block = 0; block < blocks; ++block) {
          fill_transposed(x_panel, layer.x, in, block * kColumns);
          multiply(reinterpret_cast<const float*>(panel), outputs, kColumns, x_panel,
                   out.ahead(dy, 1).part(block, blocks),
                   out.ahead(rectified ? rectified : dy, 1).part(block, blocks),
                   [sums = part + block * block_size](Index o, int v, Vec value) {
                     sums[o * kVectors + v] += value;
                   });
        }
      }
    }
#pragma omp for schedule(static) nowait
    for (Index o = 0; o < outputs; ++o) {
      if (grads.dbias) grads.dbias[o] = sum(total(blocks * block_size + o));
      for (Index c = 0; grads.dweight && c < inputs; c += kLanes)
        store(grads.dweight + o * inputs + c,
              total(c / kColumns * block_size + o * kVectors + c % kColumns / kLanes),
              lanes_left(inputs - c));
    }
  }
}

template void linear_forward(Target, const Linear&, const float*, bool, float*);
template void linear_backward(Target, const Linear&, const float*, const float*, const LinearGrads&);

}  // namespace maskedrl::cpu
