// Where each row of a step stands, and where its keys are: `BatchLayout` and `LayerCache` of operands.py.
#pragma once
#include "simd.h"

typedef struct {
    const int32_t *positions, *block_tables;
    i64 count, width, pages, page_size, offset;
    i64 scratch_first, scratch_stride;  // the first is negative unless the rows are branches
} BatchLayout;

INLINE int is_padding(const BatchLayout *layout, i64 row) { return layout->positions[row] < 0; }
INLINE i64 position_of(const BatchLayout *layout, i64 row) { return layout->positions[row] + layout->offset; }

// How many of the positions that a row sees lie in pages, and how many after those in its scratch slots.
INLINE i64 scratch_count(const BatchLayout *layout) { return layout->scratch_first < 0 ? 0 : layout->offset + 1; }
INLINE i64 paged_count(const BatchLayout *layout, i64 row) {
    return position_of(layout, row) + 1 - scratch_count(layout);
}

INLINE i64 slot_of(const BatchLayout *layout, i64 row, i64 position) {
    i64 past_pages = position - paged_count(layout, row);
    if (past_pages >= 0) return layout->scratch_first + row * layout->scratch_stride + past_pages;
    i64 page = layout->block_tables[row / layout->width * layout->pages + position / layout->page_size];
    return page * layout->page_size + position % layout->page_size;
}

INLINE i64 own_slot(const BatchLayout *layout, i64 row) { return slot_of(layout, row, position_of(layout, row)); }

typedef struct {
    char *keys, *values;
    i64 slots, type, heads, kv_heads, head_dim;
} Cache;
