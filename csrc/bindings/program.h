// Reads the steps of maskedrl/ops/program.py, each of which takes its tensors from one list in turn.
#pragma once

#include <pybind11/stl.h>

#include <tuple>

#include "bindings/group_norm_mish.h"
#include "bindings/packed.h"
#include "cpu/program.h"

namespace maskedrl::bindings {

class ProgramReader {
 public:
  // source, length, stride, padding, dilation, transposed; takes values, bits and a bias
  using Conv = std::tuple<Index, Index, Index, Index, Index, bool>;
  // source, residual, shift, groups, eps; takes a weight and a bias
  using Norm = std::tuple<Index, Index, Index, Index, float>;
  using Join = std::tuple<Index, Index>;
  // source, (gate,)
  using Mish = std::tuple<Index, std::tuple<Index>>;
  // (first, channels) of shifts
  using Take = std::tuple<std::pair<Index, Index>>;
  using Steps = std::vector<std::variant<Conv, Norm, Join, Mish, Take>>;

  ProgramReader(const Steps& steps, const py::sequence& tensors, py::handle x, py::handle shifts,
                py::handle saved, int threads)
      : program{{}, view<const float, 3>(x, "x"), view<const float, 3>(shifts, "shifts"), nullptr, threads},
        tensors_(tensors),
        shapes_{program.x},
        read_(steps.size()) {
    require(program.x && program.shifts.size[0] == program.x.size[0] && threads > 0, "x and shifts",
            "must have one batch size, above zero");
    for (const auto& step : steps) {
      const cpu::Step& added = program.steps.emplace_back(std::visit([&](auto s) { return read(s); }, step));
      shapes_.push_back({program.x.data, {program.x.size[0], added.channels, added.length}});
    }
    require(!steps.empty() && std::holds_alternative<Conv>(steps.back()) &&
                std::count(read_.begin(), read_.end(), false) == 0,
            "a program", "must use every result, and end in a convolution");
    program.saved = optional_vector<float>(saved, "saved", program.x.size[0] * program.saved_per_entry());
  }

  // The result, or its gradient.
  template <class T>
  View<T, 3> output(py::handle tensor, const char* name) const {
    const auto y = view<T, 3>(tensor, name);
    require(same_shape(y, shapes_.back()), name, "has the wrong shape");
    return y;
  }

  // `parameters` has a gradient, or None, in the place of each of the tensors.
  cpu::ProgramGrads grads(py::handle dx, py::handle dshifts, const py::sequence& parameters) const {
    cpu::ProgramGrads grads{view<float, 3>(dx, "dx"), view<float, 3>(dshifts, "dshifts"), {}};
    require((!grads.dx || same_shape(grads.dx, program.x)) &&
                (!grads.dshifts || same_shape(grads.dshifts, program.shifts)),
            "dx and dshifts", "must have the inputs' shapes");
    for (const auto& [place, size] : parameters_) {
      const auto grad = size ? contiguous_view<float, 1>(parameters[place], "a gradient") : View<float, 1>{};
      require(grad.size[0] == size, "a gradient", "does not fit its parameter");
      grads.parameters.push_back(grad);
    }
    return grads;
  }

  cpu::Program program;

 private:
  cpu::Step read(const Conv& step) {
    const auto [source, length, stride, padding, dilation, transposed] = step;
    const auto conv = conv1d(shape(source), tensors_[next_], tensors_[next_ + 1], stride, padding, dilation,
                             transposed, program.threads);
    const Index outputs = conv.weight.outputs;
    const float* bias = optional_vector<const float>(tensors_[next_ + 2], "bias", outputs);
    require(length > 0, "a convolution's length", "must be positive");
    parameters_.insert(parameters_.end(), {{next_, conv.weight.capacity}, {next_ + 2, bias ? outputs : 0}});
    next_ += 3;
    return {conv, outputs, length, source, cpu::kNone, cpu::kNone, bias};
  }

  cpu::Step read(const Norm& step) {
    const auto [source, residual, shift, groups, eps] = step;
    const auto x = shape(source);
    const auto norm = group_norm_mish(x, tensors_[next_], tensors_[next_ + 1], groups, eps, program.threads);
    require(source > 0, "a norm", "must follow another step");
    require(residual == cpu::kNone || (shift == cpu::kNone && same_shape(shape(residual), x)), "a residual",
            "has the wrong shape");
    if (shift != cpu::kNone) require_shifts(shift, x.size[1]);
    parameters_.insert(parameters_.end(), {{next_, x.size[1]}, {next_ + 1, x.size[1]}});
    next_ += 2;
    return {norm, x.size[1], x.size[2], source, residual, shift};
  }

  cpu::Step read(const Join& step) {
    const auto [source, other] = step;
    const auto first = shape(source), second = shape(other);
    require(source != other && first.size[2] == second.size[2], "a join", "needs two results of one length");
    parameters_.resize(parameters_.size() + 2);
    return {cpu::Step::Join{}, first.size[1] + second.size[1], first.size[2], source, other};
  }

  cpu::Step read(const Mish& step) {
    const Index source = std::get<0>(step), gate = std::get<0>(std::get<1>(step));
    const auto x = shape(source);
    if (gate != cpu::kNone) require_shifts(gate, 1);
    parameters_.resize(parameters_.size() + 2);
    return {cpu::Step::Mish{}, x.size[1], x.size[2], source, cpu::kNone, gate};
  }

  cpu::Step read(const Take& step) {
    const auto [first, channels] = std::get<0>(step);
    require_shifts(first, channels);
    parameters_.resize(parameters_.size() + 2);
    return {cpu::Step::Take{}, channels, 1, cpu::kNone, cpu::kNone, first};
  }

  void require_shifts(Index first, Index channels) const {
    const Index* size = program.shifts.size;
    require(first >= 0 && channels > 0 && first <= size[1] - channels && size[2] == 1, "shifts",
            "has the wrong shape");
  }

  View<const float, 3> shape(Index activation) {
    require(0 <= activation && activation < Index(shapes_.size()), "a step", "must read an earlier result");
    read_[activation] = true;
    return shapes_[activation];
  }

  const py::sequence& tensors_;
  std::size_t next_ = 0;
  std::vector<View<const float, 3>> shapes_;  // of the activations so far
  std::vector<bool> read_;                    // whether a step has read each
  std::vector<std::pair<std::size_t, Index>>
      parameters_;  // two a step: the place among the tensors, and size
};

// The offsets of each step's mask. Whoever passes one vouches that masks and shapes are as on its first use.
struct Memo {
  std::vector<std::vector<Index>> offsets;

  void attach(cpu::Program& program) {
    offsets.resize(program.steps.size());
    for (std::size_t i = 0; i < offsets.size(); ++i)
      if (auto* conv = std::get_if<cpu::Conv1d>(&program.steps[i].layer)) conv->weight.memo = &offsets[i];
  }
};

inline void bind_program(py::module_& module) {
  using Tensor = py::handle;
  using Steps = ProgramReader::Steps;
  py::class_<Memo>(module, "Memo", py::module_local()).def(py::init());
  module.def("program_forward", [](const Steps& steps, const py::sequence& tensors, Tensor x, Tensor shifts,
                                   Tensor saved, Tensor y, Memo* memo, int threads) {
    ProgramReader reader(steps, tensors, x, shifts, saved, threads);
    if (memo) memo->attach(reader.program);
    const auto output = reader.output<float>(y, "y");
    py::gil_scoped_release release;
    cpu::dispatch([&](auto isa) { cpu::program_forward(isa, reader.program, output); });
  });
  module.def("program_backward",
             [](const Steps& steps, const py::sequence& tensors, Tensor x, Tensor shifts, Tensor saved,
                Tensor dy, Tensor dx, Tensor dshifts, const py::sequence& parameters, int threads) {
               const ProgramReader reader(steps, tensors, x, shifts, saved, threads);
               require(reader.program.saved || steps.size() == 1, "saved", "is required");
               const auto grad = reader.output<const float>(dy, "dy");
               const auto grads = reader.grads(dx, dshifts, parameters);
               py::gil_scoped_release release;
               cpu::dispatch([&](auto isa) { cpu::program_backward(isa, reader.program, grad, grads); });
             });
}

}  // namespace maskedrl::bindings
