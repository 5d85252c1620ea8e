// Each lane is one batch entry, so every product is lane by lane and the causal half is skipped. Tokens lie a
// power of two apart and would share cache sets, so operands are copied, a few channels at a time.
#include <cmath>

#include "cpu/dropout.h"
#include "cpu/exp.h"
#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

constexpr int kRows = 4, kColumns = kLanes == 16 ? 4 : 2;  // a tile's sums take half the registers
constexpr int kChannels = 32, kPitch = kChannels + 1;      // of a copied operand
using Tile = Vec[kRows][kColumns];

constexpr Index padded(Index rows) { return ceil_div(rows, kRows) * kRows; }

// Entry (i, k) is data[i * row + k * step].
struct Operand {
  const Vec* data;
  Index row, step;
};

// sums[i][j] += a(i, k) b(j, k) over `depth`.
MASKEDRL_INLINE void accumulate(Tile& sums, Operand a, Operand b, Range depth) {
  for (Index k = depth.begin; k < depth.end; ++k) {
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j)
        sums[i][j] += a.data[i * a.row + k * a.step] * b.data[j * b.row + k * b.step];
    }
  }
}

template <class Visit>
MASKEDRL_INLINE void for_tile(Visit visit) {
#pragma GCC unroll 4
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) visit(i, j);
  }
}

// One head's channels of a tensor, for one vector of samples: `shared` rows of the prompt, then the tokens.
template <class T>
struct Rows {
  T *prompt, *tokens;
  Index shared, count, channels;  // `channels` is the tensor's, not the head's
};

// One head, for up to kLanes samples. Weights are a matrix with a row for each query and a column for each
// key.
class Head {
 public:
  static Index groups(const Attention& a) { return ceil_div(a.query.size[2], kLanes); }
  static Index keys(const Attention& a) { return a.prompt.size[0] + a.pairs.size[0]; }
  static Index pitch(const Attention& a) { return padded(keys(a)) + 1; }
  static Index matrix_size(const Attention& a) { return padded(a.query.size[0]) * pitch(a); }
  static Index buffer_size(const Attention& a) {
    return (padded(a.query.size[0]) + padded(keys(a))) * kPitch;
  }

  Head(const Attention& attention, Index index, Vec* buffer)
      : a_(attention),
        head_(index % a_.heads),
        width_(a_.query.size[1] / a_.heads),
        queries_(a_.query.size[0]),
        batch_(a_.query.size[2]),
        first_(index / a_.heads * kLanes),
        pitch_(pitch(a_)),
        lanes_(lanes_left(batch_ - first_)),
        scale_(1 / std::sqrt(float(width_))),
        near_(buffer),
        far_(buffer + padded(queries_) * kPitch) {}

  void forward(Vec* weights, float* y) const {
    softmax(weights);
    for (Index i = 0; a_.dropout.threshold && i < queries_; ++i)
      for (Index j = 0; j < seen(i); ++j) weights[i * pitch_ + j] *= factors(i, j);
    mix(weights, false, pair_rows(a_.prompt.data, a_.pairs.data, 1), query_rows(y));
  }

  // With w the weights and dw their gradient, the scores' is w * (dw - sum(w * dw)).
  void backward(Vec* weights, Vec* slopes, const float* dy, const AttentionGrads& grads) const {
    softmax(weights);
    dots(query_rows(dy), pair_rows(a_.prompt.data, a_.pairs.data, 1), slopes);
    for (Index i = 0; i < queries_; ++i) {
      Vec *const weight = weights + i * pitch_, *const slope = slopes + i * pitch_;
      Vec level{};
      for (Index j = 0; j < seen(i); ++j) level += weight[j] * factors(i, j) * slope[j];
      for (Index j = 0; j < seen(i); ++j) {
        const Vec kept = weight[j] * factors(i, j);
        slope[j] = (kept * slope[j] - weight[j] * level) * scale_;
        weight[j] = kept;
      }
    }
    mix(weights, true, query_rows(dy), pair_rows(grads.dprompt, grads.dpairs, 1));
    mix(slopes, true, query_rows(a_.query.data), pair_rows(grads.dprompt, grads.dpairs, 0));
    mix(slopes, false, pair_rows(a_.prompt.data, a_.pairs.data, 0), query_rows(grads.dquery));
  }

 private:
  // How many keys query i sees, the prompt's included.
  Index seen(Index i) const { return a_.prompt.size[0] + a_.first + std::min(i, queries_ - 1) * a_.step + 1; }

  MASKEDRL_INLINE Vec factors(Index i, Index j) const {
    return dropout_factors(a_.dropout, ((head_ * queries_ + i) * keys(a_) + j) * batch_ + first_);
  }

  template <class T>
  Rows<T> query_rows(T* tensor) const {
    return {nullptr, tensor + head_ * width_ * batch_ + first_, 0, queries_, a_.query.size[1]};
  }

  // `half` is 0 for the keys and 1 for the values.
  template <class T>
  Rows<T> pair_rows(T* prompt, T* pairs, int half) const {
    const Index channel = half * a_.query.size[1] + head_ * width_;
    return {prompt ? prompt + channel : nullptr, pairs + channel * batch_ + first_, a_.prompt.size[0],
            keys(a_), a_.pairs.size[1]};
  }

  // to[row][c] = channel first + c, with zeros up to whole tiles.
  void copy(const Rows<const float> from, Index first, Index count, Vec* to) const {
    const Index batch = batch_;
    const int lanes = lanes_;
    for (Index row = 0; row < padded(from.count); ++row, to += kPitch) {
      Index c = 0;
      if (row < from.shared) {
        for (; c < count; ++c) to[c] = splat(from.prompt[row * from.channels + first + c]);
      } else if (row < from.count) {
        const float* token = from.tokens + ((row - from.shared) * from.channels + first) * batch;
        for (; c < count; ++c) to[c] = load(token + c * batch, lanes);
      }
      for (; c < padded(count); ++c) to[c] = Vec{};
    }
  }

  // matrix[i][j] = near[i] . far[j] where query i sees key j, and zero elsewhere.
  void dots(const Rows<const float>& near, const Rows<const float>& far, Vec* matrix) const {
    const Index pitch = pitch_;
    for (Index first = 0; first < width_; first += kChannels) {
      const Index count = std::min<Index>(kChannels, width_ - first);
      copy(near, first, count, near_);
      copy(far, first, count, far_);
      for (Index top = 0; top < queries_; top += kRows) {
        for (Index left = 0, end = seen(top + kRows - 1); left < end; left += kColumns) {
          Vec* const corner = matrix + top * pitch + left;
          Tile sums;
          for_tile([&](int i, int j) { sums[i][j] = first ? corner[i * pitch + j] : Vec{}; });
          accumulate(sums, {near_ + top * kPitch, kPitch, 1}, {far_ + left * kPitch, kPitch, 1}, {0, count});
          for_tile([&](int i, int j) { corner[i * pitch + j] = sums[i][j]; });
        }
      }
    }
    for (Index i = 0; i < queries_; ++i)
      std::fill(matrix + i * pitch + seen(i), matrix + (i + 1) * pitch, Vec{});
    std::fill(matrix + queries_ * pitch, matrix + matrix_size(a_), Vec{});
  }

  void softmax(Vec* weights) const {
    dots(query_rows(a_.query.data), pair_rows(a_.prompt.data, a_.pairs.data, 0), weights);
    const Vec hidden = splat(-INFINITY);
    Vec* const shown = far_;  // for each key, 1 in the samples where it is not padding
    for (Index j = 0, token = -a_.prompt.size[0]; j < keys(a_); ++j, ++token) {
      shown[j] = splat(1);
      for (int b = 0; a_.valid && token >= 0 && b < lanes_; ++b)
        shown[j][b] = a_.valid[token * batch_ + first_ + b];
    }
    for (Index i = 0; i < queries_; ++i) {
      Vec* const row = weights + i * pitch_;
      const Index count = seen(i);
      Vec peak = row[count - 1], total{};  // a query always sees its own token
      for (Index j = 0; j < count - 1; ++j) {
        row[j] = shown[j] > 0 ? row[j] : hidden;
        peak = row[j] > peak ? row[j] : peak;
      }
      for (Index j = 0; j < count; ++j) {
        // A weight below e^-40 is lost in rounding, and its products could go denormal.
        const Vec u = (row[j] - peak) * scale_;
        total += row[j] = u < -40.0f ? Vec{} : exp(u < -40.0f ? Vec{} : u);
      }
      const Vec inverse = 1.0f / total;
      for (Index j = 0; j < count; ++j) row[j] *= inverse;
    }
  }

  // to = matrix times `from`, or the transposed matrix times it. A prompt's rows are summed over the samples.
  void mix(const Vec* matrix, bool transposed, const Rows<const float>& from, const Rows<float> to) const {
    const Index batch = batch_;
    const int lanes = lanes_;
    for (Index first = 0; first < width_; first += kChannels) {
      const Index count = std::min<Index>(kChannels, width_ - first);
      copy(from, first, count, near_);
      for (Index top = 0; top < to.count; top += kRows) {
        const Index unseen = std::min(ceil_div(std::max<Index>(top + 1 - seen(0), 0), a_.step), queries_);
        const Range depth = transposed ? Range{unseen, queries_} : Range{0, seen(top + kRows - 1)};
        const Operand rows =
            transposed ? Operand{matrix + top, 1, pitch_} : Operand{matrix + top * pitch_, pitch_, 1};
        Vec results[kRows][kChannels];
        for (Index left = 0; left < count; left += kColumns) {
          Tile sums = {};
          accumulate(sums, rows, {near_ + left, 1, kPitch}, depth);
          for_tile([&](int i, int j) { results[i][left + j] = sums[i][j]; });
        }
        for (Index row = top; row < std::min(top + kRows, to.count); ++row) {
          const Vec* const result = results[row - top];
          if (row < to.shared) {
            for (Index c = 0; c < count; ++c)
              to.prompt[row * to.channels + first + c] = sum(lane_numbers() < lanes ? result[c] : Vec{});
          } else {
            float* const token = to.tokens + ((row - to.shared) * to.channels + first) * batch;
            for (Index c = 0; c < count; ++c) store(token + c * batch, result[c], lanes);
          }
        }
      }
    }
  }

  const Attention a_;
  const Index head_, width_, queries_, batch_, first_, pitch_;
  const int lanes_;
  const float scale_;
  Vec *const near_, *const far_;
};

// Calls visit(head, its group of samples, `matrices` matrices of scratch) for every head and group.
template <class Visit>
void for_each_head(const Attention& a, int matrices, Visit visit) {
  const Index items = a.heads * Head::groups(a),
              size = Head::buffer_size(a) + matrices * Head::matrix_size(a);
  const double cycles = 2.0 * Head::groups(a) * Head::matrix_size(a) * a.query.size[1];
  const int threads = int(std::min<Index>(items, threads_for(cycles, a.threads)));
  const Scratch scratch(threads * size * kLanes);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    Vec* const buffer = scratch.vectors() + thread * size;
    const Range mine = share(items, thread, threads);
    for (Index item = mine.begin; item < mine.end; ++item)
      visit(Head(a, item, buffer), item / a.heads, buffer + Head::buffer_size(a));
  }
}

}  // namespace

template <class Isa>
void attention_forward(Isa, const Attention& attention, float* y) {
  for_each_head(attention, 1, [&](const Head& head, Index, Vec* weights) { head.forward(weights, y); });
}

template <class Isa>
void attention_backward(Isa, const Attention& attention, const float* dy, const AttentionGrads& grads) {
  const Index size = attention.prompt.numel(), groups = Head::groups(attention);
  const Scratch parts(groups * size);
  for_each_head(attention, 2, [&](const Head& head, Index group, Vec* weights) {
    head.backward(weights, weights + Head::matrix_size(attention), dy,
                  {grads.dquery, grads.dpairs, parts.floats() + group * size});
  });
  std::fill_n(grads.dprompt, size, 0.0f);
  for (Index group = 0; group < groups; ++group)
    for (Index i = 0; i < size; ++i) grads.dprompt[i] += parts.floats()[group * size + i];
}

template void attention_forward(Target, const Attention&, float*);
template void attention_backward(Target, const Attention&, const float*, const AttentionGrads&);

}  // namespace maskedrl::cpu
