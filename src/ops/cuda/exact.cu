// The exact CUDA kernels: the CPU's operations in the CPU's order, and so its bits.
//
// They must be compiled with contraction off. `fmaf` stands wherever the CPU fuses, and nothing else may.

#include "exact/attention.cuh"
#include "exact/product.cuh"
#include "exact/rows.cuh"
