// Where each row of a step stands, and where its keys are: `Rows` and `LayerCache` of operands.py.
#pragma once
#include "simd.h"

typedef struct {
    const int32_t *positions, *block_tables;
    i64 count, width, pages, page_size, offset;
    i64 scratch_first, scratch_stride;  // the first is negative unless the rows are branches
} Rows;

INLINE int is_padding(const Rows *rows, i64 row) { return rows->positions[row] < 0; }
INLINE i64 position_of(const Rows *rows, i64 row) { return rows->positions[row] + rows->offset; }

// How many of the positions that a row sees lie in pages, and how many after those in its scratch slots.
INLINE i64 scratch_count(const Rows *rows) { return rows->scratch_first < 0 ? 0 : rows->offset + 1; }
INLINE i64 paged_count(const Rows *rows, i64 row) { return position_of(rows, row) + 1 - scratch_count(rows); }

INLINE i64 slot_of(const Rows *rows, i64 row, i64 position) {
    i64 past_pages = position - paged_count(rows, row);
    if (past_pages >= 0) return rows->scratch_first + row * rows->scratch_stride + past_pages;
    i64 page = rows->block_tables[row / rows->width * rows->pages + position / rows->page_size];
    return page * rows->page_size + position % rows->page_size;
}

INLINE i64 own_slot(const Rows *rows, i64 row) { return slot_of(rows, row, position_of(rows, row)); }

typedef struct {
    char *keys, *values;
    i64 slots, type, heads, kv_heads, head_dim;
} Cache;
