// Writes weights into panels, and reads rows of an embedding table back out of them.
#include "panels.h"
#include "team.h"

typedef struct {
    Packed weight;
    const char *matrix;
    i64 row_bytes, type;
} Pack;

INLINE void store_step(i64 format, char *step, i64 lane, floats first, floats second) {
    if (format == BF16) {
        store(step + 4 * lane, (floats)((words)round_to_bf16(first) >> 16 | (words)round_to_bf16(second)));
    } else {
        store_as(format, step, lane, 2 * PANEL, first);
        store_as(format, step, PANEL + lane, 2 * PANEL, second);
    }
}

static void pack_floats(const Pack *a, const char *rows, i64 real, char *panel, i64 lane) {
    const Packed *w = &a->weight;
    for (i64 k = 0; k < round_up(w->inputs, SPAN); k += LANES) {
        floats square[LANES];
        for (i64 i = 0; i < LANES; i++)
            square[i] = i < real ? load_as(a->type, rows + i * a->row_bytes, k, w->inputs) : splat(0);
        transpose(square);
        for (i64 i = 0; i < LANES; i += 2)
            store_step(w->format, panel + (k + i) * PANEL * type_bytes(w->format), lane, square[i], square[i + 1]);
    }
}

// Writes one word of each row: an int4 step, or two steps of pairs.
INLINE void store_words(const Packed *w, char *line, i64 lane, words values) {
    if (w->format == INT4) {
        words placed = {0};
        UNROLLED for (int i = 0; i < 8; i++) placed |= (values >> 4 * i & 15) << nibble_shift(w->int8_activations, i);
        store(line + 4 * lane, (floats)placed);
    } else {
        halves pairs[2] = {narrow(values), narrow(values >> 16)};
        for (int step = 0; step < 2; step++) memcpy(line + 2 * (step * PANEL + lane), pairs + step, sizeof *pairs);
    }
}

static void pack_values(const Pack *a, const char *rows, i64 real, char *panel, i64 lane) {
    const Packed *w = &a->weight;
    const i64 used = ceil_div(w->inputs * type_bits(w->format), 8), lines = panel_bytes(w) / LINE;
    for (i64 line = 0; 4 * line < used; line += LANES) {
        floats square[LANES] = {0};
        for (i64 i = 0; i < real; i++) {
            const char *from = rows + i * a->row_bytes + 4 * line;
            if (used - 4 * line >= (i64)sizeof(floats)) square[i] = load(from);
            else memcpy(square + i, from, used - 4 * line);
        }
        transpose(square);
        for (i64 i = 0; i < least(LANES, lines - line); i++)
            store_words(w, panel + (line + i) * LINE, lane, (words)square[i]);
    }
}

static void pack_panel(const void *job, i64 panel, void *own) {
    const Pack *a = job;
    const Packed *w = &a->weight;
    i64 half = w->gated && panel >= w->panels / 2, first = (panel - half * w->panels / 2) * PANEL;
    for (i64 lane = 0; lane < PANEL; lane += LANES) {
        const char *rows = a->matrix + (half * w->outputs + first + lane) * a->row_bytes;
        i64 real = least(LANES, w->outputs - first - lane);
        (w->scales ? pack_values : pack_floats)(a, rows, real, w->data + panel * panel_bytes(w), lane);
    }
}

EXPORT_OP(pack, Pack) {
    team->run(team, pack_panel, a, a->weight.panels, a->weight.inputs * a->weight.outputs);
    return 0;
}

typedef struct {
    Packed table;
    const int32_t *tokens;
    float *out;
    i64 stride, rows, first_token;
    double scale;
} Embed;

// One vector of a row, from input `start` on, as stored: before any scale or zero point.
static floats stored_values(const Packed *w, const void *panel, i64 lane, i64 start) {
    float values[LANES];
    uint16_t bits[LANES];
    for (i64 i = 0; i < LANES; i++) {
        i64 k = start + i, plain = k * PANEL + lane, paired = (k & ~1) * PANEL + 2 * lane + (k & 1);
        i64 word = k / 8 * PANEL + lane;
        if (w->format == FP32) values[i] = ((const float *)panel)[plain];
        else if (w->format == INT8) values[i] = ((const int8_t *)panel)[paired];
        else if (w->format == FP8) bits[i] = ((const uint8_t *)panel)[paired] << 8;
        else if (w->format != INT4) bits[i] = ((const uint16_t *)panel)[w->format == BF16 ? paired : plain];
        else values[i] = ((const uint32_t *)panel)[word] >> nibble_shift(w->int8_activations, k % 8) & 15;
    }
    if (w->format == BF16 || w->format == FP16) return load_as(w->format, bits, 0, LANES);
    if (w->format != FP8) return load(values);
    halves h;
    memcpy(&h, bits, sizeof h);
    return from_fp8(h) * FP8_FACTOR;
}

static void embed_row(const void *job, i64 row, void *own) {
    const Embed *a = job;
    const Packed *w = &a->table;
    float *out = a->out + row * a->stride;
    i64 token = a->tokens[row] - a->first_token, lane = token % PANEL;
    if (token < 0 || token >= w->outputs) {
        memset(out, 0, w->inputs * sizeof(float));
        return;
    }
    const void *panel = w->data + token / PANEL * panel_bytes(w);
    for (i64 start = 0; start < w->inputs; start += LANES) {
        floats found = stored_values(w, panel, lane, start);
        if (w->scales) {
            const char *record = find_record(w, token / PANEL, start);
            const uint8_t *zeros = (const uint8_t *)record + PANEL * type_bytes(w->scale_type);
            if (w->format == INT4) found -= w->zeros ? zeros[lane] * (1.f / ZERO_STEPS) : MIDDLE;
            found *= load_as(w->scale_type, record, lane / LANES * LANES, PANEL)[lane % LANES];
        }
        store_some(out + start, w->inputs - start, found * (float)a->scale);
    }
}

EXPORT_OP(embed, Embed) {
    team->run(team, embed_row, a, a->rows, a->rows * a->table.inputs * PANEL);
    return 0;
}
