// Products with weights. Each output is one chain of fused multiply-adds in input order, in one thread.

#pragma once

#include "math.cuh"
#include "staging.cuh"

// These must equal those in `exact/weights.rs`. Weights are [panel][quad of inputs][output], padded
// with zeros. A quad is 16 bytes: 4 FP32 weights or 8 16-bit weights.
enum Format { F32 = 0, BF16 = 1, F16 = 2 };
constexpr int PANEL = 8;
constexpr int INPUTS_STEP = 32;

__device__ constexpr int per_quad(int format) { return format == F32 ? 4 : 8; }

// The weight of `input`, from the word that holds it.
__device__ inline float widen(int format, float word, int input) {
    if (format == F32) return word;
    const unsigned bits = __float_as_uint(word);
    if (format == BF16) return __uint_as_float(input % 2 ? bits & 0xffff0000u : bits << 16);
    const unsigned short half = input % 2 ? bits >> 16 : bits;
#ifdef __CUDACC__
    asm("cvt.f32.f16 %0, %1;" : "=f"(word) : "h"(half));
    return word;
#else
    return std::bit_cast<_Float16>(half);
#endif
}

// A block for each row: out[row] = onto[row] + the weights of output ids[row]. `onto` may be null.
KERNEL embed(float* out, const Quad* weights, const unsigned* ids, const float* onto, Int width, Int format) {
    await_earlier_kernels();
    const int each = per_quad(format), quads = (int(width) + INPUTS_STEP - 1) / INPUTS_STEP * INPUTS_STEP / each;
    const unsigned id = ids[blockIdx.x];
    weights += Int(id / PANEL) * quads * PANEL + id % PANEL;
    for (int k = threadIdx.x; k < width; k += THREADS) {
        const float value = widen(format, weights[k / each * PANEL].at[k % each * 4 / each], k);
        const Int at = blockIdx.x * width + k;
        out[at] = onto ? onto[at] + value : value;
    }
}

// DOWN × ACROSS threads of a block each compute TALL × WIDE results, DEPTH inputs per step.
template <int DOWN_, int ACROSS_, int TALL_, int WIDE_, int DEPTH_, int STAGES_>
struct Tiling {
    static constexpr int DOWN = DOWN_, ACROSS = ACROSS_, TALL = TALL_, WIDE = WIDE_, DEPTH = DEPTH_, STAGES = STAGES_;
    static constexpr int ROWS = DOWN * TALL, COLUMNS = ACROSS * WIDE;
    struct Stage {
        Quad weights[DEPTH / 4][COLUMNS];
        // The spare quad puts neighbouring rows in different banks.
        Quad x[ROWS][DEPTH / 4 + 1];
    };
};

// `x` and `weights` point at this block's first row and column, and `rows` counts from that row.
template <class T, int FORMAT>
__device__ inline void accumulate(float (&sums)[T::TALL][T::WIDE], typename T::Stage* stages, const float* x,
                                  const Quad* weights, int rows, int inputs) {
    constexpr int EACH = per_quad(FORMAT), QUADS = T::DEPTH / EACH;
    constexpr int RUN = T::DEPTH < INPUTS_STEP ? T::DEPTH : INPUTS_STEP;
    const int padded = (inputs + INPUTS_STEP - 1) / INPUTS_STEP * INPUTS_STEP, quads = padded / EACH;
    const int steps = (padded + T::DEPTH - 1) / T::DEPTH, thread = threadIdx.x;

    const auto fetch_weights = [&](int step, int place) {
        static_assert(QUADS * T::COLUMNS <= THREADS);
        const int panel = thread / (QUADS * PANEL), quad = thread / PANEL % QUADS, lane = thread % PANEL;
        if (thread < QUADS * T::COLUMNS && step * QUADS + quad < quads) {
            const Quad* from = weights + (panel * quads + step * QUADS + quad) * PANEL + lane;
            start_copy(&stages[place].weights[quad][panel * PANEL + lane], from);
        }
    };
    for (int step = 0; step < min(T::STAGES - 1, steps); step++) fetch_weights(step, step);
    await_earlier_kernels();

    const auto fetch = [&](int step, int place) {
        if (step >= T::STAGES - 1) fetch_weights(step, place);
        for (int at = thread; at < min(rows, T::ROWS) * (T::DEPTH / 4); at += THREADS) {
            const int row = at / (T::DEPTH / 4), quad = at % (T::DEPTH / 4), k = step * T::DEPTH + 4 * quad;
            Quad* to = &stages[place].x[row][quad];
            if (inputs % 4 == 0 && k < inputs) {
                start_copy(to, reinterpret_cast<const Quad*>(x + row * inputs + k));
            } else {
                // Padded inputs multiply to -0.0, which changes no bit of any sum.
                for (int i = 0; i < 4; i++) to->at[i] = k + i < inputs ? x[row * inputs + k + i] : -0.0f;
            }
        }
    };
    const int down = thread / T::ACROSS, across = thread % T::ACROSS;
    const auto use = [&](int step, int place) {
        if (down >= min(rows, T::DOWN)) return;
        const typename T::Stage& stage = stages[place];
#pragma unroll 1
        for (int start = 0; start < min(T::DEPTH, padded - step * T::DEPTH); start += RUN) {
#pragma unroll
            for (int k = 0; k < RUN; k += 4) {
                float held[T::WIDE][4];
#pragma unroll
                for (int j = 0; j < T::WIDE; j++) {
                    const Quad quad = stage.weights[start / EACH + k / EACH][across + j * T::ACROSS];
#pragma unroll
                    for (int e = 0; e < 4; e++) held[j][e] = widen(FORMAT, quad.at[(k + e) % EACH * 4 / EACH], e);
                }
#pragma unroll
                for (int i = 0; i < T::TALL; i++) {
                    const Quad values = stage.x[down + i * T::DOWN][start / 4 + k / 4];
#pragma unroll
                    for (int e = 0; e < 4; e++) {
#pragma unroll
                        for (int j = 0; j < T::WIDE; j++) sums[i][j] = fmaf(values.at[e], held[j][e], sums[i][j]);
                    }
                }
            }
        }
    };
    pipeline<T::STAGES>(steps, fetch, [](int, int) {}, use);
}

// A linear layer's epilogue on its result `y`. `other` is the gate or the residual.
__device__ inline float activated(float y, float other, int then) {
    switch (then) {
        case GELU: return exact_gelu(y);
        case ERF_GELU: return exact_erf_gelu(y);
        case GATE: return y * exact_silu(other);
        case GELU_GATE: return y * exact_gelu(other);
        case ERF_GELU_GATE: return y * exact_erf_gelu(other);
        case ADD: return y + other;
        default: return y;
    }
}

// Blocks with the same weights are neighbours, so that all but the first find them in the cache.
// `bias`, the adapters' `update` and `second` may be null.
template <class T>
__device__ inline void multiply(float* out, const float* x, const Quad* weights, const float* bias, const float* update,
                                const float* second, int then, int format, int rows, int inputs, int outputs) {
    __shared__ typename T::Stage stages[T::STAGES];
    const int bands = (rows + T::ROWS - 1) / T::ROWS;
    const int first_row = blockIdx.x % bands * T::ROWS, first_column = blockIdx.x / bands * T::COLUMNS;
    x += Int(first_row) * inputs;
    weights += Int(first_column) * ((inputs + INPUTS_STEP - 1) / INPUTS_STEP * INPUTS_STEP / per_quad(format));
    float sums[T::TALL][T::WIDE] = {};
    if (format == F32) accumulate<T, F32>(sums, stages, x, weights, rows - first_row, inputs);
    if (format == BF16) accumulate<T, BF16>(sums, stages, x, weights, rows - first_row, inputs);
    if (format == F16) accumulate<T, F16>(sums, stages, x, weights, rows - first_row, inputs);
    if (threadIdx.x >= T::DOWN * T::ACROSS) return;
#pragma unroll
    for (int i = 0; i < T::TALL; i++) {
#pragma unroll
        for (int j = 0; j < T::WIDE; j++) {
            const int row = first_row + threadIdx.x / T::ACROSS + i * T::DOWN;
            const int column = first_column + threadIdx.x % T::ACROSS + j * T::ACROSS;
            if (row >= rows || column >= outputs) continue;
            const Int at = Int(row) * outputs + column;
            float y = sums[i][j];
            if (bias) y = y + bias[column];
            if (update) y = y + update[at];
            out[at] = activated(y, second ? second[at] : 0, then);
        }
    }
}

// Their rows and columns must equal those in `exact/product.rs`.
#define PRODUCT(kind, name, ...)                                                                             \
    kind name(float* out, const float* x, const Quad* weights, const float* bias, const float* update,       \
              const float* second, Int then, Int format, Int rows, Int inputs, Int outputs) {                \
        multiply<Tiling<__VA_ARGS__>>(out, x, weights, bias, update, second, then, format, rows, inputs, outputs); \
    }
// With only 8 outputs per block, every multiprocessor gets work. Most of a block's threads only fetch.
PRODUCT(KERNEL, product_8x8, 8, 8, 1, 1, 128, 5)
PRODUCT(KERNEL, product_32x32, 16, 16, 2, 2, 32, 5)
PRODUCT(LARGE_KERNEL, product_128x64, 16, 16, 8, 4, 16, 3)

// Must equal the constant in `exact/product.rs`.
constexpr int HIGHEST_RANK = 3072;

// One row's adapter: `down` as [rank, inputs], and after it `up` as [rank, outputs]. Its rank may be 0.
struct RowAdapter {
    unsigned address_low, address_high, rank;
};

// A block for each row: the row's LoRA update, as in `ops/cpu/low_rank.rs`.
KERNEL adapt(float* out, const float* x, const RowAdapter* adapters, Int inputs, Int outputs) {
    __shared__ float thin[HIGHEST_RANK];
    await_earlier_kernels();
    const RowAdapter own = adapters[blockIdx.x];
    const float* down = reinterpret_cast<const float*>(Int(own.address_high) << 32 | own.address_low);
    const int rank = own.rank, lane = threadIdx.x % LANES;
    for (int first = 0; first < rank; first += THREADS / LANES) {
        const int r = first + threadIdx.x / LANES;
        float sum = 0;
#pragma unroll 8
        for (int k = lane; k < (r < rank ? inputs : 0); k += LANES) {
            sum = fmaf(x[blockIdx.x * inputs + k], down[r * inputs + k], sum);
        }
        sum = lanes_sum(sum);
        if (r < rank && lane == 0) thin[r] = sum;
    }
    __syncthreads();
    for (int column = threadIdx.x; column < outputs; column += THREADS) {
        float sum = rank ? 0.0f : -0.0f;
#pragma unroll 8
        for (int r = 0; r < rank; r++) sum = fmaf(thin[r], down[rank * inputs + r * outputs + column], sum);
        out[blockIdx.x * outputs + column] = sum;
    }
}
