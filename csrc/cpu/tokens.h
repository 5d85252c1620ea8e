// The transformer's operators. Activations are contiguous (L, C, B): tokens, channels, batch.
#pragma once

#include "view.h"

namespace maskedrl::cpu {

using Tokens = View<const float, 3>;

// Entry i is dropped where the top 24 bits of hash(i, seed) fall below `threshold`.
struct Dropout {
  std::uint32_t seed[2] = {}, threshold = 0;
};

// y = weight x + bias, or its positive part.
struct Linear {
  Tokens x;
  View<const float, 2> weight;
  int threads;
};

struct LinearGrads {
  float *dx, *dweight, *dbias;  // each may be null
};

template <class Isa>
void linear_forward(Isa, const Linear& layer, const float* bias, bool relu, float* y);

// `rectified` is the output of a forward pass with ReLU, or null.
template <class Isa>
void linear_backward(Isa, const Linear& layer, const float* dy, const float* rectified,
                     const LinearGrads& grads);

// stream = residual + dropout(x), and y = layer_norm(stream) * weight + bias.
struct DropoutAddNorm {
  Index length, channels, batch;
  const float* weight;
  float eps;
  Dropout dropout;
  int threads;
};

struct DropoutAddNormGrads {
  float *dresidual, *dweight, *dbias;
  float* dx;  // may be null
};

// `residual` may be null.
template <class Isa>
void dropout_add_norm_forward(Isa, const DropoutAddNorm& norm, const float* x, const float* residual,
                              const float* bias, float* stream, float* y);

// `dstream` may be null.
template <class Isa>
void dropout_add_norm_backward(Isa, const DropoutAddNorm& norm, const float* stream, const float* dstream,
                               const float* dy, const DropoutAddNormGrads& grads);

// Causal attention. Query i stands at token first + i * step.
struct Attention {
  Tokens query, pairs;          // the channels of `pairs` are the keys and then the values
  View<const float, 2> prompt;  // (P, 2 C): pairs that come before every sample's; may be null
  const bool* valid;            // (L, B); may be null
  Index heads, first, step;
  Dropout dropout;
  int threads;
};

struct AttentionGrads {
  float *dquery, *dpairs, *dprompt;
};

template <class Isa>
void attention_forward(Isa, const Attention& attention, float* y);

template <class Isa>
void attention_backward(Isa, const Attention& attention, const float* dy, const AttentionGrads& grads);

}  // namespace maskedrl::cpu
