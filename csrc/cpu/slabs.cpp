// The kernels copy a tensor in stock order into their own. A copy of a large one goes out to memory and back,
// which can cost more than the arithmetic. A slab's stays in one core's L2, and no thread waits for another.
#include "cpu/slabs.h"

#include <exception>

#include "cpu/columns.h"

namespace maskedrl::cpu {
namespace {

constexpr Index kSlabFloats = 1 << 15;  // of x and y together
constexpr Index kLeastColumns = 64;     // with fewer, each weight would serve too few sums

template <class T>
View<T, 3> entries_of(View<T, 3> tensor, Range entries) {
  if (tensor) tensor.data += entries.begin * tensor.stride[0], tensor.size[0] = entries.size();
  return tensor;
}

class Slabs {
 public:
  template <class T>
  Slabs(const Conv1d& conv, const View<T, 3>& y) : conv_(conv), batch_(y.size[0]) {
    const Packed& weight = conv.weight;
    const Index floats = conv.x.numel() + y.numel(), length = std::min(conv.x.size[2], y.size[2]);
    // Each slab reads all the weights again.
    const Index weight_floats = weight.capacity + 2 * weight.panels() * weight.outputs;
    if (floats < 4 * weight_floats || (conv.x.numel() > y.numel() ? batch_last(conv.x) : batch_last(y)))
      return;
    const Plan plan(conv, y.size[2], y.stride[2] == 1);
    const Index step = plan.sheets.batch == 1 ? 1 : kLanes;
    unit_ = ceil_div(kLeastColumns, length * step) * step;
    units_ = ceil_div(batch_, unit_);
    per_slab_ = std::max<Index>(std::max(kSlabFloats, 4 * weight_floats) / (floats / batch_ * unit_), 1);
    threads = threads_for(floats + plan.cycles_per_vector * batch_ * length / kLanes, conv.threads);
  }

  // Whether there are enough to share out evenly.
  bool pay() const { return units_ > 1 && (units_ % threads == 0 || units_ > 2 * threads); }

  // Calls work(thread, the slab's convolution, its entries, whether it is the thread's first).
  template <class Work>
  void for_each(Work work) const {
    std::vector<std::exception_ptr> errors(threads);  // exceptions cannot leave a parallel region
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) {
      const Range mine = share(units_, thread, threads);
      try {
        for (Index first = mine.begin; first < mine.end; first += per_slab_) {
          const Range entries{first * unit_, std::min(std::min(first + per_slab_, mine.end) * unit_, batch_)};
          Conv1d slab = conv_;
          slab.x = entries_of(conv_.x, entries), slab.threads = 1;
          work(thread, slab, entries, first == mine.begin);
        }
      } catch (...) {
        errors[thread] = std::current_exception();
      }
    }
    for (const auto& error : errors)
      if (error) std::rethrow_exception(error);
  }

  int threads = 1;

 private:
  const Conv1d& conv_;
  Index batch_;
  Index unit_ = 0, units_ = 0, per_slab_ = 0;  // entries in a unit; units in the batch, and in a slab
};

void add(float* to, const float* from, Index count) {
  for (Index i = 0; i < count; ++i) to[i] += from[i];
}

}  // namespace

template <class Isa>
void forward_in_slabs(Isa isa, const Conv1d& conv, const float* bias, const View<float, 3>& y) {
  const Slabs slabs(conv, y);
  if (!slabs.pay()) return conv1d_forward(isa, conv, bias, y);
  slabs.for_each([&](int, const Conv1d& slab, Range entries, bool) {
    conv1d_forward(isa, slab, bias, entries_of(y, entries));
  });
}

// Each thread sums its slabs' gradients, and these sums are added in order, so the result repeats to the bit.
template <class Isa>
void backward_in_slabs(Isa isa, const Conv1d& conv, const View<const float, 3>& dy,
                       const Conv1dGrads& grads) {
  const Slabs slabs(conv, dy);
  if (!slabs.pay()) return conv1d_backward(isa, conv, dy, grads);
  const Index weights = grads.dvalues ? conv.weight.capacity : 0;
  const Index size = weights + (grads.dbias ? conv.weight.outputs : 0),
              pitch = ceil_div(size, kLanes) * kLanes;
  const Scratch scratch(2 * slabs.threads * pitch);
  const auto sum_of = [&](int thread) { return scratch.floats() + 2 * thread * pitch; };
  slabs.for_each([&](int thread, const Conv1d& slab, Range entries, bool first) {
    float* const to = sum_of(thread) + (first ? 0 : pitch);
    conv1d_backward(
        isa, slab, entries_of(dy, entries),
        {entries_of(grads.dx, entries), weights ? to : nullptr, grads.dbias ? to + weights : nullptr});
    if (!first) add(sum_of(thread), to, size);
  });
  for (int thread = 1; thread < slabs.threads; ++thread) add(sum_of(0), sum_of(thread), size);
  std::copy_n(sum_of(0), weights, grads.dvalues);
  std::copy_n(sum_of(0) + weights, size - weights, grads.dbias);
}

template void forward_in_slabs(Target, const Conv1d&, const float*, const View<float, 3>&);
template void backward_in_slabs(Target, const Conv1d&, const View<const float, 3>&, const Conv1dGrads&);

}  // namespace maskedrl::cpu
