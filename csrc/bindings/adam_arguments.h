// Reads the `Slot` and `Settings` tuples of maskedrl/ops/adam.py, for either device.
#pragma once

#include <vector>

#include "../adam.h"
#include "bindings/tensor.h"

namespace maskedrl::adam {

// The entries of a contiguous tensor of any shape. A step reads a thousand of these, so it asks for little.
template <class T>
View<T, 1> flat_view(py::handle tensor, const char* name, Device device) {
  if (tensor.is_none()) return {};
  static const py::handle numel = Torch::name("numel"), is_contiguous = Torch::name("is_contiguous");
  const Torch& torch = Torch::get();
  const auto call = [&](py::handle method) {
    PyObject* value = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
    if (!value) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(value);
  };
  const Index count = PyLong_AsLongLong(call(numel).ptr());
  const bool usable = holds<T>(tensor) && (count < 2 || call(is_contiguous).ptr() == Py_True) &&
                      py::getattr(tensor, device == Device::cpu ? torch.is_cpu : torch.is_cuda).ptr() == Py_True;
  require(usable, name, "has the wrong dtype, device or strides; move the model before its first optimiser step");
  T* data = static_cast<T*>(PyLong_AsVoidPtr(call(torch.data_ptr).ptr()));
  require(data || count == 0, name, "has no storage");
  return {data, {count}, {1}};
}

// Without `with_state`, only what the gradient's norm needs.
inline std::vector<Slot> read_slots(const py::list& tuples, Device device, bool with_state) {
  std::vector<Slot> slots;
  slots.reserve(tuples.size());
  for (py::handle item : tuples) {
    const auto fields = item.cast<py::tuple>();
    require(fields.size() == 8, "a slot", "must have eight fields");
    const auto grad = flat_view<const float>(fields[1], "a gradient", device);
    const auto index = flat_view<const Index>(fields[2], "a mask's index", device);
    Slot& slot = slots.emplace_back();
    slot.grad = grad.data;
    slot.index = index.data;
    slot.count = fields[2].is_none() ? grad.size[0] : index.size[0];
    if (!with_state) continue;
    const auto sized = [&](int field, const char* name, Index count, bool optional = false) {
      const auto tensor = flat_view<float>(fields[field], name, device);
      require(tensor.size[0] == count || (optional && fields[field].is_none()), name,
              "does not fit its parameter; call the optimiser's finish() before resizing a parameter");
      return tensor.data;
    };
    slot.param = sized(0, "the gradient", grad.size[0]);
    slot.step = flat_view<Index>(fields[3], "step", device).data;
    require(slot.step, "step", "is missing");
    slot.exp_avg = sized(4, "exp_avg", slot.count);
    slot.exp_avg_sq = sized(5, "exp_avg_sq", slot.count);
    slot.max_exp_avg_sq = sized(6, "max_exp_avg_sq", slot.count, true);
    slot.ema = sized(7, "ema", slot.count, true);
  }
  return slots;
}

inline Settings read_settings(py::handle tuple, py::handle grad_norm, Device device) {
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
                          lr_is_number ? nullptr : flat_view<const float>(lr, "lr", device).data,
                          flat_view<const float>(grad_norm, "the gradient's norm", device).data};
  require(settings.ema_every > 0, "ema_every", "must be positive");
  return settings;
}

}  // namespace maskedrl::adam
