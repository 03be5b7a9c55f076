// The sums and functions of `ops/cpu/simd.rs`, operation for operation.

#pragma once

#include "../common.cuh"

// The CPU's vector is half a warp.
constexpr int LANES = 16;

// Gives all 16 lanes their sum, added in the CPU's tree order.
__device__ inline float lanes_sum(float x) {
    for (int gap = LANES / 2; gap > 0; gap /= 2) x = x + __shfl_xor_sync(ALL_LANES, x, gap);
    return x;
}

__device__ inline float exact_exp(float x) {
    constexpr float ROUND = 12582912.0f + 127.0f, LOG2_E = 1.44269504088896340736f;
    constexpr float LN_2 = 0.69314718055994530942f, LN_2_LOW = float(0.69314718055994530942 - double(LN_2));
    x = 88.0f < x ? 88.0f : x;
    const float rounded = fmaf(x, LOG2_E, ROUND), n = rounded - ROUND;
    const float r = fmaf(n, -LN_2_LOW, fmaf(n, -LN_2, x));
    float series = fmaf(1.0f / 5040, r, 1.0f / 720);
    series = fmaf(fmaf(fmaf(series, r, 1.0f / 120), r, 1.0f / 24), r, 1.0f / 6);
    series = fmaf(fmaf(fmaf(series, r, 0.5f), r, 1.0f), r, 1.0f);
    const float y = series * __uint_as_float(__float_as_uint(rounded) << 23);
    return x < -80.0f ? 0.0f : y;
}

// x / (1 + exp(power))
__device__ inline float logistic_times(float x, float power) {
    return x / (1.0f + exact_exp(60.0f < power ? 60.0f : power));
}

__device__ inline float exact_silu(float x) { return logistic_times(x, 0.0f - x); }

__device__ inline float exact_sigmoid(float x) { return logistic_times(1.0f, 0.0f - x); }

__device__ inline float exact_softplus(float x) {
    const float u = exact_exp(0.0f - fabsf(x)), z = u / (2.0f + u);
    float series = 2.0f / 15;
#pragma unroll
    for (int odd = 13; odd > 0; odd -= 2) series = fmaf(series, z * z, 2.0f / odd);
    return fmaf(series, z, 0.0f < x ? x : 0.0f);
}

__device__ inline float exact_gelu(float x) {
    constexpr float LINEAR = -1.12837916709551257390f * 1.41421356237309504880f, CUBIC = 0.044715f * LINEAR;
    return logistic_times(x, x * fmaf(x * x, CUBIC, LINEAR));
}

__device__ inline float exact_erf_gelu(float x) {
    constexpr float SLOPE = 0.3275911f * 0.70710678118654752440f;
    const float size = fabsf(x), t = 1.0f / fmaf(size, SLOPE, 1.0f);
    float series = fmaf(-0.5f * 1.0614054f, t, -0.5f * -1.4531521f);
    series = fmaf(fmaf(series, t, -0.5f * 1.4214138f), t, -0.5f * -0.28449672f);
    series = fmaf(series, t, -0.5f * 0.2548296f);
    return (0.0f < x ? x : 0.0f) + series * (t * size) * exact_exp(x * x * -0.5f);
}
