// A tensor's description through DLPack's C exchange table: a stable ABI, and far cheaper than Python
// attributes.
#pragma once

#include "bindings/tensor.h"

namespace maskedrl::dlpack {

constexpr int kCpu = 1, kCuda = 2;
constexpr int kInt = 0, kFloat = 2;

// DLTensor and DLPackExchangeAPI, as version 1 of the standard lays them out.
struct Tensor {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major, minor;
  void *previous, *allocator, *to_managed, *from_managed;
  int (*describe)(void* object, Tensor* out);
};

// The result borrows from `tensor`.
inline Tensor describe(py::handle tensor, const char* name) {
  static const py::handle type = py::object(py::module_::import("torch").attr("Tensor")).release();
  static const Exchange* exchange = py::capsule(type.attr("__dlpack_c_exchange_api__"));
  require(exchange->major == 1 && exchange->describe, "this torch",
          "lacks version 1 of DLPack's exchange table");
  require(PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())), name,
          "must be a tensor");
  Tensor result;
  if (exchange->describe(tensor.ptr(), &result) != 0) throw py::error_already_set();
  return result;
}

// The entries of a contiguous tensor of any shape, on the CPU or, if `gpu` is not negative, on that CUDA
// device.
template <class T>
View<T, 1> flat_view(py::handle tensor, const char* name, int gpu) {
  if (tensor.is_none()) return {};
  const Tensor t = describe(tensor, name);
  require(t.code == (std::is_floating_point_v<T> ? kFloat : kInt) && t.bits == 8 * sizeof(T), name,
          "has the wrong dtype");
  require(gpu < 0 ? t.device_type == kCpu : t.device_type == kCuda && t.device_id == gpu, name,
          "is on the wrong device");
  Index count = 1;
  bool contiguous = true;
  for (int d = t.ndim - 1; d >= 0; count *= t.shape[d--])
    contiguous &= t.shape[d] == 1 || t.strides[d] == count;
  if (count == 0) return {};
  require(contiguous, name, "must be contiguous");
  require(t.data, name, "has no storage");
  return {reinterpret_cast<T*>(static_cast<char*>(t.data) + t.byte_offset), {count}, {1}};
}

}  // namespace maskedrl::dlpack
