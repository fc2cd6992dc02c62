// Puts a row's activations into the form that its weights are multiplied by.
//
// Integer weights are multiplied by integer activations, with a scale for each run of each row.
#pragma once
#include "products.h"

typedef struct {
    float scale;
    int32_t start;  // int4: the sums' first value, which subtracts MIDDLE from every weight
    float sum;      // int4: the sum of the run's integers, divided by ZERO_STEPS
} Run;

INLINE void store_activations(char *to, words values) {
    if (PART_INPUTS == 1) {
        store(to, (floats)values);
    } else if (PART_INPUTS == 2) {
        halves packed = narrow(values);
        memcpy(to, &packed, sizeof packed);
    } else {
        bytes packed = narrow_to_bytes(values);
        memcpy(to, &packed, sizeof packed);
    }
}

// Writes `count` activations, at most LONGEST_RUN, and zeros up to a whole span. Spans lie `gap` bytes apart.
INLINE Run prepare_run(const float *x, i64 count, i64 rounding, char *to, i64 gap) {
    const i64 vectors = round_up(count, SPAN) / LANES, span_vectors = SPAN / LANES;
    floats values[LONGEST_RUN / LANES], top = splat(1e-20f), broken = {0};
    for (i64 i = 0; i < vectors; i++) {
        values[i] = round_to(rounding, load_some(x + i * LANES, count - i * LANES, 0));
        top = larger(magnitude(values[i]), top);
        broken += values[i] - values[i];  // NaN if a value is not finite, which only the scale can carry
    }
    Run run = {FORMAT == FP8 && !BF16_DOT ? FP8_FACTOR : 1};
    if (INTEGER) run.scale = lane_max(top) * (1.f / (INT8_ACTIVATIONS ? 127 : 32767)) + lane_sum(broken);
    const float factor = 1 / run.scale;
    words sums = {0};
    for (i64 i = 0; i < vectors; i++) {
        words value = INTEGER ? (words)nearest_integer(values[i] * factor) : (words)values[i] >> 16 * BF16_DOT;
        store_activations(to + i / span_vectors * gap + i % span_vectors * sizeof value / PART_INPUTS, value);
        sums += value;
    }
    if (FORMAT == INT4) {
        // A word's low half sums the first two of each four inputs. With 32 products of at most 8 by 127, each
        // half ends inside int16.
        floats all = CONVERT((ints)sums, floats);
        const int32_t sum = lane_sum(all);
        const int32_t high = HALF_SUMS ? lane_sum(choose((lane_numbers() & 2) != 0, all, splat(0))) : 0;
        run.start = HALF_SUMS ? (uint16_t)(-MIDDLE * (sum - high)) | (uint32_t)(-MIDDLE * high) << 16 : -MIDDLE * sum;
        run.sum = sum * (1.f / ZERO_STEPS);
    }
    return run;
}
