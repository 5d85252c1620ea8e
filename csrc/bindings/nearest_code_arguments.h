// Checks the tensors of a nearest-code search, for either device.
#pragma once

#include "../nearest_code.h"
#include "bindings/tensor.h"

namespace maskedrl::nearest {

// (..., D) and (K, D), or (G, N, D) and (G, K, D).
inline Problem read_problem(py::handle x_tensor, py::handle codebook, py::handle out, int gpu) {
  const auto x = flat_view<const float>(x_tensor, "x", gpu);
  const auto codes = flat_view<const float>(codebook, "codebook", gpu);
  const auto index = flat_view<Index>(out, "out", gpu);
  const dlpack::Tensor rows = dlpack::describe(x_tensor), book = dlpack::describe(codebook);
  require(book.ndim == 2 ? rows.ndim > 0 : book.ndim == 3 && rows.ndim == 3 && book.shape[0] == rows.shape[0],
          "codebook", "does not match x");
  const Index G = book.ndim == 3 ? book.shape[0] : 1, K = book.shape[book.ndim - 2],
              D = book.shape[book.ndim - 1];
  require(D == rows.shape[rows.ndim - 1], "codebook", "does not match x");
  require(0 < K && K <= 1 << 30 && D > 0, "codebook",
          "must have from 1 to 2^30 codes, of one coordinate or more");
  require(index.size[0] * D == x.size[0], "out", "does not match x");
  return {x.data, codes.data, index.data, G, G ? index.size[0] / G : 0, K, D};
}

}  // namespace maskedrl::nearest
