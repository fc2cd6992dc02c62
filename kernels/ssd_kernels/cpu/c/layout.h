// Where each row of a step stands, and where its keys are: `BatchLayout` and `LayerCache` of operands.py.
#pragma once
#include "simd.h"

typedef struct {
    const int32_t *positions, *block_tables;
    i64 count, request_count, width, pages, page_size, offset;
    const int32_t *forks, *scratch_slots;  // NULL without scratch slots
    i64 scratch_stride;
    const int32_t *requests, *starts;  // NULL unless the step is packed
} BatchLayout;

INLINE int is_padding(const BatchLayout *layout, i64 row) { return layout->positions[row] < 0; }
INLINE i64 position_of(const BatchLayout *layout, i64 row) { return layout->positions[row] + layout->offset; }

INLINE i64 request_of(const BatchLayout *layout, i64 row) {
    return layout->requests ? layout->requests[row] : row / layout->width;
}
INLINE i64 first_row_of(const BatchLayout *layout, i64 request) {
    return layout->starts ? layout->starts[request] : request * layout->width;
}

// How many of the positions that a row sees lie in pages, and how many after those in its scratch slots.
INLINE i64 paged_count(const BatchLayout *layout, i64 row) {
    return layout->forks ? layout->forks[row] : position_of(layout, row) + 1;
}
INLINE i64 scratch_count(const BatchLayout *layout, i64 row) {
    return position_of(layout, row) + 1 - paged_count(layout, row);
}

INLINE i64 slot_of(const BatchLayout *layout, i64 row, i64 position) {
    i64 past_pages = position - paged_count(layout, row);
    if (past_pages >= 0) return layout->scratch_slots[row * layout->scratch_stride + past_pages];
    i64 page = layout->block_tables[request_of(layout, row) * layout->pages + position / layout->page_size];
    return page * layout->page_size + position % layout->page_size;
}

INLINE i64 own_slot(const BatchLayout *layout, i64 row) { return slot_of(layout, row, position_of(layout, row)); }

typedef struct {
    char *keys, *values;
    i64 slots, type, heads, kv_heads, head_dim;
} Cache;
