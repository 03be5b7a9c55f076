// Asynchronous copies into shared memory, so that a chain of sums never waits for a load.

#pragma once

#include "../common.cuh"

struct alignas(16) Quad {
    float at[4];
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
__device__ inline void start_copy(Quad* to, const Quad* from) {
    const unsigned address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}
// Commits this thread's copies since the last commit as one group.
__device__ inline void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all of this thread's groups but the last LEFT.
template <int LEFT>
__device__ inline void await_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
}
#elif defined(__CUDACC__)
__device__ inline void start_copy(Quad* to, const Quad* from) { *to = *from; }
__device__ inline void end_group() {}
template <int LEFT>
__device__ inline void await_groups() {}
#endif

// Runs `count` steps through a ring of STAGES buffers. `fetch(step, place)` starts a step's copies into
// buffer `place`, `prepare` may change what this thread copied, and `use` may read what any thread copied.
template <int STAGES, class Fetch, class Prepare, class Use>
__device__ inline void pipeline(int count, Fetch fetch, Prepare prepare, Use use) {
    for (int step = 0; step < STAGES - 1; step++) {
        if (step < count) fetch(step, step);
        end_group();
    }
    for (int step = 0, place = 0, spare = STAGES - 1; step < count; step++) {
        await_groups<STAGES - 2>();
        prepare(step, place);
        // The barrier also guarantees that every thread has finished with the spare buffer.
        __syncthreads();
        if (step + STAGES - 1 < count) fetch(step + STAGES - 1, spare);
        end_group();
        use(step, place);
        spare = place;
        place = place + 1 == STAGES ? 0 : place + 1;
    }
}
