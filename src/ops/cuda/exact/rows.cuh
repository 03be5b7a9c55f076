// Row-wise kernels: norms, rotary positions, scaling and gates.

#pragma once

#include "math.cuh"

struct Spread {
    float mean, scale;
};

// The sum of the squares of `x - mean`. Each half-warp reduces one row.
__device__ inline float squares_of(const float* x, int width, float mean) {
    float squares = 0;
#pragma unroll 16
    for (int k = threadIdx.x % LANES; k < width; k += LANES) squares = fmaf(x[k] - mean, x[k] - mean, squares);
    return lanes_sum(squares);
}

// Mean and scale as in `ops/cpu/norm.rs`. Each half-warp reduces one row; two may be given the same row.
__device__ inline Spread spread_of(const float* x, int width, bool centres, float epsilon) {
    float total = 0;
#pragma unroll 16
    for (int k = threadIdx.x % LANES; k < (centres ? width : 0); k += LANES) total = total + x[k];
    const float mean = lanes_sum(total) / float(width);
    return {mean, 1.0f / sqrtf(squares_of(x, width, mean) / float(width) + epsilon)};
}

// As `normalise`.
KERNEL exact_normalise(float* out, const float* x, const float* weight, const float* bias, Int width, double epsilon) {
    await_earlier_kernels();
    x += blockIdx.x * width;
    const Spread spread = spread_of(x, width, bias, epsilon);
    for (int k = threadIdx.x; k < width; k += THREADS) {
        const float unit = (x[k] - spread.mean) * spread.scale;
        out[blockIdx.x * width + k] = bias ? fmaf(unit, weight[k], bias[k]) : unit * weight[k];
    }
}

// As `rotate`, with half a warp for each head. `value_gains` may be null.
KERNEL exact_rotate(float* out, const float* qkv, const float* angles, const float* query_gains, const float* key_gains,
                    Int heads, Int kv_heads, Int head_size, double epsilon, const float* value_gains) {
    await_earlier_kernels();
    const int all_heads = heads + 2 * kv_heads, half = head_size / 2;
    angles += blockIdx.x * head_size;
    for (int first = 0; first < all_heads; first += THREADS / LANES) {
        const int head = first + threadIdx.x / LANES;
        const Int at = (Int(blockIdx.x) * all_heads + min(head, all_heads - 1)) * head_size;
        const float scale = query_gains ? spread_of(qkv + at, head_size, false, epsilon).scale : 0;
        const bool turns = head < heads + kv_heads;
        const float* gains = !turns ? value_gains : head < heads ? query_gains : key_gains;
        for (int k = threadIdx.x % LANES; k < (head < all_heads ? half : 0); k += LANES) {
            const float x = gains ? qkv[at + k] * scale * gains[k] : qkv[at + k];
            const float y = gains ? qkv[at + half + k] * scale * gains[half + k] : qkv[at + half + k];
            out[at + k] = turns ? x * angles[k] - y * angles[half + k] : x;
            out[at + half + k] = turns ? y * angles[k] + x * angles[half + k] : y;
        }
    }
}

// A thread for each of `count` values: x × scale + onto. `onto` may be null.
KERNEL add_scaled(float* out, const float* x, const float* onto, double scale, Int count) {
    await_earlier_kernels();
    const Int at = Int(blockIdx.x) * THREADS + threadIdx.x;
    if (at < count) out[at] = onto ? x[at] * float(scale) + onto[at] : x[at] * float(scale);
}

// A thread for each of `count` values: x × the sigmoid or the GELU of its gate. Each gate serves `served` values.
KERNEL apply_gates(float* out, const float* x, const float* gates, Int served, Int is_gelu, Int count) {
    await_earlier_kernels();
    const Int at = Int(blockIdx.x) * THREADS + threadIdx.x;
    if (at < count) out[at] = x[at] * (is_gelu ? exact_gelu(gates[at / served]) : exact_sigmoid(gates[at / served]));
}
