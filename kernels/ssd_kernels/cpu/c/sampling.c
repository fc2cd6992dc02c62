// From scores to tokens: noise, the argmax and the rejection rule. reference/noise.py defines the noise.
#include <float.h>

#include "exponential.h"
#include "sampling.h"
#include "team.h"

enum { SHARED_STREAM, ACCEPT_STREAM, PRIVATE_STREAM };
#define NO_TOKEN -1
#define GOLDEN 0x9E3779B9u

INLINE words mix(words x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

typedef struct {
    words inner, outer;
} Noise;

static Noise noise_of(const ScoreRows *c, i64 row, uint32_t stream) {
    const Settings *s = settings_of(c, row);
    const words low = (words){0} + s->seed_low, high = (words){0} + s->seed_high;
    const uint32_t position = position_of(&c->layout, row) + 1;
    return (Noise){mix(mix(mix(mix(low + GOLDEN) + high) + position) + stream),
                   mix(mix(mix(mix(high + 2 * GOLDEN) + low) + stream) + position)};
}

INLINE floats uniforms(Noise noise, uint32_t first_token) {
    words word = mix(mix((lane_numbers() + first_token) * GOLDEN + noise.inner) ^ noise.outer);
    return smaller((CONVERT(word, floats) + 0.5f) * 0x1p-32f, splat(1 - 0x1p-24f));
}

// -log(-log1p(-u)). The quotient restores what rounding 1 - u has lost.
INLINE floats gumbels(floats u) {
    floats rest = 1.f - u;
    return -logarithm((u - (1.f - rest)) / rest - logarithm(rest));
}

static int32_t argmax(const float *line, i64 count) {
    const float top = line_max(line, count);
    const floats just_below = splat(nextafterf(top, -INFINITY));
    for (i64 i = 0; i < count; i += LANES) {
        unsigned found = lanes_above(load_some(line + i, count - i, -INFINITY), just_below);
        if (found) return i + __builtin_ctz(found);
    }
    return 0;
}

typedef struct {
    ScoreRows score_rows;
    int32_t *tokens;
    i64 private;
} Sample;

static void sample_row(const void *job, i64 row, void *own) {
    const Sample *a = job;
    const ScoreRows *c = &a->score_rows;
    const i64 count = c->vocabulary;
    float *line = c->scores + row * c->stride;
    if (is_sampled(c, row)) {
        Noise noise = noise_of(c, row, a->private ? PRIVATE_STREAM + c->layout.positions[row] : SHARED_STREAM);
        for (i64 i = 0; i < count; i += LANES) {
            floats v = load_some(line + i, count - i, -INFINITY);
            if (lanes_above(v, splat(-INFINITY))) store_some(line + i, count - i, v + gumbels(uniforms(noise, i)));
        }
    }
    a->tokens[row] = argmax(line, count);
}

EXPORT_OP(sample, Sample) {
    team->run(team, sample_row, a, a->score_rows.layout.count, a->score_rows.layout.count * a->score_rows.vocabulary);
    return 0;
}

typedef struct {
    const float *logits;
    i64 stride, rows, vocabulary;
    int32_t *tokens;
} MarkNonfinite;

static void mark_row(const void *job, i64 row, void *own) {
    const MarkNonfinite *a = job;
    const float *line = a->logits + row * a->stride;
    ints finite = ~(ints){0};
    for (i64 i = 0; i < a->vocabulary; i += LANES)
        finite &= magnitude(load_some(line + i, a->vocabulary - i, 0)) < INFINITY;
    for (int lane = 0; lane < LANES; lane++)
        if (!finite[lane]) a->tokens[row] = NO_TOKEN;
}

EXPORT_OP(mark_nonfinite, MarkNonfinite) {
    team->run(team, mark_row, a, a->rows, a->rows * a->vocabulary);
    return 0;
}

static void softmax_line(const float *line, i64 count, float *out) {
    const float share = 1 / exponential_sum(line, count, line_max(line, count), 1, out);
    for (i64 i = 0; i < count; i += LANES) store_some(out + i, count - i, load_some(out + i, count - i, 0) * share);
}

typedef struct {
    const float *scores;
    i64 stride;
    float *out;
    i64 out_stride, rows, vocabulary;
} Softmax;

static void softmax_row(const void *job, i64 row, void *own) {
    const Softmax *a = job;
    softmax_line(a->scores + row * a->stride, a->vocabulary, a->out + row * a->out_stride);
}

EXPORT_OP(softmax, Softmax) {
    team->run(team, softmax_row, a, a->rows, a->rows * a->vocabulary);
    return 0;
}

typedef struct {
    ScoreRows score_rows;
    const int32_t *drafted;
    const float *q;
    i64 q_stride, q_columns;
} Reject;

// Turns p into log (p - q)+. Returns whether any of it is finite.
static int take_residual(float *line, i64 count, const float *q, i64 q_columns) {
    unsigned any = 0;
    for (i64 i = 0; i < count; i += LANES) {
        floats proposed = larger(load_some(q + i, q_columns - i, 0), splat(0));  // a NaN counts as 0
        floats left = load_some(line + i, count - i, 0) - proposed;
        any |= lanes_above(left, splat(FLT_MIN));
        store_some(line + i, count - i, choose(left > FLT_MIN, logarithm(left), splat(-INFINITY)));
    }
    return any != 0;
}

static void reject_row(const void *job, i64 row, void *own) {
    const Reject *a = job;
    const ScoreRows *c = &a->score_rows;
    const i64 count = c->vocabulary, token = a->drafted[row];
    if (token < 0 || !is_sampled(c, row)) return;
    float *line = c->scores + row * c->stride;
    const float *q = a->q + row * a->q_stride;
    softmax_line(line, count, line);
    const float uniform = uniforms(noise_of(c, row, ACCEPT_STREAM), 0)[0];
    const int accepted = token < count && uniform * (token < a->q_columns ? q[token] : 0) < line[token];
    if (!accepted && take_residual(line, count, q, a->q_columns)) return;
    for (i64 i = 0; i < count; i += LANES) store_some(line + i, count - i, splat(-INFINITY));
    if (token < count) line[token] = 0;
}

EXPORT_OP(reject, Reject) {
    team->run(team, reject_row, a, a->score_rows.layout.count, a->score_rows.layout.count * a->score_rows.vocabulary);
    return 0;
}
