// Checks the tensors of a nearest-code search, for either device.
#pragma once

#include "../nearest_code.h"
#include "bindings/tensor.h"

namespace maskedrl::nearest {

inline Problem read_problem(py::handle x_tensor, py::handle codebook, py::handle out, int gpu) {
  const auto x = contiguous_view<const float, 3>(x_tensor, "x", gpu);
  const auto codes = contiguous_view<const float, 3>(codebook, "codebook", gpu);
  const auto index = contiguous_view<Index, 2>(out, "out", gpu);
  const auto [G, N, D] = x.size;
  const Index K = codes.size[1];
  require(codes.size[0] == G && codes.size[2] == D, "codebook", "does not match x");
  require(0 < K && K <= 1 << 30 && D > 0, "codebook",
          "must have from 1 to 2^30 codes, of one coordinate or more");
  require(index.size[0] == G && index.size[1] == N, "out", "does not match x");
  return {x.data, codes.data, index.data, G, N, K, D};
}

}  // namespace maskedrl::nearest
