// The tuned CUDA kernels. `launch.rs` has their launch sizes.
//
// Every parameter takes 64 bits, so a launch is a list of words. Matrices are packed and row-major.
// Blocks have whole warps, and every thread reaches each barrier and shuffle that its neighbours do.

typedef long long Int;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr unsigned NONE = 0xffffffff;

// These and the numbers of `Then` must equal those in `launch.rs`.
constexpr int THREADS = 256;
constexpr int FEW_ROWS = 8;
constexpr int LARGEST_HEAD = 256;
constexpr int BLOCK_SIZE = 16;
enum Then { KEEP = 0, GELU = 1, GATE = 2, ADD = 3 };

constexpr int WARPS = THREADS / WARP;

// Three blocks a multiprocessor leave each thread 80 registers, which is just enough.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 3) void

__device__ inline float warp_sum(float x) {
    for (int gap = WARP / 2; gap > 0; gap /= 2) x += __shfl_xor_sync(ALL_LANES, x, gap);
    return x;
}

__device__ inline float warp_max(float x) {
    for (int gap = WARP / 2; gap > 0; gap /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, gap));
    return x;
}

// Every thread gets the sum.
__device__ inline float block_sum(float x) {
    __shared__ float parts[WARPS];
    x = warp_sum(x);
    if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = x;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < WARPS; warp++) total += parts[warp];
    __syncthreads();
    return total;
}

// What a linear layer does to a sum. `second` is the gate or the residual, and has the result's shape.
__device__ inline float finished(float y, const float* bias, const float* second, Int then, Int at, Int column) {
    if (bias) y += bias[column];
    if (then == GELU) return 0.5f * y * (1 + tanhf(0.7978845608f * (y + 0.044715f * y * y * y)));
    if (then == GATE) return y * second[at] / (1 + expf(-second[at]));
    return then == ADD ? y + second[at] : y;
}

// A block for each row: out[row] = table[ids[row]] + onto[row]. `onto` may be null.
KERNEL gather(float* out, const float* table, const unsigned* ids, const float* onto, Int width) {
    const Int from = ids[blockIdx.x] * width, to = blockIdx.x * width;
    for (Int k = threadIdx.x; k < width; k += THREADS) {
        out[to + k] = table[from + k] + (onto ? onto[to + k] : 0);
    }
}

// A block for each row. With a bias it is a layer norm, and without one an RMS norm.
KERNEL normalise(float* out, const float* x, const float* weight, const float* bias, Int width, double epsilon) {
    x += blockIdx.x * width;
    out += blockIdx.x * width;
    float mean = 0, squares = 0;
    if (bias) {
        for (Int k = threadIdx.x; k < width; k += THREADS) mean += x[k];
        mean = block_sum(mean) / width;
    }
    for (Int k = threadIdx.x; k < width; k += THREADS) squares += (x[k] - mean) * (x[k] - mean);
    const float scale = 1 / sqrtf(block_sum(squares) / width + float(epsilon));
    for (Int k = threadIdx.x; k < width; k += THREADS) {
        out[k] = (x[k] - mean) * scale * weight[k] + (bias ? bias[k] : 0);
    }
}

// A warp for each output, which reads its weights once for up to FEW_ROWS rows.
// `weights` is [outputs, inputs].
KERNEL few_rows(float* __restrict__ out, const float* __restrict__ x, const float* __restrict__ weights,
                const float* bias, const float* second, Int then, Int rows, Int inputs, Int outputs) {
    const Int column = Int(blockIdx.x) * WARPS + threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    if (column >= outputs) return;
    weights += column * inputs;
    float sums[FEW_ROWS] = {};
    // 16-byte loads, if every row is aligned for them.
    const Int wide = inputs % 4 == 0 ? inputs : 0;
#pragma unroll 2
    for (Int k = 4 * lane; k < wide; k += 4 * WARP) {
        const float4 w = *reinterpret_cast<const float4*>(weights + k);
#pragma unroll
        for (int row = 0; row < FEW_ROWS; row++) {
            if (row < rows) {
                const float4 v = *reinterpret_cast<const float4*>(x + row * inputs + k);
                sums[row] += v.x * w.x + v.y * w.y + v.z * w.z + v.w * w.w;
            }
        }
    }
    for (Int k = wide + lane; k < inputs; k += WARP) {
#pragma unroll
        for (int row = 0; row < FEW_ROWS; row++) {
            if (row < rows) sums[row] += x[row * inputs + k] * weights[k];
        }
    }
    float mine = 0;
#pragma unroll
    for (int row = 0; row < FEW_ROWS; row++) {
        if (row < rows) {
            const float total = warp_sum(sums[row]);
            if (row == lane) mine = total;
        }
    }
    const Int at = lane * outputs + column;
    if (lane < rows) out[at] = finished(mine, bias, second, then, at, column);
}

// A thread for each of the `count` sums that cuBLAS left in `out`.
KERNEL finish(float* out, const float* bias, const float* second, Int then, Int outputs, Int count) {
    const Int at = Int(blockIdx.x) * THREADS + threadIdx.x;
    if (at < count) out[at] = finished(out[at], bias, second, then, at, at % outputs);
}

// A block for each row, and a warp for each head in turn: queries, keys, then values, which are only
// copied. A row of `angles` is cosines, then sines. The gains of the heads' RMS norms may be null.
KERNEL rotate(float* out, const float* qkv, const float* angles, const float* query_gains, const float* key_gains,
              Int heads, Int kv_heads, Int head_size, double epsilon) {
    const Int all_heads = heads + 2 * kv_heads, half = head_size / 2;
    const int lane = threadIdx.x % WARP;
    angles += blockIdx.x * head_size;
    for (Int head = threadIdx.x / WARP; head < all_heads; head += WARPS) {
        const Int at = (blockIdx.x * all_heads + head) * head_size;
        const bool turns = head < heads + kv_heads;
        const float* gains = !turns ? nullptr : head < heads ? query_gains : key_gains;
        float scale = 0;
        if (gains) {
            for (Int k = lane; k < head_size; k += WARP) scale += qkv[at + k] * qkv[at + k];
            scale = 1 / sqrtf(warp_sum(scale) / head_size + float(epsilon));
        }
        for (Int k = lane; k < half; k += WARP) {
            const float x = qkv[at + k] * (gains ? scale * gains[k] : 1);
            const float y = qkv[at + half + k] * (gains ? scale * gains[half + k] : 1);
            out[at + k] = turns ? x * angles[k] - y * angles[half + k] : x;
            out[at + half + k] = turns ? y * angles[k] + x * angles[half + k] : y;
        }
    }
}

// Where one row of a pass is in its sequence.
struct Place {
    unsigned position;  // NONE for a row that only pads the pass
    unsigned first;     // the first position that this pass writes
    unsigned table;     // where the sequence's block table starts in `tables`
};

// A block for each row and query head. `pool` is this layer's [slots, keys and values].
//
// Positions of this pass are read from `qkv` and only earlier ones from the pool, so storing needs no
// launch of its own. Each warp takes 32 positions at a time and keeps an online softmax.
KERNEL attend(float* out, const float* qkv, float* pool, const Place* places, const unsigned* tables,
              Int heads, Int kv_heads, Int head_size, double scale) {
    __shared__ float query[LARGEST_HEAD], shares[THREADS], peaks[WARPS], totals[WARPS];
    __shared__ float partial[WARPS][LARGEST_HEAD];
    __shared__ const float* values[THREADS];

    const Int row = blockIdx.x / heads, head = blockIdx.x % heads, group = heads / kv_heads;
    const Int kv_width = kv_heads * head_size, qkv_width = heads * head_size + 2 * kv_width;
    const int thread = threadIdx.x, lane = thread % WARP, warp = thread / WARP;
    const Place place = places[row];
    out += blockIdx.x * head_size;
    if (place.position == NONE) {
        if (thread < head_size) out[thread] = 0;
        return;
    }
    // A position's keys for this head. Its values are `kv_width` further on.
    const auto stored = [&](unsigned position) {
        const Int slot = Int(tables[place.table + position / BLOCK_SIZE]) * BLOCK_SIZE + position % BLOCK_SIZE;
        return pool + slot * 2 * kv_width + head / group * head_size;
    };
    const auto fresh = [&](unsigned position) {
        return qkv + (row - (place.position - position)) * qkv_width + (heads + head / group) * head_size;
    };
    if (thread < head_size) {
        query[thread] = qkv[row * qkv_width + head * head_size + thread];
        if (head % group == 0) {
            stored(place.position)[thread] = fresh(place.position)[thread];
            stored(place.position)[kv_width + thread] = fresh(place.position)[kv_width + thread];
        }
    }
    __syncthreads();

    float peak = -INFINITY, total = 0, mixed[LARGEST_HEAD / WARP] = {};
    for (unsigned start = warp * WARP; start <= place.position; start += THREADS) {
        const unsigned position = start + lane, left = place.position - start + 1;
        float score = -INFINITY;
        if (position <= place.position) {
            const float* key = position < place.first ? stored(position) : fresh(position);
            float dot = 0;
#pragma unroll 8
            for (int k = 0; k < head_size; k++) dot += query[k] * key[k];
            score = dot * float(scale);
            values[thread] = key + kv_width;
        }
        const float higher = fmaxf(peak, warp_max(score)), fade = expf(peak - higher);
        shares[thread] = expf(score - higher);
        total = total * fade + warp_sum(shares[thread]);
        peak = higher;
        __syncwarp();
#pragma unroll
        for (int part = 0; part < LARGEST_HEAD / WARP; part++) {
            const int k = part * WARP + lane;
            if (k < head_size) {
                float sum = mixed[part] * fade;
#pragma unroll 8
                for (int other = 0; other < (left < WARP ? int(left) : WARP); other++) {
                    sum += shares[warp * WARP + other] * values[warp * WARP + other][k];
                }
                mixed[part] = sum;
            }
        }
        __syncwarp();
    }
#pragma unroll
    for (int part = 0; part < LARGEST_HEAD / WARP; part++) partial[warp][part * WARP + lane] = mixed[part];
    if (lane == 0) {
        peaks[warp] = peak;
        totals[warp] = total;
    }
    __syncthreads();

    if (thread < head_size) {
        float highest = -INFINITY, sum = 0, weight = 0;
        for (int other = 0; other < WARPS; other++) highest = fmaxf(highest, peaks[other]);
        for (int other = 0; other < WARPS; other++) {
            const float fade = expf(peaks[other] - highest);
            sum += partial[other][thread] * fade;
            weight += totals[other] * fade;
        }
        out[thread] = sum / weight;
    }
}

// A block for each row: the index of its largest logit, the lowest on a tie, or NONE if any is not finite.
KERNEL argmax(unsigned* out, const float* logits, Int width) {
    __shared__ float bests[THREADS];
    __shared__ unsigned winners[THREADS];
    const unsigned thread = threadIdx.x;
    logits += blockIdx.x * width;
    float best = -INFINITY, spoilt = 0;
    unsigned winner = NONE;
#pragma unroll 8
    for (Int k = thread; k < width; k += THREADS) {
        const float logit = logits[k];
        if (!(fabsf(logit) < INFINITY)) spoilt = 1;
        if (logit > best) {
            best = logit;
            winner = unsigned(k);
        }
    }
    bests[thread] = best;
    winners[thread] = winner;
    spoilt = block_sum(spoilt);
    for (unsigned gap = THREADS / 2; gap > 0; gap /= 2) {
        const unsigned other = thread + gap;
        if (thread < gap && (bests[other] > bests[thread] ||
                             (bests[other] == bests[thread] && winners[other] < winners[thread]))) {
            bests[thread] = bests[other];
            winners[thread] = winners[other];
        }
        __syncthreads();
    }
    if (thread == 0) out[blockIdx.x] = spoilt > 0 ? NONE : winners[0];
}
