// Attention as in `ops/cpu/attention.rs`, in two launches.
//
// A score is one FMA chain over a head's dimensions, so `score` parallelises over positions. An output
// is one chain over the positions, so `mix` parallelises over dimensions. Each thread block serves a
// tile of one key head's queries, and reads each key or value once for the whole tile.
//
// `pool` starts at the layer's part of block 0, and blocks are `stride` apart. The part is [key head], each with
// keys as [dimension][slot] and then values as
// [16 dimensions][slot][dimension]. A head is padded to whole panels of 16.

#pragma once

#include "math.cuh"
#include "staging.cuh"

// These must equal those in `exact/attention.rs`.
constexpr int QUERIES = THREADS / LANES;
constexpr int LARGEST_EXACT_HEAD = 512;
enum Role { STORES_AND_SCORES = 0, ONLY_STORES = 1, ONLY_SCORES = 2 };

// This must equal `RelativeBias::REACH`.
constexpr int BIAS_REACH = 144;

// Consecutive queries of one sequence. Queries are numbered across the pass: by row, then by query head
// within the group that shares a key head.
struct Tile {
    unsigned query;
    unsigned count;      // 0 for a tile that only pads the pass
    unsigned first_row;  // of its sequence in the pass
    unsigned first, end; // the positions that the pass writes of that sequence
    unsigned table;      // where the sequence's block table starts in `tables`
};

// One thread block's view of a launch. A query sees as far as `behind` and `ahead` of its own position.
struct Attending {
    Tile tile;
    int kv_head, part, group, kv_heads, padded, behind, ahead, span;
    // The tile's scores for this key head. Per query: `span` scores, then the maximum of each 32 of them.
    float* scores;
    const unsigned* table;
    Int stride;

    // `all_scores` starts at the launch's first tile. `parts` is the number of thread blocks per tile and key head.
    __device__ Attending(float* all_scores, const Tile* tiles, const unsigned* tables, int heads, int kv_heads,
                         int head_size, int behind, int ahead, int span, int parts, Int stride)
        : tile(tiles[blockIdx.x / parts / kv_heads]), kv_head(blockIdx.x / parts % kv_heads), part(blockIdx.x % parts),
          group(heads / kv_heads), kv_heads(kv_heads), padded((head_size + LANES - 1) / LANES * LANES), behind(behind),
          ahead(ahead), span(span), scores(all_scores), table(tables + tile.table), stride(stride) {
        if (tile.count) scores += (Int(tile.query - tiles[0].query) * kv_heads + kv_head) * (span + span / WARP);
    }

    __device__ int row(int q) const { return (tile.query + q) / group; }
    __device__ int head(int q) const { return kv_head * group + (tile.query + q) % group; }
    __device__ int position(int q) const { return tile.first + row(q) - tile.first_row; }
    // The positions that a query sees.
    __device__ int start(int q) const { return max(position(q) - behind, 0); }
    __device__ int end(int q) const { return min(position(q) + ahead + 1, int(tile.end)); }
    __device__ float* scores_of(int q) const { return scores + Int(q) * kv_heads * (span + span / WARP); }
    // Where the keys of a position's block start in the pool, and its values.
    __device__ Int keys(int at) const { return table[at / BLOCK_SIZE] * stride + kv_head * 2 * padded * BLOCK_SIZE; }
    __device__ Int values(int at) const { return keys(at) + padded * BLOCK_SIZE; }
};

// Scores this thread's position against up to MOST of the tile's queries. `key`'s dimensions are `stride` apart.
template <int MOST>
__device__ inline void score_position(const Attending& a, const float (*queries)[QUERIES], const float* key, int stride,
                                      int depth, int position, float scale, const float* bias) {
    float sums[MOST] = {};
#pragma unroll 8
    for (int k = 0; k < depth; k++) {
        const float value = key[k * stride];
#pragma unroll
        for (int q = 0; q < MOST; q++) sums[q] = fmaf(queries[k][q], value, sums[q]);
    }
#pragma unroll
    for (int q = 0; q < MOST; q++) {
        if (q >= int(a.tile.count)) continue;
        float score = sums[q] * scale;
        if (bias) score = score + bias[a.head(q) * 2 * BIAS_REACH + min(max(BIAS_REACH + position - a.position(q), 0), 2 * BIAS_REACH - 1)];
        if (position < a.start(q) || position >= a.end(q)) score = -INFINITY;
        const float largest = warp_max(score);
        a.scores_of(q)[position] = score;
        if (position % WARP == 0) a.scores_of(q)[a.span + position / WARP] = largest;
    }
}

// A block for each tile, key head and THREADS of the `span` positions. Part 0 also stores the tile's
// keys and values. That is no race, since positions of this pass are read from `qkv`. With
// ONLY_SCORES, `qkv` has only queries, and an earlier launch has stored the rest.
KERNEL score(float* scores, const float* qkv, float* pool, const float* bias, const Tile* tiles, const unsigned* tables,
             Int heads, Int kv_heads, Int head_size, Int behind, Int ahead, Int span, double scale, Int role,
             Int block_stride) {
    alignas(16) __shared__ float queries[LARGEST_EXACT_HEAD][QUERIES];
    const Attending a(scores, tiles, tables, heads, kv_heads, head_size, behind, ahead, span, int(span) / THREADS,
                      block_stride);
    const int size = head_size, count = a.tile.count, width = (role == ONLY_SCORES ? heads : heads + 2 * kv_heads) * size;
    const auto fresh = [&](int row) { return qkv + Int(row) * width + (heads + a.kv_head) * size; };
    await_earlier_kernels();
    if (count == 0) return;

    for (int at = threadIdx.x; at < (a.part == 0 && role != ONLY_SCORES ? count * size : 0); at += THREADS) {
        const int q = at / size, k = at % size, position = a.position(q), slot = position % BLOCK_SIZE;
        if (a.head(q) % a.group != 0) continue;
        pool[a.keys(position) + k * BLOCK_SIZE + slot] = fresh(a.row(q))[k];
        pool[a.values(position) + (k / LANES * BLOCK_SIZE + slot) * LANES + k % LANES] = fresh(a.row(q))[kv_heads * size + k];
    }
    const int start = a.start(0), end = a.end(count - 1), position = a.part * THREADS + threadIdx.x;
    if (role == ONLY_STORES || a.part * THREADS >= end || (a.part + 1) * THREADS <= start) return;
    for (int at = threadIdx.x; at < count * size; at += THREADS) {
        const int q = at % count, k = at / count;
        queries[k][q] = qkv[Int(a.row(q)) * width + a.head(q) * size + k];
    }
    __syncthreads();

    const bool is_stored = role == ONLY_SCORES || position < int(a.tile.first);
    const int depth = position >= start && position < end ? size : 0, stride = is_stored ? BLOCK_SIZE : 1;
    const float* key = !depth      ? nullptr
                       : is_stored ? pool + a.keys(position) + position % BLOCK_SIZE
                                   : fresh(a.tile.first_row + position - a.tile.first);
    if (count == 1) {
        score_position<1>(a, queries, key, stride, depth, position, scale, bias);
    } else if (count <= 4) {
        score_position<4>(a, queries, key, stride, depth, position, scale, bias);
    } else {
        score_position<QUERIES>(a, queries, key, stride, depth, position, scale, bias);
    }
}

// A block for each tile, key head and 16 dimensions, and in it a thread for each query and dimension.
KERNEL mix(float* out, float* scores, const float* pool, const Tile* tiles, const unsigned* tables, Int heads,
           Int kv_heads, Int head_size, Int behind, Int ahead, Int span, Int block_stride) {
    // STEP positions per step, so that each thread fetches one quad of weights and one of values.
    constexpr int STEP = 4 * LANES, STAGES = 5;
    __shared__ struct {
        Quad weights[QUERIES][STEP / 4 + 1], values[STEP][LANES / 4];
    } stages[STAGES];
    const int size = head_size, q = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    const Attending a(scores, tiles, tables, heads, kv_heads, size, behind, ahead, span, (size + LANES - 1) / LANES,
                      block_stride);
    await_earlier_kernels();
    if (a.tile.count == 0) return;

    const bool is_query = q < int(a.tile.count);
    const int start = is_query ? a.start(q) : 0, end = is_query ? a.end(q) : 0;
    const int origin = a.start(0) / STEP * STEP, tile_end = a.end(a.tile.count - 1);
    const float* own = a.scores_of(is_query ? q : 0);
    float largest = -INFINITY, total = 0, sum = 0;
    for (int at = start / WARP + lane; at * WARP < end; at += LANES) largest = fmaxf(largest, own[a.span + at]);
    for (int gap = LANES / 2; gap > 0; gap /= 2) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, gap));

    const auto fetch = [&](int step, int place) {
        const int first = origin + step * STEP, at = threadIdx.x / 4, quad = threadIdx.x % 4;
        if (is_query) start_copy(&stages[place].weights[q][lane], reinterpret_cast<const Quad*>(own + first) + lane);
        if (first + at >= tile_end) return;
        const float* from = pool + a.values(first + at) + (a.part * BLOCK_SIZE + at % BLOCK_SIZE) * LANES;
        start_copy(&stages[place].values[at][quad], reinterpret_cast<const Quad*>(from) + quad);
    };
    const auto exponentiate = [&](int step, int place) {
        if (!is_query) return;
        Quad quad = stages[place].weights[q][lane];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int position = origin + step * STEP + 4 * lane + i;
            quad.at[i] = position >= start && position < end ? exact_exp(quad.at[i] - largest) : 0;
        }
        stages[place].weights[q][lane] = quad;
    };
    const auto use = [&](int step, int place) {
        if (!is_query) return;
        const auto weight = [&](int at) { return stages[place].weights[q][at / 4].at[at % 4]; };
        const auto value = [&](int at) { return stages[place].values[at][lane / 4].at[lane % 4]; };
        const int first = origin + step * STEP;
#pragma unroll
        for (int at = 0; at < STEP; at += LANES) total = total + weight(at + lane);
        // A slot past the query may hold anything, even NaN, so it must not be multiplied by zero.
        if (first >= start && first + STEP <= end) {
#pragma unroll
            for (int at = 0; at < STEP; at++) sum = fmaf(weight(at), value(at), sum);
        } else {
#pragma unroll 4
            for (int at = max(start - first, 0); at < min(end - first, STEP); at++) sum = fmaf(weight(at), value(at), sum);
        }
    };
    pipeline<STAGES>((tile_end - origin + STEP - 1) / STEP, fetch, exponentiate, use);
    total = lanes_sum(total);
    const int k = a.part * LANES + lane;
    if (is_query && k < size) out[(a.row(q) * heads + a.head(q)) * size + k] = sum / total;
}
