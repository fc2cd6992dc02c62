// Rounds floats to int8, or to int4 with fitted zero points, step for step as rounding.py does.
#include "panels.h"
#include "team.h"

#define SMALLEST_SCALE 0x1p-24f
#define REFITS 2

typedef struct {
    const char *matrix;
    i64 row_bytes, type, rows, inputs, group, scale_type;
    const float *importance;  // for int4, padded to whole groups
    char *values, *scales;
    uint8_t *zeros;
} Round;

typedef struct {
    floats scale, zero, score;
} Line;

// One group of each of LANES rows.
typedef struct {
    const floats *weights;
    const float *importance;
    i64 count;
    floats total, mean;
} Group;

INLINE floats nearest(floats v, float low, float high) {
    return smaller(larger(v, splat(low)), splat(high)) + 0x1.8p23f - 0x1.8p23f;
}

// `broken` is NaN if a weight is not finite. It makes the scale NaN, since integers cannot be.
INLINE floats stored_scale(const Round *a, floats scale, floats broken) {
    return round_to(a->scale_type, larger(scale, splat(SMALLEST_SCALE)) + broken);
}

INLINE void store_scale(const Round *a, i64 row, i64 first, float scale) {
    const i64 at = row * ceil_div(a->inputs, a->group) + first / a->group;
    store_as(a->scale_type, a->scales, at, at + 1, splat(scale));
}

static void round_int8(const void *job, i64 row, void *own) {
    const Round *a = job;
    const char *weights = a->matrix + row * a->row_bytes;
    for (i64 first = 0; first < a->inputs; first += a->group) {
        const i64 end = least(first + a->group, a->inputs);
        floats top = {0}, broken = {0};
        for (i64 k = first; k < end; k += LANES) {
            const floats weight = load_as(a->type, weights, k, end);
            top = larger(magnitude(weight), top);
            broken += weight - weight;
        }
        const floats scale = stored_scale(a, splat(lane_max(top) * (1.f / 127)), splat(lane_sum(broken)));
        store_scale(a, row, first, scale[0]);
        for (i64 k = first; k < end; k += LANES) {
            const floats levels = nearest(load_as(a->type, weights, k, end) * (1.f / scale[0]), -127, 127);
            const bytes values = narrow_to_bytes((words)CONVERT(levels, ints));
            if (end - k >= LANES) memcpy(a->values + row * a->inputs + k, &values, LANES);
            else memcpy(a->values + row * a->inputs + k, &values, end - k);
        }
    }
}

INLINE Line grid(floats low, floats high) {
    const floats scale = larger((high - low) * (1.f / 15), splat(SMALLEST_SCALE));
    return (Line){scale, -low / scale};
}

// Rounds to `tried`, fits a line to the result, and keeps it where it beats `best`.
static void refit(const Group *g, Line tried, Line *best) {
    const floats inverse = 1.f / tried.scale, shift = tried.zero - (float)MIDDLE;
    floats levels = {0}, squares = {0}, products = {0};
    for (i64 i = 0; i < g->count; i++) {
        const floats level = nearest(g->weights[i] * inverse + shift, -MIDDLE, 15 - MIDDLE);
        const floats counted = g->importance[i] * level;
        levels += counted;
        squares += counted * level;
        products += counted * g->weights[i];
    }
    const floats centre = levels / g->total, covariance = products - levels * g->mean;
    const floats scale = covariance / (squares - levels * centre);
    const floats zero = centre - g->mean / scale + (float)MIDDLE, score = covariance * scale;
    const ints sound = (scale > 0.5f * tried.scale) & (scale < 2.f * tried.scale) & (zero >= 0.f) & (zero <= 15.f);
    const ints better = sound & (score > best->score);
    best->scale = choose(better, scale, best->scale);
    best->zero = choose(better, zero, best->zero);
    best->score = choose(better, score, best->score);
}

static Line fitted(const Round *a, const floats *weights, const float *importance) {
    static const float shares[4] = {1.03f, 0.97f, 0.91f, 0.85f};
    Group g = {weights, importance, a->group};
    floats low = {0}, high = {0}, weighted = {0}, broken = {0};
    for (i64 i = 0; i < g.count; i++) {
        low = smaller(weights[i], low);
        high = larger(weights[i], high);
        g.total += importance[i];
        weighted += importance[i] * weights[i];
        broken += weights[i] - weights[i];
    }
    g.mean = weighted / g.total;
    Line best = grid(low, high);
    for (int i = 0; i < 16; i++) refit(&g, grid(low * shares[i / 4], high * shares[i % 4]), &best);
    for (int i = 0; i < REFITS; i++) refit(&g, best, &best);
    return (Line){stored_scale(a, best.scale, broken), nearest(best.zero * (float)ZERO_STEPS, 0, 255)};
}

static void round_int4(const void *job, i64 task, void *own) {
    const Round *a = job;
    const i64 row = task * LANES, rows = least(LANES, a->rows - row), value_bytes = ceil_div(a->inputs, 2);
    floats *weights = own;
    for (i64 first = 0; first < a->inputs; first += a->group) {
        for (i64 k = 0; k < a->group; k += LANES) {
            for (i64 r = 0; r < LANES; r++)
                weights[k + r] = load_as(a->type, a->matrix + (row + r % rows) * a->row_bytes, first + k, a->inputs);
            transpose(weights + k);
        }
        const Line line = fitted(a, weights, a->importance + first);
        const floats inverse = 1.f / line.scale, zero = line.zero * (1.f / ZERO_STEPS);
        for (i64 k = first; k < least(first + a->group, a->inputs); k += 8) {
            words word = {0};
            for (i64 i = 0; i < least(8, a->inputs - k); i++)
                word |= (words)CONVERT(nearest(weights[k - first + i] * inverse + zero, 0, 15), ints) << 4 * i;
            for (i64 r = 0; r < rows; r++)
                for (i64 i = 0; i < least(4, value_bytes - k / 2); i++)
                    a->values[(row + r) * value_bytes + k / 2 + i] = word[r] >> 8 * i;
        }
        for (i64 r = 0; r < rows; r++) {
            store_scale(a, row + r, first, line.scale[r]);
            a->zeros[(row + r) * ceil_div(a->inputs, a->group) + first / a->group] = line.zero[r];
        }
    }
}

EXPORT_OP(round_rows, Round) {
    if (team->reserve(team, 0, a->zeros ? a->group * sizeof(floats) : 0)) return NO_MEMORY;
    if (a->zeros) team->run(team, round_int4, a, ceil_div(a->rows, LANES), 16 * a->rows * a->inputs);
    else team->run(team, round_int8, a, a->rows, a->rows * a->inputs);
    return 0;
}
