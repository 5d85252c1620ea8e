// A tensor's description through DLPack's C exchange table: a stable ABI, unlike torch's own, and far cheaper
// than Python attributes.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace maskedrl::dlpack {

namespace py = pybind11;

constexpr int kCpu = 1, kCuda = 2;
constexpr int kInt = 0, kFloat = 2, kBool = 6;

// DLTensor and DLPackExchangeAPI, as version 1 of the standard lays them out.
struct Tensor {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major, minor;
  void *previous, *allocator, *to_managed, *from_managed;
  int (*describe)(void* object, Tensor* out);
};

inline PyTypeObject* tensor_type = nullptr;
inline const Exchange* exchange = nullptr;

// Called as a module loads, so that an unsuitable torch shows as a back end that is missing.
inline void connect() {
  const py::handle type = py::object(py::module_::import("torch").attr("Tensor")).release();
  tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  exchange = py::capsule(type.attr("__dlpack_c_exchange_api__"));
  if (exchange->major != 1 || !exchange->describe)
    throw py::import_error("torch lacks version 1 of DLPack's exchange table");
}

// The result borrows from `tensor`.
inline Tensor describe(py::handle tensor) {
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::type_error("expected a tensor");
  Tensor result;
  if (exchange->describe(tensor.ptr(), &result) != 0) throw py::error_already_set();
  return result;
}

}  // namespace maskedrl::dlpack
