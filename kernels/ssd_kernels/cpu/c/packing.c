// Writes weights into panels, and reads rows of an embedding table back out of them.
#include "panels.h"
#include "team.h"

typedef struct {
    Packed weight;
    const char *matrix;
    i64 stride, type;
} Pack;

static float int8_scale(i64 type, const void *row, i64 count) {
    floats top = {0};
    for (i64 k = 0; k < count; k += LANES) top = larger(magnitude(load_as(type, row, k, count)), top);
    return fmaxf(lane_max(top) / 127, 1e-30f);
}

INLINE void store_step(i64 format, char *step, i64 lane, floats first, floats second) {
    if (format == BF16) {
        store(step + 4 * lane, (floats)((words)round_to_bf16(first) >> 16 | (words)round_to_bf16(second)));
    } else if (format == INT8) {
        halves pairs = narrow(((words)nearest_integer(first) & 0xFF) | (words)nearest_integer(second) << 8);
        memcpy(step + 2 * lane, &pairs, sizeof pairs);
    } else {
        store_as(format, step, lane, 2 * PANEL, first);
        store_as(format, step, PANEL + lane, 2 * PANEL, second);
    }
}

static void pack_panel(const void *job, i64 panel, void *own) {
    const Pack *a = job;
    const Packed *w = &a->weight;
    i64 half = w->gated && panel >= w->panels / 2, first = (panel - half * w->panels / 2) * PANEL;
    i64 row_bytes = a->stride * type_bytes(a->type), input_bytes = PANEL * type_bytes(w->format);
    char *to = w->data + panel * panel_bytes(w);
    for (i64 lane = 0; lane < PANEL; lane += LANES) {
        const char *rows = a->matrix + (half * w->outputs + first + lane) * row_bytes;
        i64 real = least(LANES, w->outputs - first - lane);
        float *scale = w->scale ? w->scale + panel * PANEL + lane : NULL;
        for (i64 i = 0; scale && i < LANES; i++)
            scale[i] = i < real ? int8_scale(a->type, rows + i * row_bytes, w->inputs) : 1;
        for (i64 k = 0; k < round_up(w->inputs, SPAN); k += LANES) {
            floats square[LANES];
            for (i64 i = 0; i < LANES; i++) {
                square[i] = i < real ? load_as(a->type, rows + i * row_bytes, k, w->inputs) : splat(0);
                if (scale) square[i] /= scale[i];
            }
            transpose(square);
            for (i64 i = 0; i < LANES; i += 2)
                store_step(w->format, to + (k + i) * input_bytes, lane, square[i], square[i + 1]);
        }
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
} Embed;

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
        float values[LANES];
        uint16_t bits[LANES];
        for (i64 i = 0; i < LANES; i++) {
            i64 k = start + i, plain = k * PANEL + lane, paired = (k & ~1) * PANEL + 2 * lane + (k & 1);
            if (w->format == FP32) values[i] = ((const float *)panel)[plain];
            else if (w->format == INT8) values[i] = ((const int8_t *)panel)[paired] * w->scale[token];
            else bits[i] = ((const uint16_t *)panel)[w->format == BF16 ? paired : plain];
        }
        floats found = type_bytes(w->format) == 2 ? load_as(w->format, bits, 0, LANES) : load(values);
        store_some(out + start, w->inputs - start, found);
    }
}

EXPORT_OP(embed, Embed) {
    team->run(team, embed_row, a, a->rows, a->rows * a->table.inputs * PANEL);
    return 0;
}
