// maskedrl._cuda: checks arguments and queues the kernels. Each takes torch's device number and stream last.
#include "bindings/adam_arguments.h"
#include "bindings/nearest_code_arguments.h"
#include "cuda/kernels.h"

namespace maskedrl {
namespace {

// Memory from torch's allocator, which knows of graphs and lends it again only to later work on the same
// stream.
template <class T>
struct Scratch {
  Scratch(Index count, int device) {
    using namespace py::literals;
    const py::module_ torch = py::module_::import("torch");
    tensor = torch.attr("empty")(ceil_div(count * sizeof(T), sizeof(Index)), "dtype"_a = torch.attr("int64"),
                                 "device"_a = torch.attr("device")("cuda", device));
    data = reinterpret_cast<T*>(flat_view<Index>(tensor, "scratch", device).data);
  }

  py::object tensor;
  T* data;
};

// Launches without the GIL, since a launch waits when the stream's queue is full.
template <class Kernel, class T, class... Arguments>
void run(Kernel kernel, const Scratch<T>& scratch, int device, std::uintptr_t stream,
         const Arguments&... arguments) {
  py::gil_scoped_release released;
  kernel(arguments..., scratch.data, cuda::Stream{device, reinterpret_cast<void*>(stream)});
}

}  // namespace
}  // namespace maskedrl

PYBIND11_MODULE(_cuda, module) {
  using namespace maskedrl;
  dlpack::connect();

  module.def("grad_norm", [](const py::list& tuples, py::handle out, int device, std::uintptr_t stream) {
    const auto slots = adam::read_slots(tuples, device, false);
    float* norm = adam::read_norm(out, device);
    run(cuda::grad_norm, Scratch<float>(cuda::grad_norm_scratch(slots), device), device, stream, slots, norm);
  });
  module.def("adam", [](const py::list& tuples, py::handle options, py::handle norm, int device,
                        std::uintptr_t stream) {
    const auto slots = adam::read_slots(tuples, device, true);
    const auto settings = adam::read_settings(options, norm, device);
    run(cuda::adam_step, Scratch<adam::Factors>(slots.size(), device), device, stream, slots, settings);
  });
  module.def("nearest_code",
             [](py::handle x, py::handle codebook, py::handle out, int device, std::uintptr_t stream) {
               const auto problem = nearest::read_problem(x, codebook, out, device);
               const Scratch<nearest::Match> scratch(cuda::nearest_code_scratch(problem), device);
               run(cuda::nearest_code, scratch, device, stream, problem);
             });
}
