// Runs the CUDA kernels on the host, for `make kernel-test`.
//
// Each thread of a block is a fibre that runs until it must wait, and the blocks run one after another, so
// a static variable serves as shared memory. The fibres go in ascending and descending order by turns,
// so a missing barrier shows. A copy that was started spoils its place at once and arrives only when it
// is waited for, so a missing wait shows too.

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads, blocks)
#define __shared__ static

struct alignas(16) float4 {
    float x, y, z, w;
};

static struct {
    unsigned x;
} threadIdx, blockIdx;

using std::max;
using std::min;

static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

struct Quad;
static void count_await();
static void __syncthreads();
static float __shfl_xor_sync(unsigned lanes, float value, int gap);
static void start_copy(Quad* to, const Quad* from);
static void end_group();
static void await_all_but(int groups);
template <int LEFT>
static void await_groups() {
    await_all_but(LEFT);
}

#include "../../src/ops/cuda/exact.cu"
#include "../../src/ops/cuda/kernels.cu"

struct Barrier {
    unsigned threads = WARP, arrived = 0, round = 0;
};

struct Copy {
    Quad* to;
    Quad value;
    int group;
};

static struct Fibre {
    void* place[5];
    // It waits while this is still at that round.
    Barrier* barrier;
    unsigned round;
    bool is_done;
    int awaits, shuffles, groups;
    std::vector<Copy> copies;
} fibres[THREADS];

static Barrier in_block{THREADS}, in_warp[WARPS];
static void* scheduler[5];
static std::function<void()> body;

// The compiler's own jumps make no system call, and the sanitizer leaves them alone.
#define SWITCHES __attribute__((noinline, no_sanitize("address", "undefined")))
SWITCHES static void jump(void** to) { __builtin_longjmp(to, 1); }
SWITCHES static void change(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}
SWITCHES static void enter(ucontext_t* context) {
    if (!__builtin_setjmp(scheduler)) setcontext(context);
}

static Fibre& own() { return fibres[threadIdx.x]; }

static void wait_at(Barrier& barrier) {
    own().barrier = &barrier;
    own().round = barrier.round;
    if (++barrier.arrived == barrier.threads) barrier.arrived = 0, barrier.round++;
    change(own().place, scheduler);
}

static void count_await() { own().awaits++; }

static void __syncthreads() { wait_at(in_block); }

static float __shfl_xor_sync(unsigned, float value, int gap) {
    // Two buffers in turn, so that one barrier is enough.
    static float offered[2][THREADS];
    float* turn = offered[own().shuffles++ % 2];
    turn[threadIdx.x] = value;
    wait_at(in_warp[threadIdx.x / WARP]);
    return turn[threadIdx.x ^ gap];
}

static void start_copy(Quad* to, const Quad* from) {
    own().copies.push_back({to, *from, own().groups});
    *to = {{NAN, NAN, NAN, NAN}};
}

static void end_group() { own().groups++; }

static void await_all_but(int groups) {
    std::erase_if(own().copies, [=](const Copy& copy) {
        if (copy.group >= own().groups - groups) return false;
        *copy.to = copy.value;
        return true;
    });
}

static void serve() {
    for (;;) {
        own().is_done = true;
        change(own().place, scheduler);
        body();
        assert(own().awaits == 1 && own().copies.empty());
    }
}

static bool start_fibres() {
    alignas(64) static char stacks[THREADS][64 << 10];
    for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
        makecontext(&context, serve, 0);
        enter(&context);
    }
    return true;
}

static void run_block() {
    static bool descends;
    descends = !descends;
    for (Fibre& fibre : fibres) fibre.barrier = nullptr, fibre.is_done = false, fibre.awaits = fibre.shuffles = 0;
    for (unsigned left = THREADS; left > 0;) {
        bool has_moved = false;
        for (unsigned turn = 0; turn < THREADS; turn++) {
            threadIdx.x = descends ? THREADS - 1 - turn : turn;
            if (own().is_done || (own().barrier && own().barrier->round == own().round)) continue;
            change(scheduler, own().place);
            has_moved = true;
            left -= own().is_done;
        }
        assert(has_moved && "some threads wait at a barrier that others never reach");
    }
}

// Every parameter must take 64 bits, or this does not compile.
template <class... Parameters, size_t... At>
static void call(void (*kernel)(Parameters...), const uint64_t* words, std::index_sequence<At...>) {
    kernel(std::bit_cast<Parameters>(words[At])...);
}

template <class... Parameters>
static bool launch_one(void (*kernel)(Parameters...), unsigned blocks, const uint64_t* words, size_t count) {
    if (count != sizeof...(Parameters)) return false;
    body = [=] { call(kernel, words, std::index_sequence_for<Parameters...>()); };
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block();
    return true;
}

// False for a launch that a GPU would refuse. One caller at a time.
extern "C" bool launch(const char* name, unsigned blocks, unsigned threads, const uint64_t* words, size_t count) {
    static const bool has_fibres = start_fibres();
    if (!has_fibres || threads != THREADS || blocks == 0) return false;
#define TRY(kernel) \
    if (std::string_view(name) == #kernel) return launch_one(kernel, blocks, words, count);
    TRY(gather) TRY(normalise) TRY(few_rows) TRY(finish) TRY(rotate) TRY(attend) TRY(argmax)
    TRY(embed) TRY(product_8x8) TRY(product_32x32) TRY(product_128x64) TRY(adapt)
    TRY(exact_normalise) TRY(exact_rotate) TRY(add_scaled) TRY(score) TRY(mix)
    TRY(apply_gates) TRY(convolve) TRY(delta_rule)
    return false;
}
