// The tuned CUDA kernels, and `gather` and `argmax`, which the exact ones use too.

#include "common.cuh"

__device__ inline float warp_sum(float x) {
    for (int gap = WARP / 2; gap > 0; gap /= 2) x += __shfl_xor_sync(ALL_LANES, x, gap);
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

// A linear layer's epilogue on its result `y`. `other` is the gate or the residual.
__device__ inline float finished(float y, float other, Int then) {
    if (then == GELU) return 0.5f * y * (1 + tanhf(0.7978845608f * (y + 0.044715f * y * y * y)));
    if (then == GATE) return y * other / (1 + expf(-other));
    return then == ADD ? y + other : y;
}

// A block for each row: out[row] = table[ids[row]] + onto[row]. `onto` may be null.
KERNEL gather(float* out, const float* table, const unsigned* ids, const float* onto, Int width) {
    await_earlier_kernels();
    const Int from = ids[blockIdx.x] * width, to = blockIdx.x * width;
    for (Int k = threadIdx.x; k < width; k += THREADS) {
        out[to + k] = onto ? table[from + k] + onto[to + k] : table[from + k];
    }
}

// A block for each row. With a bias it is a layer norm, and without one an RMS norm.
KERNEL normalise(float* out, const float* x, const float* weight, const float* bias, Int width, double epsilon) {
    // A thread keeps its first few columns in registers, which for most Models is all of them.
    constexpr int KEPT = 4;
    x += blockIdx.x * width;
    out += blockIdx.x * width;
    const int rest = threadIdx.x + KEPT * THREADS;
    float xs[KEPT], gains[KEPT], shifts[KEPT];
    const auto each_kept = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < KEPT; i++) {
            if (threadIdx.x + i * THREADS < width) visit(i, threadIdx.x + i * THREADS);
        }
    };
    each_kept([&](int i, int k) { gains[i] = weight[k], shifts[i] = bias ? bias[k] : 0; });
    await_earlier_kernels();
    each_kept([&](int i, int k) { xs[i] = x[k]; });

    float mean = 0, squares = 0;
    if (bias) {
        each_kept([&](int i, int) { mean += xs[i]; });
        for (int k = rest; k < width; k += THREADS) mean += x[k];
        mean = block_sum(mean) / width;
    }
    each_kept([&](int i, int) { squares += (xs[i] - mean) * (xs[i] - mean); });
    for (int k = rest; k < width; k += THREADS) squares += (x[k] - mean) * (x[k] - mean);
    const float scale = 1 / sqrtf(block_sum(squares) / width + float(epsilon));
    each_kept([&](int i, int k) { out[k] = (xs[i] - mean) * scale * gains[i] + shifts[i]; });
    for (int k = rest; k < width; k += THREADS) out[k] = (x[k] - mean) * scale * weight[k] + (bias ? bias[k] : 0);
}

// A product for up to FEW_ROWS rows, with `split` warps per output. Each thread loads HELD quads of weights
// into registers while earlier kernels still run, and uses them for every row. `weights` is [outputs, quads].
KERNEL few_rows(float* out, const float4* x, const float4* weights, const float* bias, const float* second,
                Int then, Int rows, Int quads, Int outputs, Int split) {
    __shared__ float sums[FEW_ROWS][WARPS];
    const unsigned team = split * WARP, columns = THREADS / team, member = threadIdx.x % team;
    const Int first = Int(blockIdx.x) * columns, column = first + threadIdx.x / team;
    const unsigned end = column < outputs ? quads : 0;
    float4 held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        held[i] = member + i * team < end ? weights[column * quads + member + i * team] : float4{};
    }
    // In the epilogue, each thread finishes one of the block's results.
    const unsigned my_row = threadIdx.x / columns, my_column = threadIdx.x % columns;
    const bool finishes = my_row < rows && first + my_column < outputs;
    const Int at = my_row * outputs + first + my_column;
    float y = finishes && bias ? bias[first + my_column] : 0;
    await_earlier_kernels();
    const float other = finishes && second ? second[at] : 0;

#pragma unroll 1
    for (int row = 0; row < int(rows); row++) {
        float4 v[HELD];
#pragma unroll
        for (int i = 0; i < HELD; i++) v[i] = member + i * team < end ? x[row * quads + member + i * team] : float4{};
        float sum = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            sum += v[i].x * held[i].x + v[i].y * held[i].y + v[i].z * held[i].z + v[i].w * held[i].w;
        }
        sum = warp_sum(sum);
        if (threadIdx.x % WARP == 0) sums[row][threadIdx.x / WARP] = sum;
    }
    __syncthreads();
    if (!finishes) return;
    for (int part = 0; part < split; part++) y += sums[my_row][my_column * split + part];
    out[at] = finished(y, other, then);
}

// Bias and epilogue, with a thread for each of the `count` sums that cuBLAS left in `out`.
KERNEL finish(float* out, const float* bias, const float* second, Int then, Int outputs, Int count) {
    await_earlier_kernels();
    const Int at = Int(blockIdx.x) * THREADS + threadIdx.x;
    if (at < count) out[at] = finished(out[at] + (bias ? bias[at % outputs] : 0), second ? second[at] : 0, then);
}

// A block for each row, and a warp for each head in turn: queries, keys, then values, which are only
// copied. A row of `angles` is cosines, then sines. The gains of the heads' RMS norms may be null.
KERNEL rotate(float* out, const float* qkv, const float* angles, const float* query_gains, const float* key_gains,
              Int heads, Int kv_heads, Int head_size, double epsilon) {
    await_earlier_kernels();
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

// Maps one row of a pass to its position and its sequence's block table.
struct RowMapping {
    unsigned position;  // NONE for a row that only pads the pass
    unsigned first;     // the first position that this pass writes
    unsigned table;     // where the sequence's block table starts in `tables`
};

// `attend` for heads of up to PARTS * WARP dimensions, which lie across the lanes of each warp.
template <int PARTS>
__device__ inline void attend_in_parts(float* out, const float* qkv, float* pool, RowMapping row, const unsigned* table,
                                       int heads, int kv_heads, int head_size, float scale, float* shared) {
    // A warp loads this many positions before it uses any. They are in one block of the pool.
    constexpr int AT_ONCE = BLOCK_SIZE / PARTS;
    const int head = blockIdx.x % heads, group = heads / kv_heads, kv_width = kv_heads * head_size;
    const int qkv_width = heads * head_size + 2 * kv_width;
    const int thread = threadIdx.x, lane = thread % WARP, warp = thread / WARP;
    qkv += Int(blockIdx.x / heads) * qkv_width;
    // A position's keys for this head. Its values are `kv_width` further on.
    const auto stored = [&](unsigned block, unsigned position) {
        return pool + (Int(block) * BLOCK_SIZE + position % BLOCK_SIZE) * 2 * kv_width + head / group * head_size;
    };
    const auto fresh = [&](unsigned position) {
        return qkv - Int(row.position - position) * qkv_width + (heads + head / group) * head_size;
    };
    const auto block_of = [&](unsigned position) { return table[min(position, row.position) / BLOCK_SIZE]; };
    const unsigned own_block = block_of(row.position);
    unsigned block = block_of(warp * AT_ONCE);
    await_earlier_kernels();

    float query[PARTS], mixed[PARTS] = {}, peak = -INFINITY, total = 0;
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        query[part] = part * WARP + lane < head_size ? qkv[head * head_size + part * WARP + lane] : 0;
    }
    for (unsigned start = warp * AT_ONCE; start <= row.position; start += WARPS * AT_ONCE) {
        float keys[AT_ONCE][PARTS], values[AT_ONCE][PARTS], scores[AT_ONCE], higher = peak;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const float* from = start + i < row.first ? stored(block, start + i) : fresh(min(start + i, row.position));
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const int k = part * WARP + lane;
                keys[i][part] = k < head_size ? from[k] : 0;
                values[i][part] = k < head_size ? from[kv_width + k] : 0;
            }
        }
        block = block_of(start + WARPS * AT_ONCE);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float dot = 0;
#pragma unroll
            for (int part = 0; part < PARTS; part++) dot += query[part] * keys[i][part];
            dot = warp_sum(dot);
            scores[i] = start + i <= row.position ? dot * scale : -INFINITY;
            higher = fmaxf(higher, scores[i]);
        }
        const float fade = expf(peak - higher);
        peak = higher;
        total *= fade;
#pragma unroll
        for (int part = 0; part < PARTS; part++) mixed[part] *= fade;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const float share = expf(scores[i] - peak);
            total += share;
#pragma unroll
            for (int part = 0; part < PARTS; part++) mixed[part] += share * values[i][part];
        }
    }
    float *peaks = shared, *totals = peaks + WARPS, *partial = totals + WARPS;
#pragma unroll
    for (int part = 0; part < PARTS; part++) partial[warp * LARGEST_HEAD + part * WARP + lane] = mixed[part];
    if (lane == 0) peaks[warp] = peak, totals[warp] = total;
    __syncthreads();

    if (thread >= head_size) return;
    if (head % group == 0) {
        const float key = fresh(row.position)[thread], value = fresh(row.position)[kv_width + thread];
        stored(own_block, row.position)[thread] = key;
        stored(own_block, row.position)[kv_width + thread] = value;
    }
    float highest = -INFINITY, sum = 0, weight = 0;
    for (int other = 0; other < WARPS; other++) highest = fmaxf(highest, peaks[other]);
    for (int other = 0; other < WARPS; other++) {
        const float fade = expf(peaks[other] - highest);
        sum += partial[other * LARGEST_HEAD + thread] * fade;
        weight += totals[other] * fade;
    }
    out[thread] = sum / weight;
}

// A block for each row and query head. `pool` is this layer's [slots, keys and values].
//
// Positions of this pass are read from `qkv` and only earlier ones from the pool, so storing keys and
// values needs no separate launch. Each warp keeps an online softmax over its share of the positions.
KERNEL attend(float* out, const float* qkv, float* pool, const RowMapping* rows, const unsigned* tables,
              Int heads, Int kv_heads, Int head_size, double scale) {
    __shared__ float shared[WARPS * (2 + LARGEST_HEAD)];
    const RowMapping row = rows[blockIdx.x / unsigned(heads)];
    out += blockIdx.x * head_size;
    tables += row.table;
    if (row.position == NONE) {
        await_earlier_kernels();
        if (threadIdx.x < head_size) out[threadIdx.x] = 0;
    } else if (head_size <= 2 * WARP) {
        attend_in_parts<2>(out, qkv, pool, row, tables, heads, kv_heads, head_size, scale, shared);
    } else if (head_size <= 4 * WARP) {
        attend_in_parts<4>(out, qkv, pool, row, tables, heads, kv_heads, head_size, scale, shared);
    } else {
        attend_in_parts<8>(out, qkv, pool, row, tables, heads, kv_heads, head_size, scale, shared);
    }
}

// A block for each row: the index of its largest logit, the lowest on a tie, or NONE if any is not finite.
KERNEL argmax(unsigned* out, const float* logits, Int width) {
    __shared__ float bests[THREADS];
    __shared__ unsigned winners[THREADS];
    const unsigned thread = threadIdx.x;
    logits += blockIdx.x * width;
    await_earlier_kernels();
    float best = -INFINITY, spoilt = 0;
    unsigned winner = NONE;
#pragma unroll 16
    for (int k = thread; k < int(width); k += THREADS) {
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
