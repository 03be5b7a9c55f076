// The exact CUDA kernels: the CPU kernels' operations in the same order, so the results are bit-identical.
//
// Compile them with FMA contraction off. They call `fmaf` exactly where the CPU fuses, and nothing else may fuse.

#include "exact/attention.cuh"
#include "exact/product.cuh"
#include "exact/recurrence.cuh"
#include "exact/rows.cuh"
