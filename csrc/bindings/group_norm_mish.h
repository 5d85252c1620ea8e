#pragma once

#include "bindings/tensor.h"
#include "cpu/group_norm_mish.h"
#include "cpu/isa.h"

namespace maskedrl::bindings {

inline View<const float, 3> norm_input(py::handle x) {
  const auto input = view<const float, 3>(x, "x");
  require(input && batch_last(input), "x", "must lie in memory as [channel][position][batch]");
  return input;
}

inline cpu::GroupNormMish group_norm_mish(const View<const float, 3>& input, py::handle weight,
                                          py::handle bias, Index groups, float eps, int threads) {
  require(groups > 0 && input.size[1] % groups == 0, "the number of groups",
          "must divide the number of channels");
  const cpu::GroupNormMish norm{input,
                                optional_vector<const float>(weight, "weight", input.size[1]),
                                optional_vector<const float>(bias, "bias", input.size[1]),
                                groups,
                                eps,
                                threads};
  require(norm.weight && norm.bias, "weight and bias", "are required");
  return norm;
}

inline float* shaped_like(const View<const float, 3>& x, py::handle tensor, const char* name) {
  const auto result = view<float, 3>(tensor, name);
  require(same_shape(result, x) && batch_last(result), name, "must have x's shape and memory order");
  return result.data;
}

inline void bind_group_norm_mish(py::module_& module) {
  using Tensor = py::handle;
  module.def("mish", [](Tensor x, Tensor dy, Tensor out, int threads) {
    const auto input = flat_view<const float>(x, "x"), grad = flat_view<const float>(dy, "dy");
    const auto output = flat_view<float>(out, "out");
    require(same_shape(output, input) && (dy.is_none() || same_shape(grad, input)), "dy and out",
            "must match x");
    py::gil_scoped_release release;
    cpu::dispatch([&](auto isa) { cpu::mish(isa, input, grad.data, output.data, threads); });
  });
  module.def("group_norm_mish_forward", [](Tensor x, Tensor weight, Tensor bias, Tensor addend, Index groups,
                                           float eps, Tensor y, int threads) {
    const auto norm = group_norm_mish(norm_input(x), weight, bias, groups, eps, threads);
    auto added = view<const float, 3>(addend, "addend");
    if (added.size[2] == 1) added = added.broadcast(2, norm.x.size[2]);
    require(!added || same_shape(added, norm.x), "addend", "has the wrong shape");
    float* output = shaped_like(norm.x, y, "y");
    py::gil_scoped_release release;
    cpu::dispatch([&](auto isa) { cpu::group_norm_mish_forward(isa, norm, added, output); });
  });
  module.def("group_norm_mish_backward", [](Tensor x, Tensor weight, Tensor bias, Tensor dy, Index groups,
                                            float eps, bool shift, Tensor dx, Tensor dweight, Tensor dbias,
                                            Tensor dshift, int threads) {
    const auto norm = group_norm_mish(norm_input(x), weight, bias, groups, eps, threads);
    const auto grad = view<const float, 3>(dy, "dy");
    auto one_position = norm.x;
    one_position.size[2] = 1;
    const cpu::GroupNormMishGrads grads{shaped_like(norm.x, dx, "dx"),
                                        optional_vector<float>(dweight, "dweight", norm.x.size[1]),
                                        optional_vector<float>(dbias, "dbias", norm.x.size[1]),
                                        shift ? shaped_like(one_position, dshift, "dshift") : nullptr};
    require(same_shape(grad, norm.x) && grads.dweight && grads.dbias, "dy, dweight and dbias",
            "must match x");
    py::gil_scoped_release release;
    cpu::dispatch([&](auto isa) { cpu::group_norm_mish_backward(isa, norm, grad, grads); });
  });
}

}  // namespace maskedrl::bindings
