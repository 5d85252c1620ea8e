// The one way from a torch.Tensor to a View. It reads Python attributes, so nothing depends on torch's ABI.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>

#include "view.h"

namespace maskedrl {

namespace py = pybind11;

enum class Device { cpu, cuda };

inline void require(bool holds, const char* subject, const char* complaint) {
  if (!holds) throw py::value_error(std::string(subject) + " " + complaint);
}

// Python objects made once and never freed, since the interpreter may be gone before static destructors run.
struct Torch {
  static py::handle name(const char* text) { return PyUnicode_InternFromString(text); }
  static py::handle dtype(const char* text) {
    return py::object(py::module_::import("torch").attr(text)).release();
  }
  static const Torch& get() {
    static const Torch torch;
    return torch;
  }

  py::handle dtype_of = name("dtype"), is_cpu = name("is_cpu"), is_cuda = name("is_cuda"),
             shape = name("shape"), stride = name("stride"), data_ptr = name("data_ptr");
  py::handle float32 = dtype("float32"), float64 = dtype("float64"), int64 = dtype("int64"),
             boolean = dtype("bool");
};

template <class T>
bool holds(py::handle tensor) {
  using Element = std::remove_const_t<T>;
  const Torch& torch = Torch::get();
  const py::object dtype = py::getattr(tensor, torch.dtype_of);
  if constexpr (std::is_same_v<Element, float>) return dtype.is(torch.float32);
  if constexpr (std::is_same_v<Element, double>) return dtype.is(torch.float64);
  if constexpr (std::is_same_v<Element, bool>) return dtype.is(torch.boolean);
  return std::is_integral_v<Element> && sizeof(Element) == 8 && dtype.is(torch.int64);
}

// None gives a null view.
template <class T, int Rank>
View<T, Rank> view(py::handle tensor, const char* name, Device device = Device::cpu) {
  View<T, Rank> result;
  if (tensor.is_none()) return result;
  const Torch& torch = Torch::get();
  const auto call = [&](py::handle method) {
    PyObject* value = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
    if (!value) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(value);
  };
  require(holds<T>(tensor), name, "has the wrong dtype");
  require(py::getattr(tensor, device == Device::cpu ? torch.is_cpu : torch.is_cuda).ptr() == Py_True, name,
          "is on the wrong device");
  const py::tuple shape = py::getattr(tensor, torch.shape), stride = call(torch.stride);
  require(shape.size() == Rank, name, "has the wrong number of dimensions");
  for (int d = 0; d < Rank; ++d) {
    result.size[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), d));
    result.stride[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), d));
  }
  if (result.numel() == 0) return result;
  result.data = static_cast<T*>(PyLong_AsVoidPtr(call(torch.data_ptr).ptr()));
  require(result.data, name, "has no storage");
  return result;
}

template <class T, int Rank>
View<T, Rank> contiguous_view(py::handle tensor, const char* name, Device device = Device::cpu) {
  const auto result = view<T, Rank>(tensor, name, device);
  require(result.contiguous(), name, "must be contiguous");
  return result;
}

// `size` contiguous elements, or null for None or an empty tensor.
template <class T>
T* optional_vector(py::handle tensor, const char* name, Index size) {
  const auto result = contiguous_view<T, 1>(tensor, name);
  require(!result || result.size[0] == size, name, "has the wrong length");
  return result.data;
}

template <class A, class B, int Rank>
bool same_shape(const View<A, Rank>& a, const View<B, Rank>& b) {
  for (int d = 0; d < Rank; ++d)
    if (a.size[d] != b.size[d]) return false;
  return true;
}

}  // namespace maskedrl
