// Every kernel is a template over one of these tags, and its source is compiled once for each.
#pragma once

#include <string>
#include <vector>

namespace maskedrl::cpu {

struct Baseline {};  // SSE2 on x86-64, NEON on arm64
struct Avx2 {};
struct Avx512 {};

#if defined(__AVX512F__)
using Target = Avx512;
#elif defined(__AVX2__)
using Target = Avx2;
#else
using Target = Baseline;
#endif

// What this CPU can run, slowest first.
inline std::vector<std::string> instruction_sets() {
#if defined(__x86_64__)
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")))
    return {"sse2"};
  if (!(__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")))
    return {"sse2", "avx2"};
  return {"sse2", "avx2", "avx512"};
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {"generic"};
#endif
}

inline int active_instruction_set = 0;  // an index into instruction_sets()

template <class Kernel>
auto dispatch(Kernel&& kernel) {
#if defined(__x86_64__)
  if (active_instruction_set == 2) return kernel(Avx512{});
  if (active_instruction_set == 1) return kernel(Avx2{});
#endif
  return kernel(Baseline{});
}

}  // namespace maskedrl::cpu
