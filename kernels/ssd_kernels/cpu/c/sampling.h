// What the sampling ops share: each row's settings, and picking a line's largest values without a sort.
#pragma once
#include "layout.h"

#define MAX_BANNED 36

// A row of settings.py.
typedef struct {
    float temperature, top_p, min_p, repetition, presence, frequency;
    int32_t top_k;
    uint32_t seed_low, seed_high;
    int32_t prompt_length, ban_until, banned_count, banned[MAX_BANNED];
} Settings;

typedef struct {
    BatchLayout layout;
    const Settings *settings;
    float *scores;
    i64 stride, vocabulary;
} ScoreRows;

INLINE const Settings *settings_of(const ScoreRows *c, i64 row) { return c->settings + request_of(&c->layout, row); }

INLINE int is_sampled(const ScoreRows *c, i64 row) {
    return !is_padding(&c->layout, row) && settings_of(c, row)->temperature > 0;
}

typedef struct {
    float score;
    int32_t token;
} ScoredToken;

INLINE int is_worse(ScoredToken a, ScoredToken b) {
    return a.score < b.score || (a.score == b.score && a.token > b.token);
}

// Puts `entry` in place of the root of a heap whose root is its worst entry.
static inline void replace_worst(ScoredToken *heap, i64 size, ScoredToken entry) {
    i64 at = 0;
    for (i64 child; (child = 2 * at + 1) < size; at = child) {
        if (child + 1 < size && is_worse(heap[child + 1], heap[child])) child++;
        if (!is_worse(heap[child], entry)) break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

// Fills a heap with the `size` best tokens but `skipped`. Places left over have a score of -inf.
static inline void select_best(const float *line, i64 count, i64 skipped, ScoredToken *heap, i64 size) {
    for (i64 i = 0; i < size; i++) heap[i] = (ScoredToken){-INFINITY, 0};
    for (i64 i = 0; size && i < count; i += LANES) {
        unsigned above = lanes_above(load_some(line + i, count - i, -INFINITY), splat(heap->score));
        for (; above; above &= above - 1) {
            i64 token = i + __builtin_ctz(above);
            if (token != skipped && line[token] > heap->score)
                replace_worst(heap, size, (ScoredToken){line[token], token});
        }
    }
}

// Does `select_best`, and puts the best first.
static inline void list_best(const float *line, i64 count, i64 skipped, ScoredToken *list, i64 size) {
    select_best(line, count, skipped, list, size);
    while (--size > 0) {
        ScoredToken worst = list[0];
        replace_worst(list, size, list[size]);
        list[size] = worst;
    }
}
