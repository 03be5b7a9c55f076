// Runs the CUDA kernels on the host, for `make kernel-test`. Each thread of a block is a real thread,
// and the blocks run one after another, so a static variable serves as shared memory.

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads, blocks)
#define __shared__ static

struct alignas(16) float4 {
    float x, y, z, w;
};

static thread_local struct {
    unsigned x;
} threadIdx, blockIdx;

using std::min;

static thread_local int awaits;
static void count_await() { awaits++; }

static void __syncthreads();
static float __shfl_xor_sync(unsigned lanes, float value, int gap);

#include "../../src/ops/cuda/kernels.cu"

struct Barrier {
    pthread_barrier_t inner;
    explicit Barrier(unsigned threads = WARP) { pthread_barrier_init(&inner, nullptr, threads); }
    void wait() { pthread_barrier_wait(&inner); }
};

static Barrier in_block(THREADS), in_warp[WARPS], between_blocks(THREADS), with_caller(THREADS + 1);

static void __syncthreads() { in_block.wait(); }

static void __syncwarp() { in_warp[threadIdx.x / WARP].wait(); }

static float __shfl_xor_sync(unsigned, float value, int gap) {
    // Two buffers in turn, so that one barrier is enough.
    static float offered[2][THREADS];
    static thread_local int turn;
    offered[turn ^= 1][threadIdx.x] = value;
    __syncwarp();
    return offered[turn][threadIdx.x ^ gap];
}

static void run(unsigned blocks, std::function<void()> body) {
    static std::pair<unsigned, std::function<void()>> job;
    [[maybe_unused]] static const bool started = [] {
        for (unsigned thread = 0; thread < THREADS; thread++) {
            std::thread([thread] {
                for (threadIdx.x = thread;; with_caller.wait()) {
                    with_caller.wait();
                    for (blockIdx.x = 0; blockIdx.x < job.first; blockIdx.x++) {
                        job.second();
                        assert(std::exchange(awaits, 0) == 1);
                        between_blocks.wait();
                    }
                }
            }).detach();
        }
        return true;
    }();
    job = {blocks, std::move(body)};
    with_caller.wait();
    with_caller.wait();
}

// Every parameter must take 64 bits, or this does not compile.
template <class... Parameters, size_t... At>
static void call(void (*kernel)(Parameters...), const uint64_t* words, std::index_sequence<At...>) {
    kernel(std::bit_cast<Parameters>(words[At])...);
}

template <class... Parameters>
static bool launch_one(void (*kernel)(Parameters...), unsigned blocks, const uint64_t* words, size_t count) {
    if (count != sizeof...(Parameters)) return false;
    run(blocks, [=] { call(kernel, words, std::index_sequence_for<Parameters...>()); });
    return true;
}

// False for a launch that a GPU would refuse. One caller at a time.
extern "C" bool launch(const char* name, unsigned blocks, unsigned threads, const uint64_t* words, size_t count) {
    if (threads != THREADS || blocks == 0) return false;
#define TRY(kernel) \
    if (std::string_view(name) == #kernel) return launch_one(kernel, blocks, words, count);
    TRY(gather) TRY(normalise) TRY(few_rows) TRY(finish) TRY(rotate) TRY(attend) TRY(argmax)
    return false;
}
