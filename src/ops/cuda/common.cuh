// Definitions shared by the tuned and the exact CUDA kernels. `launch.rs` has their launch sizes.
//
// Every parameter takes 64 bits, so a launch is a list of words. Matrices are packed and row-major.
// Blocks have whole warps, and every thread reaches each barrier and shuffle that its neighbours do.

#pragma once

typedef long long Int;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr unsigned NONE = 0xffffffff;

// These and the numbers of `Then` must equal those in `launch.rs`.
constexpr int THREADS = 256;
constexpr int FEW_ROWS = 8;
constexpr int HELD = 8;
constexpr int LARGEST_HEAD = 256;
constexpr int BLOCK_SIZE = 16;
enum Then { KEEP = 0, GELU = 1, GATE = 2, ADD = 3, ERF_GELU = 4, GELU_GATE = 5, ERF_GELU_GATE = 6 };

constexpr int WARPS = THREADS / WARP;

// Three blocks per multiprocessor leave each thread 80 registers, and two blocks leave 128.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 3) void
#define LARGE_KERNEL extern "C" __global__ __launch_bounds__(THREADS, 2) void

// From compute capability 9.0, a kernel may start while earlier kernels still run. Each thread must
// call this once, before it touches anything that a kernel writes and before it returns. Restricted
// pointers and read-only loads are banned, because the compiler could move them above this call.
__device__ inline void await_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;\n\tgriddepcontrol.wait;" ::: "memory");
#elif !defined(__CUDACC__)
    count_await();
#endif
}

__device__ inline float warp_max(float x) {
    for (int gap = WARP / 2; gap > 0; gap /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, gap));
    return x;
}
