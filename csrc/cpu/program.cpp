#include "cpu/program.h"

#include <exception>

#include "cpu/parallel.h"

namespace maskedrl::cpu {
namespace {

using Input = View<const float, 3>;
using Output = View<float, 3>;

// A tensor, and a share in its memory if that is temporary. Memory that is freed early is reused while it is
// still in cache.
struct Activation {
  Input view;
  std::shared_ptr<Scratch> memory;
};

Output batch_last_view(float* data, Index batch, Index channels, Index length) {
  return {data, {batch, channels, length}, {1, length * batch, batch}};
}

// Makes `activation` a new temporary, and returns it for writing.
Output allocate(Activation& activation, Index batch, Index channels, Index length) {
  activation.memory = std::make_shared<Scratch>(batch * channels * length);
  const Output output = batch_last_view(activation.memory->floats(), batch, channels, length);
  activation.view = output.read_only();
  return output;
}

// to = a + b, or a if b is null. `to` may be either of them.
void add(const Output& to, const Input& a, const Input& b, int threads) {
  const bool dense = batch_last(to) && batch_last(a) && (!b || batch_last(b));
  const Index lines = dense ? 1 : to.size[2], size = to.size[0] * to.size[2] / lines;
  const bool adjacent = dense || (to.stride[0] == 1 && a.stride[0] == 1 && (!b || b.stride[0] == 1));
  // Threads are worth it sooner than the cost suggests: each has its own channels in cache.
#pragma omp parallel for schedule(static) num_threads(threads_for(4.0 * to.numel(), threads))
  for (Index c = 0; c < to.size[1]; ++c) {
    for (Index l = 0; l < lines; ++l) {
      const auto line = [&](const auto& tensor) {
        return tensor.data + c * tensor.stride[1] + l * tensor.stride[2];
      };
      float* const sums = line(to);
      const float *const first = line(a), *const second = b ? line(b) : nullptr;
      Index i = 0;
      for (const Index whole = adjacent ? size - size % kLanes : 0; i < whole; i += kLanes)
        store(sums + i, second ? load(first + i) + load(second + i) : load(first + i));
      const auto at = [&](const auto& tensor) { return adjacent ? i : i * tensor.stride[0]; };
      for (; i < size; ++i) sums[at(to)] = first[at(a)] + (second ? second[at(b)] : 0);
    }
  }
}

// The program, for some entries of the batch.
class Pass {
 public:
  Pass(const Program& program, Range entries, int threads)
      : steps_(program.steps),
        entries_(entries),
        threads_(threads),
        whole_batch_(entries.size() == program.x.size[0]),
        shifts_(mine(program.shifts)),
        activations_(steps_.size() + 1),
        saved_(steps_.size()) {
    activations_[0].view = mine(program.x);
    if (!program.saved) return;
    float* next = program.saved + entries.begin * program.saved_per_entry();
    for (std::size_t i = 0; i + 1 < steps_.size(); next += saved_[i++].numel()) {
      saved_[i] = batch_last_view(next, entries.size(), steps_[i].channels, steps_[i].length);
      activations_[i + 1].view = saved_[i].read_only();
    }
  }

  void forward(const Output& y) {
    const Index count = steps_.size();
    std::vector<Index> last_reader(count);
    for (Index i = 0; i < count; ++i)
      for (Index read : {steps_[i].source, steps_[i].other})
        if (read != kNone) last_reader[read] = i;
    for (Index i = 0; i < count; ++i) {
      const Step& step = steps_[i];
      forward(step, i + 1 == count ? mine(y)
                    : saved_[i] ? saved_[i]
                                : allocate(activations_[i + 1], entries_.size(), step.channels, step.length));
      for (Index read : {step.source, step.other})
        if (read != kNone && last_reader[read] == i) activations_[read] = {};
    }
  }

  void backward(const Input& dy, const ProgramGrads& grads) {
    grads_.resize(activations_.size());
    grads_.back().view = mine(dy);
    for (Index i = steps_.size() - 1; i >= 0; --i)
      backward(steps_[i], std::exchange(grads_[i + 1], {}), &grads.parameters[2 * i], grads);
    if (grads.dx) add_to(mine(grads.dx), grads_[0].view);
  }

 private:
  void forward(const Step& step, const Output& y) const {
    if (const auto* conv = std::get_if<Conv1d>(&step.layer)) {
      Conv1d layer = on_source(*conv, step);
      if (!whole_batch_) layer.weight.memo = nullptr;  // parts differ in shape, and run at the same time
      conv1d_forward(Target{}, layer, step.bias, y);
    } else if (const auto* norm = std::get_if<GroupNormMish>(&step.layer)) {
      Input addend = step.other == kNone ? Input{} : activations_[step.other].view;
      if (step.shift != kNone) addend = shifts_.slice(1, step.shift, step.channels).broadcast(2, step.length);
      group_norm_mish_forward(Target{}, on_source(*norm, step), addend, y.data);
    } else if (std::holds_alternative<Step::Mish>(step.layer)) {
      activate(step, {}, y);
    } else if (std::holds_alternative<Step::Take>(step.layer)) {
      add(y, shifts_.slice(1, step.shift, step.channels), {}, threads_);
    } else {
      for (Index read : {step.source, step.other}) {
        const Input& part = activations_[read].view;
        add(y.slice(1, read == step.source ? 0 : y.size[1] - part.size[1], part.size[1]), part, {}, threads_);
      }
    }
  }

  void backward(const Step& step, const Activation& dy, const View<float, 1>* own, const ProgramGrads& all) {
    if (std::holds_alternative<Step::Take>(step.layer)) {
      if (all.dshifts) add_to(mine(all.dshifts).slice(1, step.shift, step.channels), dy.view);
      return;
    }
    const Input& x = activations_[step.source].view;
    if (std::holds_alternative<Step::Join>(step.layer)) {
      receive(step.source, {dy.view.slice(1, 0, x.size[1]), dy.memory});
      receive(step.other, {dy.view.slice(1, x.size[1], step.channels - x.size[1]), dy.memory});
      return;
    }
    Activation dx, dshift;
    const Output to = step.source || all.dx ? allocate(dx, x.size[0], x.size[1], x.size[2]) : Output{};
    if (const auto* conv = std::get_if<Conv1d>(&step.layer)) {
      conv1d_backward(Target{}, on_source(*conv, step), dy.view, {to, own[0].data, own[1].data});
    } else if (std::holds_alternative<Step::Mish>(step.layer)) {
      if (to) activate(step, dy.view, to);
    } else {
      const bool shifted = step.shift != kNone && all.dshifts;
      float* const sums = shifted ? allocate(dshift, x.size[0], step.channels, 1).data : nullptr;
      group_norm_mish_backward(Target{}, on_source(std::get<GroupNormMish>(step.layer), step), dy.view,
                               {to.data, own[0].data, own[1].data, sums});
      if (shifted) add_to(mine(all.dshifts).slice(1, step.shift, step.channels), dshift.view);
      if (step.other != kNone) receive(step.other, dy);
    }
    if (to) receive(step.source, dx);
  }

  // A mish step's result or, given dy, its source's gradient.
  void activate(const Step& step, const Input& dy, const Output& out) const {
    const Activation x = dense(activations_[step.source].view), slope = dy ? dense(dy) : Activation{};
    mish(Target{}, {x.view.data, {out.numel()}, {1}}, slope.view.data, out.data, threads_);
    if (step.shift == kNone) return;
    const Input gate = shifts_.slice(1, step.shift, 1);
    for (Index b = 0; b < out.size[0]; ++b)
      if (gate.data[b * gate.stride[0]] == 0)
        for (Index at = b; at < out.numel(); at += out.size[0]) out.data[at] = 0;
  }

  Activation dense(const Input& x) const {
    Activation result{x, {}};
    if (!batch_last(x)) add(allocate(result, x.size[0], x.size[1], x.size[2]), x, {}, threads_);
    return result;
  }

  // Adds to an activation's gradient. Neither term is written to, as others may share it.
  void receive(Index activation, const Activation& term) {
    const Activation earlier = std::exchange(grads_[activation], term);
    const Index* size = term.view.size;
    if (earlier.view)
      add(allocate(grads_[activation], size[0], size[1], size[2]), earlier.view, term.view, threads_);
  }

  void add_to(const Output& total, const Input& term) const { add(total, total.read_only(), term, threads_); }

  template <class Layer>
  Layer on_source(Layer layer, const Step& step) const {
    layer.x = activations_[step.source].view;
    layer.threads = threads_;
    return layer;
  }

  template <class T>
  View<T, 3> mine(const View<T, 3>& tensor) const {
    return tensor.slice(0, entries_.begin, entries_.size());
  }

  const std::vector<Step>& steps_;
  Range entries_;
  int threads_;
  bool whole_batch_;
  Input shifts_;
  std::vector<Activation> activations_, grads_;
  std::vector<Output> saved_;
};

// A small network's layers are too brief to share among threads. Its batch is cut into parts instead, which
// go through the whole network on their own, within one core's cache.
class Parts {
 public:
  explicit Parts(const Program& program) : program_(program) {
    Index weights = 0;
    for (const Step& step : program.steps)
      if (const auto* conv = std::get_if<Conv1d>(&step.layer)) weights += conv->weight.capacity;
    size_ = weights <= kSmallNetwork ? kEntries : program.x.size[0];
  }

  Index count() const { return ceil_div(program_.x.size[0], size_); }

  // Calls run(part number, pass) for each.
  template <class Run>
  void each(Run run) const {
    if (count() == 1) return run(0, Pass(program_, entries(0), program_.threads));
    std::exception_ptr error;  // which cannot leave a parallel region
#pragma omp parallel for schedule(static) num_threads(program_.threads)
    for (Index part = 0; part < count(); ++part) {
      try {
        run(part, Pass(program_, entries(part), 1));
      } catch (...) {
#pragma omp critical
        error = std::current_exception();
      }
    }
    if (error) std::rethrow_exception(error);
  }

 private:
  static constexpr Index kSmallNetwork = 1 << 19, kEntries = 64;

  Range entries(Index part) const { return {part * size_, std::min((part + 1) * size_, program_.x.size[0])}; }

  const Program& program_;
  Index size_;
};

}  // namespace

template <class Isa>
void program_forward(Isa, const Program& program, const Output& y) {
  Parts(program).each([&](Index, Pass pass) { pass.forward(y); });
}

// Each part has parameter gradients of its own, and these are added in order.
template <class Isa>
void program_backward(Isa, const Program& program, const Input& dy, const ProgramGrads& grads) {
  const Parts parts(program);
  Index floats = 0;
  for (const auto& grad : grads.parameters) floats += ceil_div(grad.size[0], kLanes) * kLanes;
  const Scratch memory((parts.count() - 1) * floats);
  std::vector<ProgramGrads> partial(parts.count(), grads);
  float* next = memory.floats();
  for (Index part = 1; part < parts.count(); ++part)
    for (auto& grad : partial[part].parameters)
      if (grad) grad.data = std::exchange(next, next + ceil_div(grad.size[0], kLanes) * kLanes);

  parts.each([&](Index part, Pass pass) { pass.backward(dy, partial[part]); });

#pragma omp parallel for schedule(static) \
    num_threads(threads_for((parts.count() - 1) * floats, program.threads))
  for (std::size_t p = 0; p < grads.parameters.size(); ++p) {
    const auto& total = grads.parameters[p];
    for (Index part = 1; part < parts.count(); ++part)
      for (Index i = 0; i < total.size[0]; ++i) total.data[i] += partial[part].parameters[p].data[i];
  }
}

template void program_forward(Target, const Program&, const Output&);
template void program_backward(Target, const Program&, const Input&, const ProgramGrads&);

}  // namespace maskedrl::cpu
