// The inner loop of a linear op: a block of rows by panels whose sums stay in registers.
//
// Every output is one chain of additions in input order: of products, or for quantised weights of scaled runs.
// It is the same whichever block holds it, so its bits depend on neither the tile nor the other rows.
#pragma once
#include "activations.h"

#define MAX_ROWS 12
#define MAX_PANELS 4
#define SCALES_AHEAD 512  // bytes

typedef struct {
    const char *weights;
    i64 panel_gap;            // bytes from one of the block's panels to the next
    const char *activations;  // [spans][rows][SPAN]
    i64 spans;
    float *sums;  // [rows][MAX_PANELS * PANEL]
    int fresh;    // whether the sums start from zero
    const char *ahead;  // what to prefetch, and how far that moves for each line read
    i64 ahead_pace;
    // For quantised weights:
    const Run *runs;  // [runs][rows]
    const char *record;
    i64 run_spans, record_gap, record_pace;  // bytes to the next panel's record, and the next run's
} Block;

typedef Sums BlockSums[MAX_ROWS][MAX_PANELS * PANEL_VECTORS];

INLINE floats splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return splat_bits(word);
}

INLINE float *kept_sum(float *kept, int row, int vector) { return kept + row * MAX_PANELS * PANEL + vector * LANES; }

// Scales a run's sums and adds them to those in memory.
INLINE void add_run(const int rows, const int panels, const Block *b, BlockSums sums, const Run *runs,
                    const char *record) {
    float *kept = b->sums;
    const i64 gap = b->record_gap;
    UNROLLED for (int v = 0; v < panels * PANEL_VECTORS; v++) {
        const char *scales = record + v / PANEL_VECTORS * gap;
        const int lane = v % PANEL_VECTORS * LANES;
        if (lane == 0) __builtin_prefetch(scales + SCALES_AHEAD);
        const floats scale = load_as(SCALE_TYPE, scales, lane, PANEL);
        const char *zeros = scales + PANEL * type_bytes(SCALE_TYPE);
        const floats offset = ZEROS ? CONVERT(MIDDLE * ZERO_STEPS - load_bytes(zeros + lane), floats) : splat(0);
        UNROLLED for (int r = 0; r < rows; r++) {
            floats sum = sums_as_floats(sums[r][v]);
            if (ZEROS) sum = multiply_add(offset, splat(runs[r].sum), sum);
            store(kept_sum(kept, r, v), multiply_add(sum, scale * runs[r].scale, load(kept_sum(kept, r, v))));
        }
    }
}

// Adds `spans` spans of products to the sums. It prefetches as many bytes as it reads, spread over all the
// panels that take turns, and returns where to prefetch next.
INLINE const char *multiply_spans(const int rows, const int panels, const int turns, BlockSums sums,
                                  const char *weights, const char *x, i64 spans, const char *ahead, const Block *b) {
    const int vectors = panels * PANEL_VECTORS, parts = STEP_INPUTS / PART_INPUTS;
    const int steps = most(1, turns * LINE / STEP_BYTES);  // in one pass of the inner loop
    const i64 gap = b->panel_gap;
    do {
        const char *end = x + SPAN_BYTES;
        _Pragma("GCC unroll 1") do {
            if (turns > 1) __asm__ volatile("" : "+r"(weights), "+r"(x), "+r"(ahead));  // or gcc spills addresses
            UNROLLED for (int line = 0; line < steps * STEP_BYTES / LINE / turns; line++, ahead += b->ahead_pace)
                UNROLLED for (int p = 0; p < panels * turns; p++) __builtin_prefetch(ahead + p * gap);
            UNROLLED for (int step = 0; step < steps; step++, weights += STEP_BYTES)
                UNROLLED for (int part = 0; part < parts; part++, x += 4) {
                    floats w[MAX_PANELS * PANEL_VECTORS];
                    UNROLLED for (int v = 0; v < vectors; v++)
                        w[v] = load_weights(weights + v / PANEL_VECTORS * gap, v % PANEL_VECTORS, part);
                    UNROLLED for (int r = 0; r < rows; r++) {
                        floats value = splat_word(x + r * SPAN_BYTES);
                        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = accumulate(sums[r][v], w[v], value);
                    }
                    __asm__("" ::: "memory");  // loading again is cheaper than a register held for the next part
                }
        } while (x < end);
        x += (rows - 1) * SPAN_BYTES;
    } while (--spans);
    return ahead;
}

// With `turns` above 1, that many single panels take turns in the registers, so that memory is still read in
// several streams. A turn ends by storing its sums. Above four rows that is slow on Zen 3, so turns are longer.
INLINE void multiply_block(const int rows, const int panels, const int turns, const Block *block) {
    const Block b = *block;
    const int vectors = panels * PANEL_VECTORS;
    const i64 run_spans = QUANTIZED ? b.run_spans : turns > 1 ? 1 << most(0, rows - 4) : b.spans;
    const char *weights = b.weights, *x = b.activations, *record = b.record;
    const char *ahead = b.ahead + (turns > 1 ? run_spans * SPAN_WEIGHT_BYTES : 0);
    const Run *runs = b.runs;
    if (b.fresh)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < turns * vectors; v++) store(kept_sum(b.sums, r, v), splat(0));

    for (i64 left = b.spans; left > 0; left -= run_spans, runs += rows, record += b.record_pace) {
        _Pragma("GCC unroll 1") for (int turn = 0; turn < turns; turn++) {
            float *kept = b.sums + turn * PANEL;
            BlockSums sums;
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[r][v] = (Sums)(QUANTIZED ? splat_bits(FORMAT == INT4 ? runs[r].start : 0)
                                                  : load(kept_sum(kept, r, v)));
            const i64 spans = least(left, run_spans);
            ahead = multiply_spans(rows, panels, turns, sums, weights + turn * b.panel_gap, x, spans, ahead, &b);

            // Otherwise gcc keeps a second copy of each sum for the code below, and spills in the loop above.
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < vectors; v++) OPAQUE(sums[r][v]);
            if (QUANTIZED) add_run(rows, panels, &b, sums, runs, record);
            else
                UNROLLED for (int r = 0; r < rows; r++)
                    UNROLLED for (int v = 0; v < vectors; v++) store(kept_sum(kept, r, v), (floats)sums[r][v]);
        }
        weights += run_spans * SPAN_WEIGHT_BYTES;
        x += run_spans * rows * SPAN_BYTES;
    }
}

typedef void BlockKernel(const Block *);

#define FITS(rows, panels) (rows * panels * PANEL_VECTORS <= ACCUMULATORS && panels * PANEL_VECTORS > 1)
#define TAKES_TURNS(rows, panels) \
    (LANES == 8 && !QUANTIZED && panels == MAX_PANELS && !FITS(rows, panels) && FITS(rows, 1))
#define DEFINE_BLOCK(rows, panels)                                         \
    static void block_##rows##x##panels(const Block *b) {                  \
        if (FITS(rows, panels)) multiply_block(rows, panels, 1, b);        \
        if (TAKES_TURNS(rows, panels)) multiply_block(rows, 1, panels, b); \
    }
#define LIST_BLOCK(rows, panels) \
    [rows][panels] = FITS(rows, panels) || TAKES_TURNS(rows, panels) ? block_##rows##x##panels : NULL,
#define EACH_WIDTH(DO, rows) DO(rows, 1) DO(rows, 2) DO(rows, 4)
#define EACH_BLOCK(DO)                                                                                      \
    EACH_WIDTH(DO, 1) EACH_WIDTH(DO, 2) EACH_WIDTH(DO, 3) EACH_WIDTH(DO, 4) EACH_WIDTH(DO, 5)               \
    EACH_WIDTH(DO, 6) EACH_WIDTH(DO, 7) EACH_WIDTH(DO, 8) EACH_WIDTH(DO, 9) EACH_WIDTH(DO, 10)              \
    EACH_WIDTH(DO, 11) EACH_WIDTH(DO, 12)

EACH_BLOCK(DEFINE_BLOCK)
static BlockKernel *const BLOCK_KERNELS[MAX_ROWS + 1][MAX_PANELS + 1] = {EACH_BLOCK(LIST_BLOCK)};
