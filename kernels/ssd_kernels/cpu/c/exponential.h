// exp and log on vectors, good to about two units in the last place, and the sums of a softmax.
#pragma once
#include "simd.h"

#define LN2_HIGH 0.693359375f  // few enough bits that its multiples are exact
#define LN2_LOW -2.12194440e-4f

// exp(x), and exactly 0 below -87.
INLINE floats exponential(floats x) {
    floats held = smaller(splat(88), larger(splat(-87), x));
    floats shifted = multiply_add(held, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
    floats r = multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), held));
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    floats sum = splat(1.f / 5040);
    UNROLLED for (int i = 0; i < 7; i++) sum = multiply_add(sum, r, splat(taylor[i]));
    return choose(x < -87.f, splat(0), sum * (floats)(((words)shifted + 127) << 23));
}

// For positive normal numbers: x = m * 2^n with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
INLINE floats logarithm(floats x) {
    ints power = ((ints)x - (ints)splat(0.70710678f)) >> 23;
    floats m = (floats)((words)x - ((words)power << 23)), n = CONVERT(power, floats);
    floats s = (m - 1.f) / (m + 1.f), square = s * s;
    static const float series[] = {2.f / 7, 2.f / 5, 2.f / 3, 2};
    floats sum = splat(2.f / 9);
    UNROLLED for (int i = 0; i < 4; i++) sum = multiply_add(sum, square, splat(series[i]));
    return multiply_add(n, splat(LN2_HIGH), multiply_add(n, splat(LN2_LOW), sum * s));
}

// The largest value, ignoring NaN.
static inline float line_max(const float *line, i64 count) {
    floats top[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    i64 i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLLED for (int j = 0; j < 4; j++) top[j] = larger(load(line + i + j * LANES), top[j]);
    for (; i < count; i += LANES) top[0] = larger(load_some(line + i, count - i, -INFINITY), top[0]);
    return lane_max(larger(larger(top[0], top[1]), larger(top[2], top[3])));
}

#define SUM_RUN 512  // values summed in fp32 before they join a double, so that a long tail is not lost

// The sum of exp((line - top) * scale). The terms go to `out`, which may be `line` or NULL.
static inline double exponential_sum(const float *line, i64 count, float top, float scale, float *out) {
    double total = 0;
    for (i64 run = 0; run < count; run += SUM_RUN) {
        floats sum = {0};
        for (i64 i = run; i < least(run + SUM_RUN, count); i += LANES) {
            floats term = exponential((load_some(line + i, count - i, -INFINITY) - top) * scale);
            if (out) store_some(out + i, count - i, term);
            sum += term;
        }
        total += lane_sum(sum);
    }
    return total;
}
