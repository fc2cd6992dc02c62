// Paged grouped-query attention, with branches, trees and windows.
//
// A task takes one KV head and some rows of one request, so that all their queries share each key and value
// that it widens. It finds every score first and then takes an exact softmax. A score is one chain of sums
// over the head, and an output is one chain over the positions, so neither depends on how keys are grouped
// or on where they are stored.
#include "exponential.h"
#include "formats.h"
#include "layout.h"
#include "team.h"

#define BLOCK_QUERIES 6
#define STRIP_VECTORS (ACCUMULATORS / BLOCK_QUERIES)
#define STRIP (STRIP_VECTORS * LANES)  // columns of a product that stay in registers

typedef struct {
    BatchLayout layout;
    Cache cache;
    const float *queries;
    i64 query_stride;
    float *out;
    i64 out_stride, window;
    i64 tile_queries, tile_values, prefetch;
} Attention;

typedef struct {
    const Attention *a;
    const i64 *task_starts;  // the first row of each of a head's tasks, then the number of rows
    i64 head_tasks, group, task_rows;
    i64 dim;     // the head, padded to whole strips
    i64 length;  // floats from one query's scores to the next's
} Job;

// One thread's workspace. All but the last two have a line for each query of the task.
typedef struct {
    float *queries, *sums, *scores, *branch_weights, *row_sum, *widened;
    const char **slots;
} Workspace;

// Where keys or values lie: `shift` bytes after each of `slots`, which may be read `prefetch` past `count`.
typedef struct {
    const char **slots;
    i64 count, shift;
} KeyRun;

// c[queries][STRIP] (+)= a[queries][depth] @ b[depth][STRIP]
typedef struct {
    const float *a, *b;
    float *c;
    i64 a_stride, b_stride, c_stride, depth;
    int fresh;
} Product;

INLINE void multiply_block(const int queries, const Product *p, const float *a, float *c) {
    floats sums[BLOCK_QUERIES][STRIP_VECTORS];
    UNROLLED for (int q = 0; q < queries; q++)
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
            sums[q][v] = p->fresh ? splat(0) : load(c + q * p->c_stride + v * LANES);
    const float *b = p->b;
    for (i64 i = 0; i < p->depth; i++, b += p->b_stride)
        UNROLLED for (int q = 0; q < queries; q++)
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
                sums[q][v] = multiply_add(splat(a[q * p->a_stride + i]), load(b + v * LANES), sums[q][v]);
    UNROLLED for (int q = 0; q < queries; q++)
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) store(c + q * p->c_stride + v * LANES, sums[q][v]);
}

static void multiply(const Product p, i64 queries) {
    for (i64 q = 0; q < queries; q += BLOCK_QUERIES) {
        const float *a = p.a + q * p.a_stride;
        float *c = p.c + q * p.c_stride;
        switch (queries - q) {
            case 1: multiply_block(1, &p, a, c); break;
            case 2: multiply_block(2, &p, a, c); break;
            case 3: multiply_block(3, &p, a, c); break;
            case 4: multiply_block(4, &p, a, c); break;
            case 5: multiply_block(5, &p, a, c); break;
            default: multiply_block(BLOCK_QUERIES, &p, a, c);
        }
    }
}

INLINE void prefetch_head(const char *head, i64 bytes) {
    for (i64 at = 0; at < bytes; at += LINE) __builtin_prefetch(head + at);
}

// to[element][STRIP] = a vector's worth of keys.
static void transpose_keys(const Cache *cache, const char **keys, float *to) {
    const i64 size = cache->head_dim, type = cache->type;
    floats square[LANES];
    i64 at = 0;
    for (; type == BF16 && at + 2 * LANES <= size; at += 2 * LANES) {
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(keys[i] + 2 * at);
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++) {
            store(to + (at + 2 * i) * STRIP, first_of_pair(square[i]));
            store(to + (at + 2 * i + 1) * STRIP, second_of_pair(square[i]));
        }
    }
    for (; at < size; at += LANES) {
        floats read[LANES];
        for (int i = 0; i < LANES; i++) read[i] = load_as(type, keys[i], at, size);
        transpose(read);
        UNROLLED for (int i = 0; i < LANES; i++) store(to + (at + i) * STRIP, read[i]);
    }
}

// Scores queries against keys, in whole strips: up to STRIP - 1 meaningless scores follow the last key's.
static void score(const Job *job, const Workspace *s, KeyRun keys, i64 query, i64 queries, i64 position) {
    const Cache *cache = &job->a->cache;
    const i64 bytes = cache->head_dim * type_bytes(cache->type), ahead = job->a->prefetch;
    for (i64 first = 0; first < keys.count; first += STRIP) {
        for (i64 key = first; key < least(first + STRIP, keys.count); key += LANES) {
            for (i64 i = 0; ahead && i < LANES; i++) prefetch_head(keys.slots[key + i + ahead], bytes);
            transpose_keys(cache, keys.slots + key, s->widened + key - first);
        }
        float *scores = s->scores + query * job->length + position + first;
        multiply((Product){s->queries + query * job->dim, s->widened, scores, job->dim, STRIP, job->length,
                           cache->head_dim, 1},
                 queries);
    }
}

INLINE void widen_values(const i64 type, const Job *job, KeyRun values, float *to) {
    const i64 size = job->a->cache.head_dim, ahead = job->a->prefetch, dim = job->dim;
    for (i64 i = 0; i < values.count; i++) {
        if (ahead) prefetch_head(values.slots[i + ahead] + values.shift, size * type_bytes(type));
        const char *value = values.slots[i] + values.shift;
        i64 at = 0;
        for (; at + STRIP <= size; at += STRIP)
            UNROLLED for (int v = 0; v < STRIP; v += LANES)
                store(to + i * dim + at + v, load_as(type, value + at * type_bytes(type), v, STRIP));
        for (; at < dim; at += LANES) store(to + i * dim + at, load_as(type, value, at, size));
    }
}

static void sum_values(const Job *job, const Workspace *s, KeyRun values, const float *weights, i64 stride, i64 query,
                i64 queries) {
    const i64 type = job->a->cache.type, chunk = job->a->tile_values;
    for (i64 first = 0; first < values.count; first += chunk) {
        KeyRun part = {values.slots + first, least(chunk, values.count - first), values.shift};
        if (type == BF16) widen_values(BF16, job, part, s->widened);
        else if (type == FP16) widen_values(FP16, job, part, s->widened);
        else widen_values(FP32, job, part, s->widened);
        for (i64 at = 0; at < job->dim; at += STRIP)
            multiply((Product){weights + first, s->widened + at, s->sums + query * job->dim + at, stride,
                               job->dim, job->dim, part.count, 0},
                     queries);
    }
}

// Lists `count` keys from position `first` of a row, which lie either all in pages or all in scratch slots.
static KeyRun locate(const Job *job, const char **slots, i64 head, i64 row, i64 first, i64 count) {
    const Attention *a = job->a;
    const i64 bytes = a->cache.head_dim * type_bytes(a->cache.type);
    const i64 adjacent = first < paged_count(&a->layout, row) ? a->layout.page_size : 1;
    for (i64 i = 0; i < count;) {
        const char *key = a->cache.keys + (head * a->cache.slots + slot_of(&a->layout, row, first + i)) * bytes;
        const i64 end = least(count, i + adjacent - (first + i) % adjacent);
        for (; i < end; i++, key += bytes) slots[i] = key;
    }
    for (i64 i = count; count && i < count + LANES + a->prefetch; i++) slots[i] = slots[count - 1];
    return (KeyRun){slots, count, a->cache.values - a->cache.keys};
}

// Divides `own` into the workspace's parts, and returns its size in bytes.
static i64 plan_workspace(const Job *job, void *own, Workspace *s) {
    const Attention *a = job->a;
    const i64 queries = job->task_rows * job->group;
    float **parts[] = {&s->queries, &s->sums, &s->scores, &s->branch_weights, &s->row_sum, &s->widened};
    const i64 sizes[] = {queries * job->dim, queries * job->dim, queries * job->length,
                         queries * a->layout.scratch_stride, queries, most(STRIP, a->tile_values) * job->dim};
    i64 used = 0;
    for (int i = 0; i < 6; used += round_up(sizes[i++] * sizeof(float), LINE))
        *parts[i] = (float *)((uintptr_t)own + used);
    s->slots = (const char **)((uintptr_t)own + used);
    return used + 2 * (job->length + LANES + a->prefetch) * sizeof(char *);
}

INLINE i64 first_seen(const Attention *a, i64 row) {
    return a->window ? most(0, position_of(&a->layout, row) + 1 - a->window) : 0;
}

// Turns a query's scores, which begin at position `base`, into weights. Those of scratch keys move aside, and
// keys that only other rows see get zero, which leaves a sum as it was.
static void softmax_scores(const Job *job, const Workspace *s, i64 query, i64 row, i64 base, i64 all_paged) {
    const BatchLayout *layout = &job->a->layout;
    const i64 own_paged = paged_count(layout, row) - base, branch = scratch_count(layout, row);
    const i64 unseen = first_seen(job->a, row) - base, seen = round_up(own_paged + branch - unseen, LANES);
    float *scores = s->scores + query * job->length, scale = 1 / sqrt(job->a->cache.head_dim);
    store(scores + own_paged + branch, splat(-INFINITY));
    s->row_sum[query] = exponential_sum(scores + unseen, seen, line_max(scores + unseen, seen), scale, scores + unseen);
    memset(scores, 0, unseen * sizeof(float));
    memcpy(s->branch_weights + query * layout->scratch_stride, scores + own_paged, branch * sizeof(float));
    memset(scores + own_paged, 0, (all_paged - own_paged) * sizeof(float));
}

static void attend(const void *shared, i64 task, void *own) {
    const Job *job = shared;
    const Attention *a = job->a;
    const BatchLayout *layout = &a->layout;
    const i64 group = job->group, size = a->cache.head_dim, stride = layout->scratch_stride;
    // Heads come first, so that each thread's range has its share of the long and the short contexts.
    const i64 head = task / job->head_tasks, *rows = job->task_starts + task % job->head_tasks;
    const i64 first = rows[0], end = rows[1];
    Workspace s;
    plan_workspace(job, own, &s);

    i64 live[job->task_rows], count = 0, farthest = first, paged = 0, base = INT64_MAX;
    for (i64 row = first; row < end; row++) {
        if (is_padding(layout, row)) {
            memset(a->out + row * a->out_stride + head * group * size, 0, group * size * sizeof(float));
            continue;
        }
        for (i64 g = 0; g < group; g++)
            memcpy(s.queries + (count * group + g) * job->dim,
                   a->queries + row * a->query_stride + (head * group + g) * size, size * sizeof(float));
        if (paged_count(layout, row) > paged) paged = paged_count(layout, farthest = row);
        base = least(base, least(first_seen(a, row), paged_count(layout, row)));
        live[count++] = row;
    }
    if (!count) return;

    const KeyRun pages = locate(job, s.slots, head, farthest, base, paged - base);
    const char **branch_slots = s.slots + job->length + LANES + a->prefetch;
    score(job, &s, pages, 0, count * group, 0);
    for (i64 i = 0; i < least(a->prefetch, pages.count); i++)
        prefetch_head(pages.slots[i] + pages.shift, size * type_bytes(a->cache.type));
    for (i64 i = 0; i < count; i++) {
        const i64 fork = paged_count(layout, live[i]), branch = scratch_count(layout, live[i]);
        score(job, &s, locate(job, branch_slots, head, live[i], fork, branch), i * group, group, fork - base);
        for (i64 g = 0; g < group; g++) softmax_scores(job, &s, i * group + g, live[i], base, pages.count);
    }

    memset(s.sums, 0, count * group * job->dim * sizeof(float));
    sum_values(job, &s, pages, s.scores, job->length, 0, count * group);
    for (i64 i = 0; i < count; i++) {
        const i64 fork = paged_count(layout, live[i]), branch = scratch_count(layout, live[i]);
        KeyRun values = locate(job, branch_slots, head, live[i], fork, branch);
        sum_values(job, &s, values, s.branch_weights + i * group * stride, stride, i * group, group);
        float *out = a->out + live[i] * a->out_stride + head * group * size;
        for (i64 query = i * group; query < (i + 1) * group; query++, out += size)
            for (i64 at = 0; at < size; at += LANES)
                store_some(out + at, size - at, load(s.sums + query * job->dim + at) / s.row_sum[query]);
    }
}

// Divides each request's rows evenly between as few tasks as the tile allows.
static void plan_tasks(Job *job, i64 *starts) {
    const BatchLayout *layout = &job->a->layout;
    for (i64 request = 0; request < layout->request_count; request++) {
        const i64 first = first_row_of(layout, request), rows = first_row_of(layout, request + 1) - first;
        const i64 tasks = ceil_div(rows, job->task_rows);
        for (i64 task = 0; task < tasks; task++) starts[job->head_tasks++] = first + task * rows / tasks;
    }
    starts[job->head_tasks] = layout->count;
    job->task_starts = starts;
}

EXPORT_OP(attention, Attention) {
    const BatchLayout *layout = &a->layout;
    Job job = {a, .group = a->cache.heads / a->cache.kv_heads, .dim = round_up(a->cache.head_dim, STRIP)};
    job.task_rows = least(layout->width, most(1, a->tile_queries / job.group));
    i64 longest = 0;
    for (i64 row = 0; row < layout->count; row++) longest = most(longest, position_of(layout, row) + 1);
    job.length = round_up(longest + STRIP, 32) + 16;  // an odd number of cache lines spreads over the sets
    const i64 own_bytes = plan_workspace(&job, NULL, &(Workspace){0});
    if (team->reserve(team, (layout->count + 1) * sizeof(i64), own_bytes)) return NO_MEMORY;
    plan_tasks(&job, team->shared);
    const i64 tasks = a->cache.kv_heads * job.head_tasks;
    const i64 seen = a->window ? least(a->window, longest) : longest;
    team->run(team, attend, &job, tasks, layout->count * a->cache.heads * seen * a->cache.head_dim);
    return 0;
}
