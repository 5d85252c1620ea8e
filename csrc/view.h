// A tensor as the kernels see it. Dimensions: B batch, C input channels, O output channels, L length, T taps.
#pragma once

#include <cstdint>

namespace maskedrl {

using Index = std::int64_t;

template <class T, int Rank>
struct View {
  T* data = nullptr;  // null for a tensor that is absent or empty
  Index size[Rank] = {};
  Index stride[Rank] = {};  // in elements

  explicit operator bool() const { return data != nullptr; }

  Index numel() const {
    Index count = 1;
    for (Index extent : size) count *= extent;
    return count;
  }

  View<const T, Rank> read_only() const {
    View<const T, Rank> same{data};
    for (int d = 0; d < Rank; ++d) same.size[d] = size[d], same.stride[d] = stride[d];
    return same;
  }

  // `count` entries of one dimension, from `first` on.
  View slice(int dimension, Index first, Index count) const {
    View part = *this;
    if (data) part.data += first * stride[dimension];
    part.size[dimension] = count;
    return part;
  }

  // With the only entry of one dimension repeated `count` times.
  View broadcast(int dimension, Index count) const {
    View repeated = *this;
    repeated.size[dimension] = count, repeated.stride[dimension] = 0;
    return repeated;
  }

  bool contiguous() const {
    Index expected = 1;
    for (int d = Rank - 1; d >= 0; expected *= size[d--])
      if (size[d] > 1 && stride[d] != expected) return numel() == 0;
    return true;
  }
};

// Whether a (B, C, L) tensor lies in memory as a dense [C][L][B].
template <class T>
bool batch_last(const View<T, 3>& x) {
  return View<T, 3>{x.data, {x.size[1], x.size[2], x.size[0]}, {x.stride[1], x.stride[2], x.stride[0]}}
      .contiguous();
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace maskedrl
