// Chooses each row's experts, and adds up what they return: `Routing` of operands.py.
#include "exponential.h"
#include "layout.h"
#include "team.h"

typedef struct {
    int32_t *experts;
    float *weights;
    int32_t *choices, *starts;
    i64 rows, active, count;  // count: of experts
} Routing;

typedef struct {
    BatchLayout layout;
    Routing routing;
    const float *logits;
    i64 stride, normalise;
} Route;

INLINE int ranks_above(float logit, float other) { return logit > other || (logit != logit && other == other); }

static void route_row(const void *job, i64 row, void *own) {
    const Route *a = job;
    const i64 active = a->routing.active, count = a->routing.count;
    const float *logits = a->logits + row * a->stride;
    int32_t *best = a->routing.experts + row * active;
    float *weights = a->routing.weights + row * active;
    if (is_padding(&a->layout, row)) {
        for (i64 j = 0; j < active; j++) best[j] = -1, weights[j] = 0;
        return;
    }
    for (i64 expert = 0; expert < count; expert++) {  // an insertion sort that keeps the best
        i64 place = least(expert, active);
        for (; place > 0 && ranks_above(logits[expert], weights[place - 1]); place--)
            if (place < active) best[place] = best[place - 1], weights[place] = weights[place - 1];
        if (place < active) best[place] = expert, weights[place] = logits[expert];
    }
    const float top = weights[0];
    double sum = exponential_sum(weights, active, top, 1, weights);
    if (!a->normalise) sum = exponential_sum(logits, count, top, 1, NULL);
    for (i64 j = 0; j < active; j++) weights[j] = weights[j] / sum + (top - top);  // a NaN is kept
}

// A counting sort. Each start first marks its expert's end, and moves back as the choices are placed.
static void sort_choices(const Routing *r) {
    const i64 choices = r->rows * r->active;
    memset(r->starts, 0, (r->count + 1) * sizeof *r->starts);
    for (i64 i = 0; i < choices; i++)
        if (r->experts[i] >= 0) r->starts[r->experts[i]]++;
    for (i64 expert = 0; expert < r->count; expert++) r->starts[expert + 1] += r->starts[expert];
    for (i64 i = choices - 1; i >= 0; i--)
        if (r->experts[i] >= 0) r->choices[--r->starts[r->experts[i]]] = i;
}

EXPORT_OP(route, Route) {
    team->run(team, route_row, a, a->routing.rows, a->routing.rows * a->routing.count * a->routing.active);
    sort_choices(&a->routing);
    return 0;
}

typedef struct {
    Routing routing;
    const float *products;
    i64 product_stride;
    float *out;
    i64 out_stride, hidden;
} SumExperts;

static void sum_experts_row(const void *job, i64 row, void *own) {
    const SumExperts a = *(const SumExperts *)job;
    const i64 first = row * a.routing.active, chosen = a.routing.experts[first] < 0 ? 0 : a.routing.active;
    for (i64 i = 0; i < a.hidden; i += LANES) {
        floats sum = {0};
        for (i64 j = first; j < first + chosen; j++) {
            floats product = load_some(a.products + j * a.product_stride + i, a.hidden - i, 0);
            sum = multiply_add(splat(a.routing.weights[j]), product, sum);
        }
        store_some(a.out + row * a.out_stride + i, a.hidden - i, sum);
    }
}

EXPORT_OP(sum_experts, SumExperts) {
    team->run(team, sum_experts_row, a, a->routing.rows, a->routing.rows * a->routing.active * a->hidden);
    return 0;
}
