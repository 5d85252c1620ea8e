#pragma once

#include "bindings/nearest_code_arguments.h"
#include "cpu/isa.h"
#include "cpu/nearest_code.h"

namespace maskedrl::bindings {

inline void bind_nearest_code(py::module_& module) {
  module.def("nearest_code", [](py::handle x, py::handle codebook, py::handle out, int threads) {
    const auto problem = nearest::read_problem(x, codebook, out, kNoGpu);
    py::gil_scoped_release released;
    cpu::dispatch([&](auto isa) { cpu::nearest_code(isa, problem, threads); });
  });
}

}  // namespace maskedrl::bindings
