// The only code that speaks to the CUDA runtime. The tests put an emulation in its place, around the same
// kernels.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace maskedrl::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Index blocks, int threads, Stream stream,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  check(blocks <= INT32_MAX ? cudaSetDevice(stream.device) : cudaErrorInvalidConfiguration);
  kernel<<<unsigned(blocks), threads, 0, static_cast<cudaStream_t>(stream.handle)>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace
}  // namespace maskedrl::cuda

#include "cuda/adam.cuh"
#include "cuda/nearest_code.cuh"
