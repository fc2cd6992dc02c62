// The inner loop of a linear op: a block of rows by panels whose sums stay in registers.
//
// It is compiled for one weight FORMAT, with BF16_DOT set where the dot instruction applies. Every output is
// one chain of additions in input order, whichever block holds it, so its bits depend on neither the tile
// nor the other rows.
#pragma once
#include "panels.h"

#define INTEGER (FORMAT == INT8_FORMAT)
#define INT8_FORMAT 3
_Static_assert(INT8_FORMAT == INT8, "the preprocessor cannot read an enum");

// Whether one instruction takes both inputs of a step. Activations are then 16 bits wide, and otherwise fp32.
#define PAIRED (INTEGER || BF16_DOT)
#define SPAN_BYTES (SPAN * (PAIRED ? 2 : 4))  // of one row's activations
#define STEP_BYTES (2 * PANEL * type_bytes(FORMAT))

#define MAX_ROWS 12
#define MAX_PANELS 4

typedef struct {
    const char *weights;
    i64 panel_gap;            // bytes from one of the block's panels to the next
    const char *activations;  // [spans][rows][SPAN]
    const float *scales;      // int8: one for each row
    i64 spans;
    float *sums;  // [rows][MAX_PANELS * PANEL]
    int fresh;    // whether the sums start from zero
    const char *ahead;  // what to prefetch, and how far that moves for each line read
    i64 ahead_pace;
} Block;

// One vector of a step. Unless PAIRED, `part` picks the step's first or second input.
INLINE floats load_weights(const char *step, int vector, int part) {
#if INTEGER
    halves pairs;
    memcpy(&pairs, step + vector * sizeof pairs, sizeof pairs);
#ifdef X86
    return (floats)X86(cvtepi8_epi16)((native_halves)pairs);
#else
    return (floats)widen(pairs);
#endif
#else
    if (FORMAT != BF16) return load_as(FORMAT, step, part * PANEL + vector * LANES, 2 * PANEL);
    floats pairs = load(step + vector * sizeof pairs);
    return BF16_DOT ? pairs : part ? second_of_pair(pairs) : first_of_pair(pairs);
#endif
}

#if INTEGER
typedef ints Sums;
#else
typedef floats Sums;
#endif

INLINE Sums accumulate(Sums sums, floats weights, floats x) {
#if INTEGER && defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));  // gcc copies sums around the intrinsic
    return sums;
#elif INTEGER && defined(X86)
    sums += (ints)X86(madd_epi16)((native_ints)weights, (native_ints)x);
    __asm__("" : "+v"(sums));  // or the compiler regroups the additions and runs out of registers
    return sums;
#elif INTEGER
    words w = (words)weights;
    return sums + ((ints)(w << 24) >> 24) * ((ints)((words)x << 16) >> 16) +
           ((ints)(w << 16) >> 24) * ((ints)x >> 16);
#elif BF16_DOT
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)x);
#else
    return multiply_add(weights, x, sums);
#endif
}

INLINE floats splat_word(const char *from) {
    float word;
    memcpy(&word, from, sizeof word);
    return splat(word);
}

INLINE void multiply_block(const int rows, const int panels, const Block *b) {
    const int vectors = panels * PANEL_VECTORS, parts = PAIRED ? 1 : 2;
    const int steps = INTEGER ? 2 : 1;  // in one turn of the loop: at least a cache line of each panel
    const char *weights = b->weights, *x = b->activations, *ahead = b->ahead;
    const i64 gap = b->panel_gap, pace = b->ahead_pace;
    float *kept = b->sums;
    Sums sums[MAX_ROWS][MAX_PANELS * PANEL_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r][v] = INTEGER || b->fresh ? (Sums){0} : (Sums)load(kept + r * MAX_PANELS * PANEL + v * LANES);

    for (i64 span = b->spans; span > 0; span--, x += (rows - 1) * SPAN_BYTES) {
        _Pragma("GCC unroll 1") for (const char *end = x + SPAN_BYTES; x < end;) {
            UNROLLED for (int line = 0; line < steps * STEP_BYTES / LINE; line++, ahead += pace)
                UNROLLED for (int p = 0; p < panels; p++) __builtin_prefetch(ahead + p * gap);
            UNROLLED for (int step = 0; step < steps; step++, weights += STEP_BYTES)
                UNROLLED for (int part = 0; part < parts; part++, x += 4) {
                    floats w[MAX_PANELS * PANEL_VECTORS];
                    UNROLLED for (int v = 0; v < vectors; v++)
                        w[v] = load_weights(weights + v / PANEL_VECTORS * gap, v % PANEL_VECTORS, part);
                    UNROLLED for (int r = 0; r < rows; r++) {
                        floats value = splat_word(x + r * SPAN_BYTES);
                        UNROLLED for (int v = 0; v < vectors; v++)
                            sums[r][v] = accumulate(sums[r][v], w[v], value);
                    }
                    __asm__("" ::: "memory");  // loading again is cheaper than a register held for the next part
                }
        }
    }

    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *to = kept + r * MAX_PANELS * PANEL + v * LANES;
            floats sum = CONVERT(sums[r][v], floats);
            store(to, INTEGER ? multiply_add(sum, splat(b->scales[r]), b->fresh ? splat(0) : load(to)) : sum);
        }
}

typedef void BlockKernel(const Block *);

#define FITS(rows, panels) (rows * panels * PANEL_VECTORS <= ACCUMULATORS && panels * PANEL_VECTORS > 1)
#define DEFINE_BLOCK(rows, panels)                                \
    static void block_##rows##x##panels(const Block *b) {         \
        if (FITS(rows, panels)) multiply_block(rows, panels, b);  \
    }
#define LIST_BLOCK(rows, panels) [rows][panels] = FITS(rows, panels) ? block_##rows##x##panels : NULL,
#define EACH_WIDTH(DO, rows) DO(rows, 1) DO(rows, 2) DO(rows, 4)
#define EACH_BLOCK(DO)                                                                                      \
    EACH_WIDTH(DO, 1) EACH_WIDTH(DO, 2) EACH_WIDTH(DO, 3) EACH_WIDTH(DO, 4) EACH_WIDTH(DO, 5)               \
    EACH_WIDTH(DO, 6) EACH_WIDTH(DO, 7) EACH_WIDTH(DO, 8) EACH_WIDTH(DO, 9) EACH_WIDTH(DO, 10)              \
    EACH_WIDTH(DO, 11) EACH_WIDTH(DO, 12)

EACH_BLOCK(DEFINE_BLOCK)
static BlockKernel *const BLOCK_KERNELS[MAX_ROWS + 1][MAX_PANELS + 1] = {EACH_BLOCK(LIST_BLOCK)};
