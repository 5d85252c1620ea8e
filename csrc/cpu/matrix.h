// Between a tensor with any strides and the matrices of columns.h.
#pragma once

#include "cpu/columns.h"

namespace maskedrl::cpu {
namespace {

// A tensor's own memory where it is in the right order already, or else a copy.
// T is const float for a tensor that is read, float for one that is written.
template <class T>
class Matrix {
 public:
  Matrix(const View<T, 3>& tensor, Order order, Sheets sheets)
      : columns(sheets.batch * tensor.size[2]),
        tensor_(tensor),
        order_(order),
        sheets_(sheets),
        copied_(tensor && (sheets.count == 1 ? order.phases > 1 || !batch_last(tensor) : sheets.batch > 1)),
        in_line_(!copied_ && sheets.count > 1),
        sheet_step_(in_line_ ? tensor.stride[0] : tensor.size[1] * columns),
        copy_(copied_ ? sheets.count * sheet_step_ : 0),
        data_(copied_ ? copy_.floats() : tensor.data) {}

  Index pitch() const { return in_line_ ? tensor_.stride[1] : columns; }
  T* row(Index sheet, Index channel) const { return data_ + sheet * sheet_step_ + channel * pitch(); }

  // Brings the copy and the tensor into line. Every thread of the region calls this; the caller adds the
  // barrier.
  void synchronise() const {
    if (!copied_) return;
    const Index lines = tensor_.size[1] * tensor_.size[2];
#pragma omp for collapse(2) schedule(static) nowait
    for (Index sheet = 0; sheet < sheets_.count; ++sheet)
      for (Index line = 0; line < lines; line += kLanes) move_lines(sheet, line, lanes_left(lines - line));
  }

  const Index columns;

 private:
  static constexpr bool kReads = std::is_const_v<T>;

  // A line is a sheet's batch entries at one (channel, position).
  void move_lines(Index sheet, Index first, int count) const {
    const Index length = tensor_.size[2], step = tensor_.stride[0], start = sheet * sheets_.batch;
    const Index batch = std::clamp<Index>(tensor_.size[0] - start, 0, sheets_.batch);
    T* outer[kLanes];
    float* inner[kLanes];
    bool adjacent = true;
    Index channel = first / length, position = first % length;
    Index phase = position % order_.phases, turn = position / order_.phases;
    for (int i = 0; i < count; ++i) {
      outer[i] = tensor_.data + start * step + channel * tensor_.stride[1] + position * tensor_.stride[2];
      inner[i] = const_cast<float*>(row(sheet, channel)) + order_.slot(phase, turn) * sheets_.batch;
      if (kReads && batch < sheets_.batch) std::fill(inner[i] + batch, inner[i] + sheets_.batch, 0.0f);
      adjacent &= outer[i] == outer[0] + i;
      if (++phase == order_.phases) phase = 0, ++turn;
      if (++position == length) position = phase = turn = 0, ++channel;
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
  Sheets sheets_;
  bool copied_, in_line_;
  Index sheet_step_;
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
