// Between packed values and a contiguous dense weight: (O, C, T), or (C, O, T) if transposed.
#pragma once

#include "cpu/packed.h"

namespace maskedrl::cpu {

// dense = base + values in their places; base may be null.
template <class Isa, class T>
void expand(Isa, const Packed& weight, bool transposed, const T* values, const T* base, T* dense,
            int threads);

// values = the owned entries of dense, then zeros.
template <class Isa, class T>
void gather(Isa, const Packed& weight, bool transposed, const T* dense, T* values, int threads);

// The words of a contiguous (O, C, T) mask. Returns how many bits are set.
template <class Isa>
Index pack_bits(Isa, const View<const bool, 3>& mask, Word* bits, int threads);

}  // namespace maskedrl::cpu
