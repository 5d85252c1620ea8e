// The operators on packed weights: conv1d, expand, gather and pack_bits.
#pragma once

#include "bindings/tensor.h"
#include "cpu/expand.h"
#include "cpu/isa.h"
#include "cpu/linear_rows.h"
#include "cpu/slabs.h"

namespace maskedrl::bindings {

inline cpu::Packed packed(py::handle tensor, Index inputs, Index capacity) {
  const auto bits = contiguous_view<const cpu::Word, 3>(tensor, "bits");
  require(bits && bits.size[1] == ceil_div(inputs, cpu::kBlock), "bits",
          "does not match the number of input channels");
  return {bits.data, bits.size[0], inputs, bits.size[2], capacity};
}

// (B, C, L), or a linear layer's (B, C) as sequences of length 1.
template <class T>
View<T, 3> activation(py::handle tensor, const char* name) {
  if (tensor.is_none() || dlpack::describe(tensor).ndim != 2) return view<T, 3>(tensor, name);
  const auto rows = view<T, 2>(tensor, name);
  return {rows.data, {rows.size[0], rows.size[1], 1}, {rows.stride[0], rows.stride[1], 1}};
}

inline cpu::Conv1d conv1d(const View<const float, 3>& input, py::handle values, py::handle bits, Index stride,
                          Index padding, Index dilation, bool transposed, int threads) {
  const auto weights = contiguous_view<const float, 1>(values, "values");
  require(bool(input), "x", "is empty");
  require(stride > 0 && dilation > 0 && threads > 0, "stride, dilation and threads", "must be positive");
  return {packed(bits, input.size[1], weights.size[0]),
          weights.data,
          stride,
          padding,
          dilation,
          transposed,
          input,
          threads};
}

template <class T>
View<T, 3> conv1d_output(py::handle tensor, const char* name, const cpu::Conv1d& conv) {
  const auto y = activation<T>(tensor, name);
  require(y && y.size[0] == conv.x.size[0] && y.size[1] == conv.weight.outputs, name, "has the wrong shape");
  return y;
}

inline void conv1d_forward(py::handle x, py::handle values, py::handle bits, py::handle bias, Index stride,
                           Index padding, Index dilation, bool transposed, bool /*linear*/, Index /*length*/,
                           bool /*batch_last*/, py::handle y, int threads) {
  const auto conv =
      conv1d(activation<const float>(x, "x"), values, bits, stride, padding, dilation, transposed, threads);
  const auto output = conv1d_output<float>(y, "y", conv);
  const float* biases = optional_vector<const float>(bias, "bias", conv.weight.outputs);
  py::gil_scoped_release release;
  cpu::dispatch([&](auto isa) {
    if (cpu::rows_win(conv, output.size[2])) cpu::forward_by_rows(isa, conv, biases, output);
    else cpu::forward_in_slabs(isa, conv, biases, output);
  });
}

inline void conv1d_backward(py::handle x, py::handle values, py::handle bits, py::handle dy, Index stride,
                            Index padding, Index dilation, bool transposed, bool /*linear*/,
                            py::handle /*needed*/, py::handle dx, py::handle dvalues, py::handle dbias,
                            int threads) {
  const auto conv =
      conv1d(activation<const float>(x, "x"), values, bits, stride, padding, dilation, transposed, threads);
  const auto grad = conv1d_output<const float>(dy, "dy", conv);
  const cpu::Conv1dGrads grads{activation<float>(dx, "dx"),
                               optional_vector<float>(dvalues, "dvalues", conv.weight.capacity),
                               optional_vector<float>(dbias, "dbias", conv.weight.outputs)};
  require(!grads.dx || same_shape(grads.dx, conv.x), "dx", "must have x's shape");
  py::gil_scoped_release release;
  const bool by_rows = cpu::rows_win(conv, grad.size[2]) && (!grads.dx || grads.dx.stride[1] == 1);
  cpu::dispatch([&](auto isa) {
    if (by_rows) cpu::backward_by_rows(isa, conv, grad, grads);
    else cpu::backward_in_slabs(isa, conv, grad, grads);
  });
}

// A contiguous dense weight, checked against the packed one.
template <class T>
std::pair<T*, cpu::Packed> dense_weight(py::handle tensor, py::handle bits, bool transposed, Index capacity) {
  const auto dense = flat_view<T>(tensor, "the dense weight");
  const dlpack::Tensor t = dlpack::describe(tensor);
  require(t.ndim >= 2, "the dense weight", "needs two dimensions or more");
  const auto weight = packed(bits, t.shape[transposed ? 0 : 1], capacity);
  require(weight.outputs == t.shape[transposed ? 1 : 0] &&
              weight.outputs * weight.inputs * weight.taps == dense.size[0],
          "bits", "does not match the dense weight's shape");
  return {dense.data, weight};
}

template <class T>
void expand_as(py::handle values, py::handle bits, py::handle base, bool transposed, py::handle dense,
               int threads) {
  const auto from = contiguous_view<const T, 1>(values, "values");
  const auto to = dense_weight<T>(dense, bits, transposed, from.size[0]);
  const T* start = base.is_none() ? nullptr : dense_weight<const T>(base, bits, transposed, 0).first;
  py::gil_scoped_release release;
  cpu::dispatch(
      [&](auto isa) { cpu::expand(isa, to.second, transposed, from.data, start, to.first, threads); });
}

template <class T>
void gather_as(py::handle dense, py::handle bits, bool transposed, py::handle values, int threads) {
  const auto to = contiguous_view<T, 1>(values, "values");
  const auto from = dense_weight<const T>(dense, bits, transposed, to.size[0]);
  py::gil_scoped_release release;
  cpu::dispatch([&](auto isa) { cpu::gather(isa, from.second, transposed, from.first, to.data, threads); });
}

inline Index pack_bits(py::handle mask, py::handle bits, int threads) {
  const auto flags = contiguous_view<const bool, 3>(mask, "mask");
  const auto weight = packed(bits, flags.size[1], 0);
  require(weight.outputs == flags.size[0] && weight.taps == flags.size[2], "bits",
          "does not match the mask's shape");
  py::gil_scoped_release release;
  return cpu::dispatch(
      [&](auto isa) { return cpu::pack_bits(isa, flags, const_cast<cpu::Word*>(weight.bits), threads); });
}

inline void bind_packed(py::module_& module) {
  using Tensor = py::handle;
  module.def("pack_bits", &pack_bits);
  module.def("conv1d_forward", &conv1d_forward);
  module.def("conv1d_backward", &conv1d_backward);
  module.def("expand", [](Tensor values, Tensor bits, Tensor base, py::handle /*shape*/, bool transposed,
                          Tensor dense, int threads) {
    (holds<double>(dlpack::describe(values)) ? expand_as<double> : expand_as<float>)(values, bits, base,
                                                                                     transposed, dense,
                                                                                     threads);
  });
  module.def("gather", [](Tensor dense, Tensor bits, Index /*size*/, bool transposed, Tensor values,
                          int threads) {
    (holds<double>(dlpack::describe(values)) ? gather_as<double> : gather_as<float>)(dense, bits, transposed,
                                                                                     values, threads);
  });
}

}  // namespace maskedrl::bindings
