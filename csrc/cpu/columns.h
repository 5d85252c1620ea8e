// The kernels see an activation as a matrix: a row for each channel, a column for each (position, batch
// entry). With the positions of a strided side sorted by phase, every tap is one run of columns: y[run] += w
// * x[run + shift].
#pragma once

#include <vector>

#include "cpu/conv1d.h"
#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

// Positions in the order 0, phases, 2 phases, ..., 1, phases + 1, ...
struct Order {
  Index length, phases;
  Index per_phase = length / phases, longer_phases = length % phases;

  Index slot(Index phase, Index turn) const {
    return phase * per_phase + std::min(phase, longer_phases) + turn;
  }
  Index slot(Index position) const { return slot(position % phases, position / phases); }
};

// The columns that one tap joins; none if it only meets padding.
struct Run {
  Index x, y, size;
};

// The batch is cut into `count` sheets of `batch` entries, each a matrix of its own; zeros fill up the last.
struct Sheets {
  Index count, batch;

  Sheets(Index entries, bool one_each) {
    // Rows of a large batch would lie far apart, and compete for the same few cache sets.
    count = one_each ? entries : entries < 128 ? 1 : ceil_div(entries, 64);
    batch = one_each ? 1 : count == 1 ? entries : ceil_div(entries, count * kLanes) * kLanes;
  }
};

// Whether a sequence fills its vectors well enough by itself.
inline bool is_long(Index length) { return length >= 96 || length == 64; }

struct Plan {
  Order x_order, y_order;
  Sheets sheets;
  double cycles_per_vector;  // roughly, for one vector of columns in the forward pass
  std::vector<Run> runs;

  // `in_line` says whether positions are adjacent in memory in every tensor but x. If so, long sequences
  // are used where they lie, one to a sheet.
  Plan(const Conv1d& conv, Index y_length, bool in_line)
      : x_order{conv.x.size[2], conv.transposed ? 1 : conv.stride},
        y_order{y_length, conv.transposed ? conv.stride : 1},
        sheets(conv.x.size[0],
               in_line && conv.x.stride[2] == 1 && is_long(std::min(conv.x.size[2], y_length))) {
    cycles_per_vector =
        conv.weight.capacity + 2.0 * conv.weight.taps * (conv.weight.inputs + conv.weight.outputs);
    const Order& spread = conv.transposed ? y_order : x_order;
    const Index short_length = conv.transposed ? x_order.length : y_length, batch = sheets.batch;
    for (Index tap = 0; tap < conv.weight.taps; ++tap) {
      const Index shift = tap * conv.dilation - conv.padding;
      const Index first = ceil_div(std::max<Index>(-shift, 0), conv.stride);
      const Index end =
          std::min(short_length, ceil_div(std::max<Index>(spread.length - shift, 0), conv.stride));
      const Index near = first * batch, far = spread.slot(first * conv.stride + shift) * batch;
      const Index size = std::max<Index>(end - first, 0) * batch;
      runs.push_back(conv.transposed ? Run{near, far, size} : Run{far, near, size});
    }
  }
};

// Where a run that starts at column `start` crosses a chunk of `width` columns at `chunk`, counted from the
// chunk.
struct Overlap {
  Range columns;
  int first_vector, vectors;

  Overlap(Index start, Index size, Index chunk, Index width)
      : columns{std::clamp<Index>(start - chunk, 0, width),
                std::clamp<Index>(start + size - chunk, 0, width)},
        first_vector(int(columns.begin / kLanes)),
        vectors(columns.size() ? int(ceil_div(columns.end, kLanes)) - first_vector : 0) {}
};

// Calls kernel(std::integral_constant<int, count>), for count in [1, Most].
template <int Most, class Kernel>
MASKEDRL_INLINE void with_constant(int count, Kernel&& kernel) {
  if (count == Most) return kernel(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, kernel);
}

}  // namespace
}  // namespace maskedrl::cpu
