// Each lane is one batch entry, so statistics need no sums across lanes. A token's channels are walked
// several times, from cache after the first.
#include "cpu/dropout.h"
#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

constexpr int kVectors = 4;  // side by side: their sums are independent, and memory is read in order

// One token's channels, for up to kVectors * kLanes batch entries.
struct Slab {
  Index channels, batch, start;
  int lanes[kVectors];
  Vec mean[kVectors] = {}, scale[kVectors] = {};  // scale = 1 / sqrt(variance + eps)

  static Index per_token(const DropoutAddNorm& norm) { return ceil_div(norm.batch, kVectors * kLanes); }

  MASKEDRL_INLINE Slab(const DropoutAddNorm& norm, Index index) : channels(norm.channels), batch(norm.batch) {
    const Index first = index % per_token(norm) * kVectors * kLanes;
    start = index / per_token(norm) * channels * batch + first;
    for (int v = 0; v < kVectors; ++v) lanes[v] = lanes_left(std::max<Index>(batch - first - v * kLanes, 0));
  }

  // Calls visit(channel, vector, offset) for each vector that holds entries.
  template <class Visit>
  MASKEDRL_INLINE void walk(Visit visit) const {
    for (Index c = 0; c < channels; ++c) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        if (lanes[v]) visit(c, v, start + c * batch + v * kLanes);
    }
  }

  // Deviations from the first channel, and then from the mean, lose no digits to a large common offset.
  MASKEDRL_INLINE void measure(const float* stream, float eps) {
    Vec sums[kVectors] = {}, squares[kVectors] = {};
    for (int v = 0; v < kVectors; ++v)
      mean[v] = lanes[v] ? load(stream + start + v * kLanes, lanes[v]) : Vec{};
    walk([&](Index, int v, Index at) { sums[v] += load(stream + at, lanes[v]) - mean[v]; });
    for (int v = 0; v < kVectors; ++v) mean[v] += sums[v] / float(channels);
    walk([&](Index, int v, Index at) {
      const Vec deviation = load(stream + at, lanes[v]) - mean[v];
      squares[v] += deviation * deviation;
    });
    for (int v = 0; v < kVectors; ++v)
      scale[v] = lane_numbers() < lanes[v] ? 1.0f / sqrt(squares[v] / float(channels) + eps) : Vec{};
  }

  MASKEDRL_INLINE Vec normalised(const float* stream, int v, Index at) const {
    return (load(stream + at, lanes[v]) - mean[v]) * scale[v];
  }
};

int threads_for(const DropoutAddNorm& norm) {
  return threads_for(30.0 * norm.length * norm.channels * ceil_div(norm.batch, kLanes), norm.threads);
}

}  // namespace

template <class Isa>
__attribute__((flatten)) void dropout_add_norm_forward(Isa, const DropoutAddNorm& norm, const float* x,
                                                       const float* residual, const float* bias,
                                                       float* stream, float* y) {
#pragma omp parallel for schedule(static) num_threads(threads_for(norm))
  for (Index index = 0; index < norm.length * Slab::per_token(norm); ++index) {
    const Dropout dropout = norm.dropout;
    Slab slab(norm, index);
    slab.walk([&](Index, int v, Index at) {
      const Vec kept = load(x + at, slab.lanes[v]) * dropout_factors(dropout, at);
      store(stream + at, residual ? load(residual + at, slab.lanes[v]) + kept : kept, slab.lanes[v]);
    });
    slab.measure(stream, norm.eps);
    slab.walk([&, weight = norm.weight](Index c, int v, Index at) {
      store(y + at, slab.normalised(stream, v, at) * weight[c] + bias[c], slab.lanes[v]);
    });
  }
}

// With n the normalised stream and dn its gradient: dresidual = dstream + scale * (dn - mean(dn) - n *
// mean(dn * n)).
template <class Isa>
__attribute__((flatten)) void dropout_add_norm_backward(Isa, const DropoutAddNorm& norm, const float* stream,
                                                        const float* dstream, const float* dy,
                                                        const DropoutAddNormGrads& grads) {
  const int threads = threads_for(norm);
  const Index channels = norm.channels;
  const Scratch parts(threads * 2 * channels * kLanes);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    const Dropout dropout = norm.dropout;
    const float* const weight = norm.weight;
    Vec *const dweight = parts.vectors() + thread * 2 * channels, *const dbias = dweight + channels;
    std::fill_n(dweight, 2 * channels, Vec{});
    const Range mine = share(norm.length * Slab::per_token(norm), thread, threads);
    for (Index index = mine.begin; index < mine.end; ++index) {
      Slab slab(norm, index);
      slab.measure(stream, norm.eps);
      Vec level[kVectors] = {}, tilt[kVectors] = {};
      slab.walk([&](Index c, int v, Index at) {
        const Vec grad = load(dy + at, slab.lanes[v]), product = grad * slab.normalised(stream, v, at);
        dweight[c] += product, dbias[c] += grad;
        tilt[v] += product * weight[c], level[v] += grad * weight[c];
      });
      for (int v = 0; v < kVectors; ++v) level[v] /= float(channels), tilt[v] /= float(channels);
      slab.walk([&, grads](Index c, int v, Index at) {
        const int lanes = slab.lanes[v];
        Vec grad = slab.scale[v] *
                   (load(dy + at, lanes) * weight[c] - level[v] - slab.normalised(stream, v, at) * tilt[v]);
        if (dstream) grad += load(dstream + at, lanes);
        store(grads.dresidual + at, grad, lanes);
        if (grads.dx) store(grads.dx + at, grad * dropout_factors(dropout, at), lanes);
      });
    }
  }
  for (Index c = 0; c < 2 * channels; ++c) {
    Vec total{};
    for (int thread = 0; thread < threads; ++thread) total += parts.vectors()[thread * 2 * channels + c];
    (c < channels ? grads.dweight[c] : grads.dbias[c - channels]) = sum(total);
  }
}

template void dropout_add_norm_forward(Target, const DropoutAddNorm&, const float*, const float*,
                                       const float*, float*, float*);
template void dropout_add_norm_backward(Target, const DropoutAddNorm&, const float*, const float*,
                                        const float*, const DropoutAddNormGrads&);

}  // namespace maskedrl::cpu
