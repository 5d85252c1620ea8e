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
        copied_(tensor && (order.phases > 1 || (sheets.count == 1 ? !batch_last(tensor) : sheets.batch > 1))),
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
    const bool sequences = sheets_.batch == 1 && tensor_.stride[2] == 1;
    const Index pieces = sequences ? tensor_.size[1] : ceil_div(lines(), kPiece);
#pragma omp for collapse(2) schedule(static) nowait
    for (Index sheet = 0; sheet < sheets_.count; ++sheet)
      for (Index piece = 0; piece < pieces; ++piece)
        sequences ? move_sequence(sheet, piece) : move_lines(sheet, piece * kPiece);
  }

  const Index columns;

 private:
  static constexpr bool kReads = std::is_const_v<T>;
  // Lines at a time. Each batch entry is read or written along all of them, a stretch worth prefetching.
  static constexpr int kPiece = 256;

  // A line is a sheet's batch entries at one (channel, position).
  Index lines() const { return tensor_.size[1] * tensor_.size[2]; }

  void move_sequence(Index sheet, Index channel) const {
    T* const outer = tensor_.data + sheet * tensor_.stride[0] + channel * tensor_.stride[1];
    float* const inner = const_cast<float*>(row(sheet, channel));
    const Order order = order_;
    const auto sort = [&](auto phases) {
#pragma omp simd
      for (Index turn = 0; turn < order.per_phase; ++turn)
        for (Index phase = 0; phase < phases; ++phase)
          move(outer[turn * phases + phase], inner[order.slot(phase, turn)]);
      for (Index phase = 0; phase < order.longer_phases; ++phase)
        move(outer[order.per_phase * phases + phase], inner[order.slot(phase, order.per_phase)]);
    };
    // Given a constant, the compiler does this with shuffles.
    order.phases <= 4 ? with_constant<4>(int(order.phases), sort) : sort(order.phases);
  }

  void move_lines(Index sheet, Index first) const {
    const Index length = tensor_.size[2], step = tensor_.stride[0], start = sheet * sheets_.batch;
    const Index batch = std::clamp<Index>(tensor_.size[0] - start, 0, sheets_.batch);
    const Index count = std::min<Index>(kPiece, lines() - first), height = sheets_.batch;
    float* const matrix = const_cast<float*>(row(sheet, 0));
    T* const corner = tensor_.data + start * step;
    const bool adjacent =
        View<T, 2>{corner, {tensor_.size[1], length}, {tensor_.stride[1], tensor_.stride[2]}}.contiguous();
    if (adjacent && order_.phases == 1 && batch == height)
      return move_adjacent(corner + first, count, batch,
                           [=](Index i) { return matrix + (first + i) * height; });

    T* outer[kPiece];
    float* inner[kPiece];
    Index channel = first / length, position = first % length;
    Index phase = position % order_.phases, turn = position / order_.phases;
    for (Index i = 0; i < count; ++i) {
      outer[i] = corner + channel * tensor_.stride[1] + position * tensor_.stride[2];
      inner[i] = matrix + channel * columns + order_.slot(phase, turn) * height;
      if (kReads && batch < height) std::fill(inner[i] + batch, inner[i] + height, 0.0f);
      if (++phase == order_.phases) phase = 0, ++turn;
      if (++position == length) position = phase = turn = 0, ++channel;
    }
    if (adjacent) return move_adjacent(corner + first, count, batch, [&](Index i) { return inner[i]; });
    for (Index i = 0; i < count; ++i) {
      if (step == 1)
        for (Index b = 0; b < batch; b += kLanes) move(outer[i] + b, inner[i] + b, lanes_left(batch - b));
      else
        for (Index b = 0; b < batch; ++b) move(outer[i][b * step], inner[i][b]);
    }
  }

  // `count` lines that start side by side at `outer`, and whose copies start at line_at(i).
  template <class LineAt>
  void move_adjacent(T* outer, Index count, Index batch, LineAt line_at) const {
    const Index step = tensor_.stride[0];
    for (Index b = 0; b < batch; b += kLanes) {
      const int entries = lanes_left(batch - b);
      for (Index line = 0; line < count; line += kLanes) {
        const auto outer_at = [&](int i) { return outer + (b + i) * step + line; };
        const auto inner_at = [&](int i) { return line_at(line + i) + b; };
        const auto turn = [&](int entries, int lines) __attribute__((always_inline)) {
          if constexpr (kReads) move_transposed(outer_at, entries, inner_at, lines);
          else move_transposed(inner_at, lines, outer_at, entries);
        };
        const int lines = lanes_left(count - line);
        // The hardware's prefetcher loses track of so many streams. The last entries fetch the next sheet's.
        for (int i = 0; i < entries; ++i) __builtin_prefetch(outer_at(i + kLanes), !kReads, 2);
        if (entries == kLanes && lines == kLanes) {
          turn(kLanes, kLanes);
        } else if (entries * lines > 2 * kLanes) {
          turn(entries, lines);
        } else {
          for (int e = 0; e < entries; ++e)
            for (int i = 0; i < lines; ++i) move(outer_at(e)[i], inner_at(i)[e]);
        }
      }
    }
  }

  static void move(T& outer, float& inner) {
    if constexpr (kReads) inner = outer;
    else outer = inner;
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
