// The ops that work on one row at a time: RMSNorm, and RoPE with the KV write.
#include "formats.h"
#include "layout.h"
#include "team.h"

static void normalise(const float *x, const float *weight, i64 count, double eps, float *out) {
    floats squares[2] = {{0}, {0}};
    for (i64 i = 0; i < count; i += 2 * LANES)
        UNROLLED for (int j = 0; j < 2; j++) {
            floats v = load_some(x + i + j * LANES, count - i - j * LANES, 0);
            squares[j] = multiply_add(v, v, squares[j]);
        }
    float scale = 1 / sqrt((double)lane_sum(squares[0] + squares[1]) / count + eps);
    for (i64 i = 0; i < count; i += LANES)
        store_some(out + i, count - i, load_some(x + i, count - i, 0) * scale * load_some(weight + i, count - i, 0));
}

typedef struct {
    const float *parts;
    i64 part_count, rows, hidden;
    float *residual;
    i64 residual_stride;
    float *out;
    i64 out_stride;
    const float *weight;
    double eps;
    i64 first;
    const float *post_norm;  // may be NULL
} AddNorm;

// out = start + each of the parts in turn. A start of NULL is zero.
static void add_parts(const float *start, const float *parts, i64 count, i64 gap, i64 hidden, float *out) {
    for (i64 i = 0; i < hidden; i += LANES) {
        floats sum = start ? load_some(start + i, hidden - i, 0) : splat(0);
        for (i64 part = 0; part < count; part++) sum += load_some(parts + part * gap + i, hidden - i, 0);
        store_some(out + i, hidden - i, sum);
    }
}

static void add_norm_row(const void *job, i64 row, void *own) {
    const AddNorm a = *(const AddNorm *)job;
    float *residual = a.residual + row * a.residual_stride;
    const float *parts = a.parts + row * a.hidden;
    i64 count = a.part_count;
    if (a.post_norm) {
        add_parts(NULL, parts, count, a.rows * a.hidden, a.hidden, own);
        normalise(own, a.post_norm, a.hidden, a.eps, own);
        parts = own, count = 1;
    }
    add_parts(a.first ? NULL : residual, parts, count, a.rows * a.hidden, a.hidden, residual);
    normalise(residual, a.weight, a.hidden, a.eps, a.out + row * a.out_stride);
}

EXPORT_OP(add_rms_norm, AddNorm) {
    if (team->reserve(team, 0, a->hidden * sizeof(float))) return NO_MEMORY;
    team->run(team, add_norm_row, a, a->rows, a->rows * a->hidden);
    return 0;
}

typedef struct {
    BatchLayout layout;
    Cache cache;
    float *qkv;
    i64 stride;
    const float *rope;
    i64 rope_stride;
    const float *query_weight, *key_weight;  // NULL without a head norm
    double eps;
} RopeWrite;

static void rotate(const float *head, const float *angles, i64 half, float *out) {
    for (i64 i = 0; i < half; i += LANES) {
        i64 left = half - i;
        floats low = load_some(head + i, left, 0), high = load_some(head + half + i, left, 0);
        floats cosine = load_some(angles + i, left, 0), sine = load_some(angles + half + i, left, 0);
        store_some(out + i, left, multiply_add(low, cosine, -high * sine));
        store_some(out + half + i, left, multiply_add(high, cosine, low * sine));
    }
}

static void write_head(i64 type, const float *head, i64 size, char *slot) {
    for (i64 i = 0; i < size; i += LANES) store_as(type, slot, i, size, load_some(head + i, size - i, 0));
}

static void rope_write_row(const void *job, i64 row, void *own) {
    const RopeWrite *a = job;
    const Cache *cache = &a->cache;
    if (is_padding(&a->layout, row)) return;
    const i64 size = cache->head_dim, slot = own_slot(&a->layout, row);
    const float *angles = a->rope + position_of(&a->layout, row) * a->rope_stride;
    float *head = a->qkv + row * a->stride;
    for (i64 h = 0; h < cache->heads; h++, head += size) {
        if (a->query_weight) normalise(head, a->query_weight, size, a->eps, head);
        rotate(head, angles, size / 2, head);
    }
    for (i64 h = 0; h < cache->kv_heads; h++, head += size) {
        i64 at = (h * cache->slots + slot) * size * type_bytes(cache->type);
        if (a->key_weight) normalise(head, a->key_weight, size, a->eps, own);
        rotate(a->key_weight ? own : head, angles, size / 2, own);
        write_head(cache->type, own, size, cache->keys + at);
        write_head(cache->type, head + cache->kv_heads * size, size, cache->values + at);
    }
}

EXPORT_OP(rope_write, RopeWrite) {
    if (team->reserve(team, 0, a->cache.head_dim * sizeof(float))) return NO_MEMORY;
    team->run(team, rope_write_row, a, a->layout.count, a->layout.count * a->stride);
    return 0;
}
