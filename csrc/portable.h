// For arithmetic that the CPU and CUDA kernels share.
#pragma once

// Always inlined, so that each instruction set keeps its own copy.
#if defined(__CUDACC__)
#define MASKEDRL_PORTABLE __host__ __device__ __forceinline__
#else
#define MASKEDRL_PORTABLE inline __attribute__((always_inline))
#endif
