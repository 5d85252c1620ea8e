// The kernels see an activation as a matrix: a row for each channel, a column for each (position, batch entry).
// With the positions of a strided side sorted by phase, every tap is one run of columns: y[run] += w * x[run + shift].
#pragma once

#include <vector>

#include "cpu/conv1d.h"
#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

// Positions in the order 0, phases, 2 phases, ..., 1, phases + 1, ...
struct Order {
  Index length, phases;

  Index slot(Index position) const {
    const Index phase = position % phases;
    return phase * (length / phases) + std::min(phase, length % phases) + position / phases;
  }
};

// The columns that one tap joins; none if it only meets padding.
struct Run {
  Index x, y, size;
};

struct Plan {
  Order x_order, y_order;
  std::vector<Run> runs;

  Plan(const Conv1d& conv, Index y_length)
      : x_order{conv.x.size[2], conv.transposed ? 1 : conv.stride}, y_order{y_length, conv.transposed ? conv.stride : 1} {
    const Order& spread = conv.transposed ? y_order : x_order;
    const Index short_length = conv.transposed ? x_order.length : y_length, batch = conv.x.size[0];
    for (Index tap = 0; tap < conv.weight.taps; ++tap) {
      const Index shift = tap * conv.dilation - conv.padding;
      const Index first = ceil_div(std::max<Index>(-shift, 0), conv.stride);
      const Index end = std::min(short_length, ceil_div(std::max<Index>(spread.length - shift, 0), conv.stride));
      const Index near = first * batch, far = spread.slot(first * conv.stride + shift) * batch;
      const Index size = std::max<Index>(end - first, 0) * batch;
      runs.push_back(conv.transposed ? Run{near, far, size} : Run{far, near, size});
    }
  }
};

// Where a run that starts at column `start` crosses a chunk of `width` columns at `chunk`, counted from the chunk.
struct Overlap {
  Range columns;
  int first_vector, vectors;

  Overlap(Index start, Index size, Index chunk, Index width)
      : columns{std::clamp<Index>(start - chunk, 0, width), std::clamp<Index>(start + size - chunk, 0, width)},
        first_vector(int(columns.begin / kLanes)),
        vectors(columns.size() ? int(ceil_div(columns.end, kLanes)) - first_vector : 0) {}
};

// Calls kernel(std::integral_constant<int, count>), for count in [1, Most].
template <int Most, class Kernel>
MASKEDRL_INLINE void with_constant(int count, Kernel&& kernel) {
  if (count == Most) return kernel(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, kernel);
}

// A tensor as such a matrix: the tensor's own memory where it already is one, or else a copy.
// T is const float for a tensor that is read, float for one that is written.
template <class T>
class Matrix {
 public:
  // With `margins`, a vector's worth of memory before and after the matrix may be read too.
  Matrix(const View<T, 3>& tensor, Order order, bool margins = false)
      : columns(tensor.size[0] * tensor.size[2]),
        tensor_(tensor),
        order_(order),
        copied_(tensor && (margins || order.phases > 1 || !batch_last(tensor))),
        copy_(copied_ ? tensor.numel() + 2 * kLanes : 0),
        data_(copied_ ? copy_.floats() + kLanes : tensor.data) {}

  T* row(Index channel) const { return data_ + channel * columns; }

  // Brings the copy and the tensor into line. Every thread of the region calls this; the caller adds the barrier.
  void synchronise() const {
    if (!copied_) return;
    const Index lines = tensor_.size[1] * tensor_.size[2];
#pragma omp for schedule(static) nowait
    for (Index line = 0; line < lines; line += kLanes) move_lines(line, lanes_left(lines - line));
  }

  const Index columns;

 private:
  static constexpr bool kReads = std::is_const_v<T>;

  // A line is the batch at one (channel, position).
  void move_lines(Index first, int count) const {
    const Index batch = tensor_.size[0], length = tensor_.size[2], step = tensor_.stride[0];
    T* outer[kLanes];
    float* inner[kLanes];
    bool adjacent = true;
    for (Index i = 0, channel = first / length, position = first % length; i < count; ++i) {
      outer[i] = tensor_.data + channel * tensor_.stride[1] + position * tensor_.stride[2];
      inner[i] = const_cast<float*>(row(channel)) + (order_.phases > 1 ? order_.slot(position) : position) * batch;
      adjacent &= outer[i] == outer[0] + i;
      if (++position == length) position = 0, ++channel;
    }
    for (Index b = 0; b < batch; b += kLanes) {
      const int entries = lanes_left(batch - b);
      if (step == 1) {
        for (int i = 0; i < count; ++i) move(outer[i] + b, inner[i] + b, entries);
      } else if (adjacent && entries > 2) {
        const auto outer_at = [&](int i) { return outer[0] + (b + i) * step; };
        const auto inner_at = [&](int i) { return inner[i] + b; };
        if constexpr (kReads) move_transposed(outer_at, entries, inner_at, count);
        else move_transposed(inner_at, count, outer_at, entries);
      } else {
        for (int i = 0; i < count; ++i)
          for (Index e = b; e < b + entries; ++e) {
            if constexpr (kReads) inner[i][e] = outer[i][e * step];
            else outer[i][e * step] = inner[i][e];
          }
      }
    }
  }

  static void move(T* outer, float* inner, int count) {
    if constexpr (kReads) store(inner, load(outer, count), count);
    else store(outer, load(inner, count), count);
  }

  template <class From, class To>
  MASKEDRL_INLINE static void move_transposed(From from, int sources, To to, int targets) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = i < sources ? load(from(i), targets) : Vec{};
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i)
      if (i < targets) store(to(i), square[i], sources);
  }

  View<T, 3> tensor_;
  Order order_;
  bool copied_;
  Scratch copy_;
  T* data_;
};

// `count` floats to or from whole vectors; those loaded past the count are zero.
MASKEDRL_INLINE void load_row(Vec* to, const float* from, Index count) {
  for (; count > 0; count -= kLanes, from += kLanes) *to++ = load(from, lanes_left(count));
}

MASKEDRL_INLINE void store_row(float* to, const Vec* from, Index count) {
  for (; count > 0; count -= kLanes, to += kLanes) store(to, *from++, lanes_left(count));
}

}  // namespace
}  // namespace maskedrl::cpu
