#pragma once

#include <algorithm>

#include "bindings/tensor.h"
#include "cpu/isa.h"
#include "cpu/tokens.h"

namespace maskedrl::bindings {

enum Presence { kRequired, kOptional };

// The entries of a contiguous tensor of this shape. An optional one that is None or empty gives null.
template <class T, int Rank>
T* shaped(py::handle tensor, const char* name, const Index (&shape)[Rank], Presence presence = kRequired) {
  const auto result = contiguous_view<T, Rank>(tensor, name);
  if (!result && presence == kOptional) return nullptr;
  require(result && std::equal(shape, shape + Rank, result.size), name, "has the wrong shape");
  return result.data;
}

inline cpu::Tokens tokens(py::handle tensor, const char* name) {
  const auto result = contiguous_view<const float, 3>(tensor, name);
  require(bool(result), name, "is empty");
  return result;
}

inline cpu::Dropout dropout(py::handle seed, Index threshold) {
  require(0 <= threshold && threshold < 1 << 24, "the dropout rate", "must be in [0, 1)");
  if (!threshold) return {};
  const Index* words = shaped<const Index>(seed, "seed", {2});
  return {{std::uint32_t(words[0]), std::uint32_t(words[1])}, std::uint32_t(threshold)};
}

inline cpu::Linear linear(py::handle x, py::handle weight, int threads) {
  const cpu::Linear layer{tokens(x, "x"), contiguous_view<const float, 2>(weight, "weight"), threads};
  require(layer.weight && layer.weight.size[1] == layer.x.size[1], "weight", "has the wrong shape");
  return layer;
}

inline void bind_linear(py::module_& module) {
  using Tensor = py::handle;
  module.def("linear_forward", [](Tensor x, Tensor weight, Tensor bias, bool relu, Tensor y, int threads) {
    const auto layer = linear(x, weight, threads);
    const Index outputs = layer.weight.size[0];
    const float* offsets = shaped<const float>(bias, "bias", {outputs});
    float* output = shaped<float>(y, "y", {layer.x.size[0], outputs, layer.x.size[2]});
    py::gil_scoped_release release;
    cpu::dispatch([&](auto isa) { cpu::linear_forward(isa, layer, offsets, relu, output); });
  });
  module.def("linear_backward", [](Tensor x, Tensor weight, Tensor dy, Tensor y, py::handle /*needed*/,
                                   Tensor dx, Tensor dweight, Tensor dbias, int threads) {
    const auto layer = linear(x, weight, threads);
    const Index shape[] = {layer.x.size[0], layer.weight.size[0], layer.x.size[2]};
    const float *grad = shaped<const float>(dy, "dy", shape),
                *rectified = shaped<const float>(y, "y", shape, kOptional);
    const cpu::LinearGrads grads{shaped<float>(dx, "dx", layer.x.size, kOptional),
                                 shaped<float>(dweight, "dweight", layer.weight.size, kOptional),
                                 shaped<float>(dbias, "dbias", {shape[1]}, kOptional)};
    py::gil_scoped_release release;
    cpu::dispatch([&](auto isa) { cpu::linear_backward(isa, layer, grad, rectified, grads); });
  });
}

inline cpu::DropoutAddNorm dropout_add_norm(const cpu::Tokens& x, py::handle weight, float eps,
                                            cpu::Dropout dropout, int threads) {
  return {x.size[0], x.size[1], x.size[2], shaped<const float>(weight, "weight", {x.size[1]}),
          eps,       dropout,   threads};
}

inline void bind_dropout_add_norm(py::module_& module) {
  using Tensor = py::handle;
  module.def(
      "dropout_add_norm_forward", [](Tensor x, Tensor residual, Tensor weight, Tensor bias, float eps,
                                     Tensor seed, Index threshold, Tensor stream, Tensor y, int threads) {
        const auto input = tokens(x, "x");
        const auto norm = dropout_add_norm(input, weight, eps, dropout(seed, threshold), threads);
        const float* added = shaped<const float>(residual, "residual", input.size, kOptional);
        const float* offsets = shaped<const float>(bias, "bias", {norm.channels});
        float *sum = shaped<float>(stream, "stream", input.size), *output = shaped<float>(y, "y", input.size);
        py::gil_scoped_release release;
        cpu::dispatch([&](auto isa) {
          cpu::dropout_add_norm_forward(isa, norm, input.data, added, offsets, sum, output);
        });
      });
  module.def("dropout_add_norm_backward", [](Tensor stream, Tensor weight, Tensor dstream, Tensor dy,
                                             float eps, Tensor seed, Index threshold, Tensor dx,
                                             Tensor dresidual, Tensor dweight, Tensor dbias, int threads) {
    const auto sum = tokens(stream, "stream");
    const auto norm = dropout_add_norm(sum, weight, eps, dropout(seed, threshold), threads);
    const float* passed = shaped<const float>(dstream, "dstream", sum.size, kOptional);
    const float* grad = shaped<const float>(dy, "dy", sum.size);
    const cpu::DropoutAddNormGrads grads{
        shaped<float>(dresidual, "dresidual", sum.size), shaped<float>(dweight, "dweight", {norm.channels}),
        shaped<float>(dbias, "dbias", {norm.channels}), shaped<float>(dx, "dx", sum.size, kOptional)};
    py::gil_scoped_release release;
    cpu::dispatch(
        [&](auto isa) { cpu::dropout_add_norm_backward(isa, norm, sum.data, passed, grad, grads); });
  });
}

inline cpu::Attention attention(py::handle query, py::handle pairs, py::handle prompt, py::handle valid,
                                Index heads, Index first, Index step, cpu::Dropout dropout, int threads) {
  const auto q = tokens(query, "query"), kv = tokens(pairs, "pairs");
  const auto shared = contiguous_view<const float, 2>(prompt, "prompt");
  require(kv.size[1] == 2 * q.size[1] && kv.size[2] == q.size[2] &&
              (prompt.is_none() || shared.size[1] == kv.size[1]),
          "pairs and prompt", "must fit the query");
  require(heads > 0 && q.size[1] % heads == 0, "the number of heads", "must divide the number of channels");
  require(first >= 0 && step > 0 && first < kv.size[0] && q.size[0] - 1 <= (kv.size[0] - 1 - first) / step,
          "each query", "must stand at a token");
  return {q,      kv,    shared, shaped<const bool>(valid, "valid", {kv.size[0], kv.size[2]}, kOptional),
          heads,  first, step,   dropout,
          threads};
}

inline void bind_attention(py::module_& module) {
  using Tensor = py::handle;
  module.def(
      "attention_forward", [](Tensor query, Tensor pairs, Tensor prompt, Tensor valid, Index heads,
                              Index first, Index step, Tensor seed, Index threshold, Tensor y, int threads) {
        const auto a =
            attention(query, pairs, prompt, valid, heads, first, step, dropout(seed, threshold), threads);
        float* output = shaped<float>(y, "y", a.query.size);
        py::gil_scoped_release release;
        cpu::dispatch([&](auto isa) { cpu::attention_forward(isa, a, output); });
      });
  module.def("attention_backward", [](Tensor dy, Tensor query, Tensor pairs, Tensor prompt, Tensor valid,
                                      Index heads, Index first, Index step, Tensor seed, Index threshold,
                                      Tensor dquery, Tensor dpairs, Tensor dprompt, int threads) {
    const auto a =
        attention(query, pairs, prompt, valid, heads, first, step, dropout(seed, threshold), threads);
    const float* grad = shaped<const float>(dy, "dy", a.query.size);
    const cpu::AttentionGrads grads{shaped<float>(dquery, "dquery", a.query.size),
                                    shaped<float>(dpairs, "dpairs", a.pairs.size),
                                    a.prompt ? shaped<float>(dprompt, "dprompt", a.prompt.size) : nullptr};
    py::gil_scoped_release release;
    cpu::dispatch([&](auto isa) { cpu::attention_backward(isa, a, grad, grads); });
  });
}

}  // namespace maskedrl::bindings
