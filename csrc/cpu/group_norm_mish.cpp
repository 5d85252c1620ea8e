// Each lane is one batch entry, so statistics need no sums across lanes.
#include "cpu/group_norm_mish.h"

#include "cpu/exp.h"
#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

// mish(u) = u tanh(softplus(u)), and tanh(softplus(u)) = m / (m + 2) for m = e^u (e^u + 2).
struct Mish {
  Vec value, slope;

  MASKEDRL_INLINE explicit Mish(Vec u) {
    // Past these bounds the gate is 1, or 0, to float precision; within them nothing overflows or goes
    // denormal.
    const Vec bounded = u > 20.0f ? splat(20.0f) : u < -50.0f ? splat(-50.0f) : u;
    const Vec e = exp(bounded), m = e * (e + 2.0f), inverse = 1.0f / (m + 2.0f), gate = m * inverse;
    value = (u < -50.0f ? bounded : u) * gate;
    slope = gate + 4.0f * bounded * (e * (e + 1.0f) * inverse) * inverse;
  }
};

// The sum of term(row) over `rows` rows of `lanes` floats. Short sums are independent of each other, which is
// faster and more exact than one long one.
template <class Term>
Vec sum_terms(const float* from, Index rows, Index pitch, int lanes, Term term) {
  Vec total{};
  for (Index start = 0; start < rows; start += 16) {
    Vec part{};
    for (Index row = start; row < std::min(start + 16, rows); ++row)
      part += term(load(from + row * pitch, lanes));
    total += part;
  }
  return total;
}

struct Moments {
  Vec mean, scale;  // scale = 1 / sqrt(variance + eps)

  // Deviations from `origin`, one of the values, and then from the mean lose no digits to a common offset.
  template <class Average>
  Moments(Vec origin, float eps, Average average)
      : mean(origin + average([&](Vec value) { return value - origin; })),
        scale(1.0f / sqrt(average([&](Vec value) { return (value - mean) * (value - mean); }) + eps)) {}

  MASKEDRL_INLINE Vec normalise(Vec value) const { return (value - mean) * scale; }
};

// One group, for up to kLanes batch entries.
struct Slab {
  Range channels;
  Index length, batch, first;
  int lanes;
  const float* x;
  Moments moments;

  Slab(const GroupNormMish& norm, Index group, Index first)
      : channels(share(norm.x.size[1], group, norm.groups)),
        length(norm.x.size[2]),
        batch(norm.x.size[0]),
        first(first),
        lanes(lanes_left(batch - first)),
        x(norm.x.data),
        moments(load(x + at(channels.begin, 0), lanes), norm.eps, [&](auto term) {
          return sum_terms(x + at(channels.begin, 0), channels.size() * length, batch, lanes, term) / count();
        }) {}

  Index at(Index channel, Index position) const { return (channel * length + position) * batch + first; }
  float count() const { return float(channels.size() * length); }
  MASKEDRL_INLINE Vec normalised(Index offset) const { return moments.normalise(load(x + offset, lanes)); }

  // The same entries of a tensor with any strides.
  MASKEDRL_INLINE Vec read(const View<const float, 3>& tensor, Index channel, Index position) const {
    const float* from =
        tensor.data + first * tensor.stride[0] + channel * tensor.stride[1] + position * tensor.stride[2];
    if (tensor.stride[0] == 1) return load(from, lanes);
    Vec entries{};
    for (int i = 0; i < lanes; ++i) entries[i] = from[i * tensor.stride[0]];
    return entries;
  }
};

// With a tiny batch, as when acting in one environment, most lanes would idle. But if whole channels fill a
// vector, and whole vectors a group, each lane still keeps to one entry.
bool fills_vectors(const GroupNormMish& norm, const View<const float, 3>& addend) {
  const Index channel = norm.x.size[0] * norm.x.size[2];
  return norm.x.size[0] < kLanes && kLanes % channel == 0 && norm.x.numel() / norm.groups % kLanes == 0 &&
         (!addend || batch_last(addend.stride[2] ? addend : addend.slice(2, 0, 1)));
}

void forward_filled(const GroupNormMish& norm, Index group, const View<const float, 3>& addend, float* y) {
  const int batch = int(norm.x.size[0]), channel_size = batch * int(norm.x.size[2]);
  const int per_vector = kLanes / channel_size;
  const Range channels = share(norm.x.size[1], group, norm.groups);
  const float *begin = norm.x.data + channels.begin * channel_size,
              *end = norm.x.data + channels.end * channel_size;
  const IntVec channel = lane_numbers() >> __builtin_ctz(channel_size), entry = lane_numbers() & (batch - 1);
  const auto average = [&](auto term) {
    Vec total = sum_terms(begin, (end - begin) / kLanes, kLanes, kLanes, term);
    for (int gap = batch; gap < kLanes; gap *= 2) total += permute(total, lane_numbers() ^ gap);
    return total / float((end - begin) / batch);
  };
  const Moments moments(permute(load(begin), entry), norm.eps, average);
  for (Index c = channels.begin; c < channels.end; c += per_vector) {
    const Index at = c * channel_size;
    const Vec weight = permute(load(norm.weight + c, per_vector), channel);
    const Vec bias = permute(load(norm.bias + c, per_vector), channel);
    Vec value = Mish(moments.normalise(load(norm.x.data + at)) * weight + bias).value;
    if (addend && addend.stride[2]) value += load(addend.data + at);
    else if (addend)
      value += permute(load(addend.data + c * batch, per_vector * batch), channel * batch + entry);
    store(y + at, value);
  }
}

// Threads are worth it sooner than the cost suggests: they find their channels in cache from the convolution.
int threads_for(const GroupNormMish& norm) {
  return threads_for(80.0 * norm.x.size[1] * norm.x.size[2] * ceil_div(norm.x.size[0], kLanes), norm.threads);
}

}  // namespace

template <class Isa>
void group_norm_mish_forward(Isa, const GroupNormMish& norm, const View<const float, 3>& addend, float* y) {
  if (fills_vectors(norm, addend)) {
    for (Index group = 0; group < norm.groups; ++group) forward_filled(norm, group, addend, y);
    return;
  }
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads_for(norm))
  for (Index group = 0; group < norm.groups; ++group) {
    for (Index first = 0; first < norm.x.size[0]; first += kLanes) {
      const Slab slab(norm, group, first);
      for (Index c = slab.channels.begin; c < slab.channels.end; ++c) {
        const float weight = norm.weight[c], bias = norm.bias[c];
        for (Index l = 0; l < slab.length; ++l) {
          const Vec value = Mish(slab.normalised(slab.at(c, l)) * weight + bias).value;
          store(y + slab.at(c, l), addend ? value + slab.read(addend, c, l) : value, slab.lanes);
        }
      }
    }
  }
}

// With n the normalised input and dn its gradient: dx = scale * (dn - mean(dn) - n * mean(dn * n)).
template <class Isa>
void group_norm_mish_backward(Isa, const GroupNormMish& norm, const View<const float, 3>& dy,
                              const GroupNormMishGrads& grads) {
#pragma omp parallel for schedule(static) num_threads(threads_for(norm))
  for (Index group = 0; group < norm.groups; ++group) {
    for (Index first = 0; first < norm.x.size[0]; first += kLanes) {
      const Slab slab(norm, group, first);
      Vec dn_total{}, dn_n_total{};
      for (Index c = slab.channels.begin; c < slab.channels.end; ++c) {
        const float weight = norm.weight[c], bias = norm.bias[c];
        Vec dweight{}, dbias{}, dshift{};
        for (Index l = 0; l < slab.length; ++l) {
          const Vec n = slab.normalised(slab.at(c, l)), grad = slab.read(dy, c, l);
          const Vec du = lane_numbers() < slab.lanes ? grad * Mish(n * weight + bias).slope : Vec{};
          store(grads.dx + slab.at(c, l), du * weight, slab.lanes);
          dweight += lane_numbers() < slab.lanes ? du * n : Vec{};
          dbias += du;
          dshift += grad;
        }
        dn_total += dbias * weight;
        dn_n_total += dweight * weight;
        grads.dweight[c] = (first ? grads.dweight[c] : 0) + sum(dweight);
        grads.dbias[c] = (first ? grads.dbias[c] : 0) + sum(dbias);
        if (grads.dshift) store(grads.dshift + c * slab.batch + first, dshift, slab.lanes);
      }
      const Vec dn_mean = dn_total / slab.count(), dn_n_mean = dn_n_total / slab.count();
      for (Index at = slab.at(slab.channels.begin, 0); at < slab.at(slab.channels.end, 0); at += slab.batch) {
        const Vec dn = load(grads.dx + at, slab.lanes);
        store(grads.dx + at, slab.moments.scale * (dn - dn_mean - slab.normalised(at) * dn_n_mean),
              slab.lanes);
      }
    }
  }
}

template <class Isa>
void mish(Isa, const View<const float, 1>& x, const float* dy, float* out, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads_for(2.0 * x.size[0], threads))
  for (Index i = 0; i < x.size[0]; i += kLanes) {
    const int lanes = lanes_left(x.size[0] - i);
    const Mish at(load(x.data + i, lanes));
    store(out + i, dy ? load(dy + i, lanes) * at.slope : at.value, lanes);
  }
}

template void mish(Target, const View<const float, 1>&, const float*, float*, int);
template void group_norm_mish_forward(Target, const GroupNormMish&, const View<const float, 3>&, float*);
template void group_norm_mish_backward(Target, const GroupNormMish&, const View<const float, 3>&,
                                       const GroupNormMishGrads&);

}  // namespace maskedrl::cpu
