// Reads the `Slot` and `Settings` tuples of maskedrl/ops/adam.py, for either device.
#pragma once

#include <vector>

#include "../adam.h"
#include "bindings/tensor.h"

namespace maskedrl::adam {

// The caller vouches that each index lies within its parameter. Without `with_state`, only what the norm
// needs.
inline std::vector<Slot> read_slots(const py::list& tuples, int gpu, bool with_state) {
  std::vector<Slot> slots;
  slots.reserve(tuples.size());
  for (py::handle item : tuples) {
    require(PyTuple_Check(item.ptr()) && PyTuple_GET_SIZE(item.ptr()) == 10, "a slot",
            "must be a tuple of ten");
    const auto field = [&](int i) { return py::handle(PyTuple_GET_ITEM(item.ptr(), i)); };
    const auto grad = flat_view<const float>(field(1), "a gradient", gpu);
    const auto index = flat_view<const Index>(field(2), "a mask's index", gpu);
    Slot& slot = slots.emplace_back();
    slot.grad = grad.data;
    slot.index = index.data;
    slot.count = field(2).is_none() ? grad.size[0] : index.size[0];
    const auto sized = [&](int i, const char* name, Index count, bool optional = false) {
      const auto tensor = flat_view<float>(field(i), name, gpu);
      require(tensor.size[0] == count || (optional && field(i).is_none()), name,
              "does not fit its parameter; call the optimiser's finish() before resizing a parameter");
      return tensor.data;
    };
    const bool penalised = !field(8).is_none();
    if (penalised) {
      slot.importance = sized(8, "a penalty's importance", grad.size[0]);
      slot.anchor = sized(9, "a penalty's anchor", grad.size[0]);
    }
    if (penalised || with_state) {
      const auto param = flat_view<float>(field(0), "a parameter", gpu);
      require(param.size[0] == grad.size[0], "a gradient", "does not fit its parameter");
      slot.param = param.data;
    }
    if (!with_state) continue;
    slot.step = flat_view<Index>(field(3), "step", gpu).data;
    require(slot.step, "step", "is missing");
    slot.exp_avg = sized(4, "exp_avg", slot.count);
    slot.exp_avg_sq = sized(5, "exp_avg_sq", slot.count);
    slot.max_exp_avg_sq = sized(6, "max_exp_avg_sq", slot.count, true);
    slot.ema = sized(7, "ema", slot.count, true);
  }
  return slots;
}

inline float* read_norm(py::handle out, int gpu) {
  const auto norm = flat_view<float>(out, "out", gpu);
  require(norm.size[0] == 1, "out", "must hold one number");
  return norm.data;
}

inline Settings read_settings(py::handle tuple, py::handle grad_norm, int gpu) {
  const auto number = [&](const char* name) { return tuple.attr(name).cast<double>(); };
  const py::object lr = tuple.attr("lr");
  const bool lr_is_number = py::isinstance<py::float_>(lr);
  const Settings settings{lr_is_number ? number("lr") : 0,
                          number("beta1"),
                          number("beta2"),
                          number("eps"),
                          number("weight_decay"),
                          number("ema_decay"),
                          number("max_grad_norm"),
                          tuple.attr("ema_every").cast<Index>(),
                          tuple.attr("maximize").cast<bool>(),
                          lr_is_number ? nullptr : flat_view<const float>(lr, "lr", gpu).data,
                          flat_view<const float>(grad_norm, "the gradient's norm", gpu).data};
  require(settings.ema_every > 0, "ema_every", "must be positive");
  return settings;
}

}  // namespace maskedrl::adam
