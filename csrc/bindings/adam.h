#pragma once

#include "bindings/adam_arguments.h"
#include "cpu/adam.h"
#include "cpu/isa.h"

namespace maskedrl::bindings {

inline void bind_adam(py::module_& module) {
  module.def("grad_norm", [](const py::list& tuples, py::handle out, int threads) {
    const auto slots = adam::read_slots(tuples, kNoGpu, false);
    float* norm = adam::read_norm(out, kNoGpu);
    py::gil_scoped_release released;
    *norm = cpu::dispatch([&](auto isa) { return cpu::grad_norm(isa, slots, threads); });
  });
  module.def("adam", [](const py::list& tuples, py::handle options, py::handle grad_norm, int threads) {
    const auto slots = adam::read_slots(tuples, kNoGpu, true);
    const auto settings = adam::read_settings(options, grad_norm, kNoGpu);
    py::gil_scoped_release released;
    cpu::dispatch([&](auto isa) { cpu::adam_step(isa, slots, settings, threads); });
  });
}

}  // namespace maskedrl::bindings
