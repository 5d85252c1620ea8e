// The one way from a torch.Tensor to a View. `gpu` is the CUDA device that a tensor must be on, or kNoGpu.
#pragma once

#include <string>
#include <type_traits>

#include "bindings/dlpack.h"
#include "view.h"

namespace maskedrl {

namespace py = pybind11;

constexpr int kNoGpu = -1;

inline void require(bool holds, const char* subject, const char* complaint) {
  if (!holds) throw py::value_error(std::string(subject) + " " + complaint);
}

template <class T>
bool holds(const dlpack::Tensor& t) {
  const int code = std::is_floating_point_v<T>           ? dlpack::kFloat
                   : std::is_same_v<const T, const bool> ? dlpack::kBool
                                                         : dlpack::kInt;
  return t.code == code && t.bits == 8 * sizeof(T);
}

// The first of `count` entries, or null if there are none.
template <class T>
T* checked_data(const dlpack::Tensor& t, Index count, const char* name, int gpu) {
  require(holds<T>(t), name, "has the wrong dtype");
  require(
      gpu == kNoGpu ? t.device_type == dlpack::kCpu : t.device_type == dlpack::kCuda && t.device_id == gpu,
      name, "is on the wrong device");
  require(t.data || count == 0, name, "has no storage");
  return count ? reinterpret_cast<T*>(static_cast<char*>(t.data) + t.byte_offset) : nullptr;
}

// None gives a null view.
template <class T, int Rank>
View<T, Rank> view(py::handle tensor, const char* name, int gpu = kNoGpu) {
  View<T, Rank> result;
  if (tensor.is_none()) return result;
  const dlpack::Tensor t = dlpack::describe(tensor);
  require(t.ndim == Rank, name, "has the wrong number of dimensions");
  for (int d = 0; d < Rank; ++d) result.size[d] = t.shape[d], result.stride[d] = t.strides[d];
  result.data = checked_data<T>(t, result.numel(), name, gpu);
  return result;
}

template <class T, int Rank>
View<T, Rank> contiguous_view(py::handle tensor, const char* name, int gpu = kNoGpu) {
  const auto result = view<T, Rank>(tensor, name, gpu);
  require(result.contiguous(), name, "must be contiguous");
  return result;
}

// The entries of a contiguous tensor of any shape.
template <class T>
View<T, 1> flat_view(py::handle tensor, const char* name, int gpu = kNoGpu) {
  if (tensor.is_none()) return {};
  const dlpack::Tensor t = dlpack::describe(tensor);
  Index count = 1;
  bool contiguous = true;
  for (int d = t.ndim - 1; d >= 0; count *= t.shape[d--])
    contiguous &= t.shape[d] == 1 || t.strides[d] == count;
  require(contiguous || count == 0, name, "must be contiguous");
  return {checked_data<T>(t, count, name, gpu), {count}, {1}};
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
