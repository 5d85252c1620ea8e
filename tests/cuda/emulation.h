// Runs CUDA kernels on the host: an OS thread for each thread of a block, and the blocks one after another.
#pragma once

#include <pthread.h>

#include <thread>
#include <vector>

#include "cuda/kernels.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __shared__ static

struct Coordinate {
  unsigned x;
};
inline thread_local Coordinate threadIdx, blockIdx;

// ThreadSanitizer knows these barriers exactly, and threads that wait at them sleep.
inline pthread_barrier_t within_block, between_blocks;
inline void __syncthreads() { pthread_barrier_wait(&within_block); }

namespace maskedrl::cuda {

template <class Kernel, class... Arguments>
void launch(Kernel kernel, Index blocks, int threads, Stream, const Arguments&... arguments) {
  for (auto* barrier : {&within_block, &between_blocks}) pthread_barrier_init(barrier, nullptr, threads);
  std::vector<std::thread> pool;
  for (int thread = 0; blocks > 0 && thread < threads; ++thread)
    pool.emplace_back([&, thread] {
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        kernel(arguments...);
        pthread_barrier_wait(&between_blocks);
      }
    });
  for (std::thread& thread : pool) thread.join();
  for (auto* barrier : {&within_block, &between_blocks}) pthread_barrier_destroy(barrier);
}

}  // namespace maskedrl::cuda
