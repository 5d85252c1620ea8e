// The weight is expanded, and vectors run along the input channels. That multiplies by zeros too, but reads
// each row of x once a pass, where it lies.
#include "cpu/linear_rows.h"

#include "cpu/offsets.h"

namespace maskedrl::cpu {
namespace {

constexpr int kOutputs = 4, kRows = kLanes / kOutputs;  // a forward tile, whose sums end up in one vector
constexpr int kWidth = kLanes == 16 ? 2 : 1;            // vectors across a backward tile of four rows
constexpr Index kRun = 256;  // rows that a weight gradient sums by themselves: a long sum would lose digits

// A word's values to their places among `count` vectors, with zeros between them.
MASKEDRL_INLINE void spread(Word word, const float* values, Vec* dense, Index count) {
#if defined(__AVX512F__)
  for (Index v = 0; v < count; ++v, values += __builtin_popcount(__mmask16(word)), word >>= kLanes)
    dense[v] = _mm512_mask_expandloadu_ps(Vec{}, __mmask16(word), values);
#else
  std::fill_n(dense, count, Vec{});
  for (; word; word &= word - 1) reinterpret_cast<float*>(dense)[__builtin_ctzll(word)] = *values++;
#endif
}

// The way back.
MASKEDRL_INLINE void collect(Word word, float* values, const Vec* dense, [[maybe_unused]] Index count) {
#if defined(__AVX512F__)
  for (Index v = 0; v < count; ++v, word >>= kLanes) {
    const int owned = __builtin_popcount(__mmask16(word));
    store(values, _mm512_mask_compress_ps(dense[v], __mmask16(word), dense[v]), owned);
    values += owned;
  }
#else
  for (; word; word &= word - 1) *values++ = reinterpret_cast<const float*>(dense)[__builtin_ctzll(word)];
#endif
}

// The weight as [output][pitch], with zeros up to whole tiles.
class Dense {
 public:
  explicit Dense(const Conv1d& conv)
      : pitch(ceil_div(conv.weight.inputs, kWidth * kLanes) * kWidth),
        size(ceil_div(conv.weight.outputs, kOutputs) * kOutputs * pitch),
        threads(threads_for(double(conv.x.size[0]) * (size + 4 * conv.weight.outputs), conv.threads)),
        weight_(conv.weight),
        memory_(size * kLanes) {
    Offsets offsets(weight_, 1);
    offsets.count(1);
    offsets.check();
    for_each_word([&](Word word, Index value, Index place, Index count) {
      spread(word, conv.values + value, memory_.vectors() + place, count);
    });
    std::fill(memory_.vectors() + weight_.outputs * pitch, memory_.vectors() + size, Vec{});
  }

  const Vec* row(Index output) const { return memory_.vectors() + output * pitch; }

  // Calls visit(word, its first value, its first vector, its vectors). Returns how many values there are.
  template <class Visit>
  Index for_each_word(Visit visit) const {
    constexpr Index kVectors = kBlock / kLanes;
    const Word* word = weight_.bits;
    Index value = 0;
    for (Index left = 0; left < pitch; left += kVectors)
      for (Index place = left; place < weight_.outputs * pitch; place += pitch) {
        visit(*word, value, place, std::min(kVectors, pitch - left));
        value += __builtin_popcountll(*word++);
      }
    return value;
  }

  // Calls work(thread, its rows).
  template <class Work>
  void share_rows(Index rows, Work work) const {
    if (threads == 1)
      return work(0, Range{0, rows});  // a region of one thread costs as much as a small layer
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) work(thread, share(rows, thread, threads));
  }

  const Index pitch, size;  // in vectors
  const int threads;

 private:
  const Packed& weight_;
  Scratch memory_;
};

void multiply(const View<const float, 3>& x, const Dense& weight, const float* bias, const View<float, 3>& y,
              Range rows) {
  const Index whole = x.size[1] / kLanes, outputs = y.size[1], pitch = weight.pitch;
  const int rest = int(x.size[1] % kLanes);
  for (Index top = rows.begin; top < rows.end; top += kRows) {
    const int height = int(std::min<Index>(kRows, rows.end - top));
    const float* row[kRows];
    for (int r = 0; r < kRows; ++r) row[r] = x.data + (top + std::min(r, height - 1)) * x.stride[0];
    for (Index left = 0; left < outputs; left += kOutputs) {
      const Vec* const w = weight.row(left);
      Vec sums[kLanes] = {};
      const auto add = [&](Index v, auto... count) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const Vec input = load(row[r] + v * kLanes, count...);
#pragma GCC unroll 4
          for (int o = 0; o < kOutputs; ++o) sums[r * kOutputs + o] += input * w[o * pitch + v];
        }
      };
      for (Index v = 0; v < whole; ++v) add(v);
      if (rest) add(whole, rest);
      const Vec total = row_sums(sums);
      for (int o = 0; o < std::min<Index>(kOutputs, outputs - left); ++o) {
        float* const to = y.data + top * y.stride[0] + (left + o) * y.stride[1];
        const float shift = bias ? bias[left + o] : 0;
        for (int r = 0; r < height; ++r) to[r * y.stride[0]] = total[r * kOutputs + o] + shift;
      }
    }
  }
}

// Writes `Rows` rows of dx from `top` on, and adds their part to `dweight` and to the `dbias` that follows
// it.
template <int Rows, bool Dx>
void backpropagate(const View<const float, 3>& x, const Dense& weight, const View<const float, 3>& dy,
                   const View<float, 3>& dx, Index top, Vec* dweight) {
  const Index inputs = x.size[1], outputs = dy.size[1], pitch = weight.pitch, step = dy.stride[1];
  const float* grad[Rows];
  for (int r = 0; r < Rows; ++r) grad[r] = dy.data + (top + r) * dy.stride[0];
  for (Index left = 0; left < pitch; left += kWidth) {
    Vec input[Rows][kWidth], sums[Rows][kWidth] = {};
    int count[kWidth];
#pragma GCC unroll 2
    for (int v = 0; v < kWidth; ++v) {
      count[v] = lanes_left(std::max<Index>(inputs - (left + v) * kLanes, 0));
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r)
        input[r][v] = load(x.data + (top + r) * x.stride[0] + (left + v) * kLanes, count[v]);
    }
    const Vec* w = weight.row(0) + left;
    Vec* dw = dweight + left;
    for (Index o = 0; o < outputs; ++o, w += pitch, dw += pitch) {
      Vec total[kWidth];
      std::copy_n(dw, kWidth, total);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        const float g = grad[r][o * step];
#pragma GCC unroll 2
        for (int v = 0; v < kWidth; ++v) {
          total[v] += g * input[r][v];
          if constexpr (Dx) sums[r][v] += g * w[v];
        }
      }
      std::copy_n(total, kWidth, dw);
    }
#pragma GCC unroll 4
    for (int r = 0; r < Rows * Dx; ++r) {
#pragma GCC unroll 2
      for (int v = 0; v < kWidth; ++v)
        store(dx.data + (top + r) * dx.stride[0] + (left + v) * kLanes, sums[r][v], count[v]);
    }
  }
  float* const dbias = reinterpret_cast<float*>(dweight + weight.size);
  for (Index o = 0; o < outputs; ++o) {
    float total = dbias[o];
    for (int r = 0; r < Rows; ++r) total += grad[r][o * step];
    dbias[o] = total;
  }
}

}  // namespace

template <class Isa>
void forward_by_rows(Isa, const Conv1d& conv, const float* bias, const View<float, 3>& y) {
  const Dense weight(conv);
  weight.share_rows(y.size[0], [&](int, Range rows) { multiply(conv.x, weight, bias, y, rows); });
}

// Each thread sums its own rows' gradients, and these are added in order, so the result repeats to the bit.
template <class Isa>
void backward_by_rows(Isa, const Conv1d& conv, const View<const float, 3>& dy, const Conv1dGrads& grads) {
  const Dense weight(conv);
  const Index size = weight.size + ceil_div(dy.size[1], kLanes);
  const Scratch scratch(2 * weight.threads * size * kLanes);
  const auto total_of = [&](int thread) { return scratch.vectors() + 2 * thread * size; };
  const auto add = [&](Vec* to, const Vec* from) {
    for (Index i = 0; i < size; ++i) to[i] += from[i];
  };
  const auto four = grads.dx ? backpropagate<4, true> : backpropagate<4, false>;
  const auto one = grads.dx ? backpropagate<1, true> : backpropagate<1, false>;
  weight.share_rows(dy.size[0], [&](int thread, Range rows) {
    std::fill_n(total_of(thread), size, Vec{});
    for (Index top = rows.begin; top < rows.end;) {
      const bool first = top == rows.begin;
      Vec* const sums = first ? total_of(thread) : total_of(thread) + size;
      if (!first) std::fill_n(sums, size, Vec{});
      const Index end = std::min(top + kRun, rows.end);
      for (; top + 4 <= end; top += 4) four(conv.x, weight, dy, grads.dx, top, sums);
      for (; top < end; ++top) one(conv.x, weight, dy, grads.dx, top, sums);
      if (!first) add(total_of(thread), sums);
    }
  });
  for (int thread = 1; thread < weight.threads; ++thread) add(total_of(0), total_of(thread));
  if (grads.dbias) std::copy_n(scratch.floats() + weight.size * kLanes, dy.size[1], grads.dbias);
  if (float* const dvalues = grads.dvalues) {
    const Index owned = weight.for_each_word([&](Word word, Index value, Index place, Index count) {
      collect(word, dvalues + value, total_of(0) + place, count);
    });
    std::fill(dvalues + owned, dvalues + conv.weight.capacity, 0.0f);
  }
}

template void forward_by_rows(Target, const Conv1d&, const float*, const View<float, 3>&);
template void backward_by_rows(Target, const Conv1d&, const View<const float, 3>&, const Conv1dGrads&);

}  // namespace maskedrl::cpu
