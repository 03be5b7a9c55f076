// The short convolution and the gated delta net, as in `ops/cpu/recurrence.rs`.

#pragma once

#include "rows.cuh"

// These must equal those in `ops/cache_layout.rs` and `ops/recurrence.rs`.
constexpr int RING_PANEL = 64;
constexpr int STATE_PANEL = 32;
constexpr int MOST_UNSETTLED = 16;

// One sequence of a pass. The layout must equal that in `exact/recurrence.rs`.
struct Run {
    unsigned start, end; // the new positions; `end` is 0 for a run that only pads the pass
    unsigned from, to;   // the settled position before and after the pass
    unsigned row;        // of `start` in the layer's input and output
    unsigned buffered;   // the row of `from` in the buffer between the two kernels
    unsigned table;      // where the sequence's state blocks start in `tables`
};

// Where panel number `index` of `words` words starts, among the state blocks in `table`.
__device__ inline Int panel_start(const unsigned* table, Int block_words, int index, int words) {
    const int per_block = block_words / words;
    return table[index / per_block] * block_words + index % per_block * words;
}

// A thread for each run and channel. `is_delta` selects the delta net's inputs and the buffer's rows.
KERNEL convolve(float* out, const float* x, float* pool, const float* taps, const float* bias, const Run* runs,
                const unsigned* tables, Int block_words, Int first_panel, Int channels, Int width, Int count,
                Int is_delta) {
    const int parts = (channels + THREADS - 1) / THREADS, channel = blockIdx.x % parts * THREADS + threadIdx.x;
    const Run run = runs[blockIdx.x / parts];
    await_earlier_kernels();
    if (run.end == 0 || channel >= channels) return;

    const int start = run.start, end = run.end, last_tap = count - 1, ring_rows = MOST_UNSETTLED + last_tap;
    float* ring = pool + channel % RING_PANEL +
                  panel_start(tables + run.table, block_words, first_panel + channel / RING_PANEL, ring_rows * RING_PANEL);
    const auto row = [&](int position) { return x + Int(run.row + position - start) * width + channel; };
    const auto input = [&](int position) { return is_delta ? *row(position) : *row(position) * row(position)[2 * channels]; };
    for (int position = is_delta ? run.from : start; position < end; position++) {
        float sum = bias[channel];
        for (int earlier = max(position - last_tap, 0); earlier <= position; earlier++) {
            const float value = earlier < start ? ring[earlier % ring_rows * RING_PANEL] : input(earlier);
            sum = fmaf(taps[(earlier + last_tap - position) * channels + channel], value, sum);
        }
        if (is_delta) {
            out[(run.buffered + position - run.from) * channels + channel] = sum;
        } else {
            out[(run.row + position - start) * channels + channel] = sum * row(position)[channels];
        }
    }
    for (int position = max(start, int(run.to) - last_tap); position < min(end, int(run.to) + MOST_UNSETTLED); position++) {
        ring[position % ring_rows * RING_PANEL] = input(position);
    }
}

// A block for each run and value head, and in it a thread for each value dimension. `weights` has the rates,
// their biases, and the norm's gains. `copies` has room for each block's state.
LARGE_KERNEL delta_rule(float* out, const float* x, const float* convolved, float* copies, float* pool,
                        const float* weights, const Run* runs, const unsigned* tables, Int block_words, Int first_panel,
                        Int key_heads, Int value_heads, Int key_size, Int value_size, Int is_tiled, double epsilon) {
    __shared__ float queries[THREADS], keys[THREADS], mixed[THREADS];
    const int own = threadIdx.x, heads = value_heads, head = blockIdx.x % heads, group = heads / int(key_heads);
    const int size = key_size, key_width = key_heads * size, gates = 2 * key_width + heads * value_size;
    const int channels = gates + 2 * heads, panels = (value_size + STATE_PANEL - 1) / STATE_PANEL;
    const Run run = runs[blockIdx.x / heads];
    await_earlier_kernels();
    if (run.end == 0) return;

    const bool has_column = own < value_size;
    const int panel = has_column ? own / STATE_PANEL : 0, depth = has_column ? size : 0;
    float* state = pool + own % STATE_PANEL +
                   panel_start(tables + run.table, block_words, first_panel + head * panels + panel, size * STATE_PANEL);
    for (int k = 0; k < (run.from == 0 ? depth : 0); k++) state[k * STATE_PANEL] = 0;
    for (unsigned position = run.from; position < run.end; position++) {
        if (position == run.to) {
            float* copy = copies + (Int(blockIdx.x) * panels + panel) * size * STATE_PANEL + own % STATE_PANEL;
            for (int k = 0; k < depth; k++) copy[k * STATE_PANEL] = state[k * STATE_PANEL];
            state = copy;
        }
        const float* row = convolved + Int(run.buffered + position - run.from) * channels;
        if (own < size) {
            queries[own] = exact_silu(row[head / group * size + own]);
            keys[own] = exact_silu(row[key_width + head / group * size + own]);
        }
        __syncthreads();
        const float query_scale = 1.0f / sqrtf(float(size)) / sqrtf(squares_of(queries, size, 0) + 1e-6f);
        const float key_scale = 1.0f / sqrtf(squares_of(keys, size, 0) + 1e-6f);
        const float decay = exact_exp(weights[head] * exact_softplus(row[gates + heads + head] + weights[heads + head]));
        float recalled = 0, output = 0;
        for (int k = 0; k < depth; k++) recalled = fmaf(state[k * STATE_PANEL], keys[k] * key_scale, recalled);
        const float value = has_column ? exact_silu(row[2 * key_width + head * value_size + own]) : 0;
        const float change = fmaf(-decay, recalled, value) * exact_sigmoid(row[gates + head]);
        for (int k = 0; k < depth; k++) {
            const float updated = fmaf(keys[k] * key_scale, change, state[k * STATE_PANEL] * decay);
            state[k * STATE_PANEL] = updated;
            output = fmaf(updated, queries[k] * query_scale, output);
        }
        mixed[own] = output;
        __syncthreads();
        const float scale = spread_of(mixed, value_size, false, epsilon).scale;
        if (has_column && position >= run.start) {
            const Int at = run.row + position - run.start;
            const int place = is_tiled ? head % group * key_heads + head / group : head;
            const float gate = x[at * (channels + heads * value_size) + channels + head * value_size + own];
            out[(at * heads + place) * value_size + own] = output * scale * weights[2 * heads + own] * exact_silu(gate);
        }
    }
}
