// maskedrl._cpu: checks arguments, releases the GIL and runs the kernel for the active instruction set.
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/adam.h"
#include "bindings/group_norm_mish.h"
#include "bindings/nearest_code.h"
#include "bindings/packed.h"
#include "bindings/program.h"
#include "bindings/tensor.h"
#include "bindings/tokens.h"
#include "cpu/isa.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace maskedrl;
  dlpack::connect();
  cpu::active_instruction_set = int(cpu::instruction_sets().size()) - 1;

  bindings::bind_packed(module);
  bindings::bind_group_norm_mish(module);
  bindings::bind_program(module);
  bindings::bind_linear(module);
  bindings::bind_dropout_add_norm(module);
  bindings::bind_attention(module);
  bindings::bind_adam(module);
  bindings::bind_nearest_code(module);
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("instruction_set", [] { return cpu::instruction_sets()[cpu::active_instruction_set]; });
  module.def("use_instruction_set", [](const std::string& name) {
    const auto names = cpu::instruction_sets();
    const auto found = std::find(names.begin(), names.end(), name);
    require(found != names.end(), name.c_str(), "is not an instruction set of this CPU");
    cpu::active_instruction_set = int(found - names.begin());
  });
}
