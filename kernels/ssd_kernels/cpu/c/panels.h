// The layout of a packed weight, which no tile changes.
//
// A panel holds 16 outputs, as one sequence of steps. A step holds two inputs: for bf16, int8 and fp8 as 16
// pairs, which is what the dot instructions take, and otherwise as 16 values of one input, then 16 of the
// next. An int4 step holds eight inputs, as 16 words. Zeros pad the inputs to whole spans and the panels to a
// multiple of four. In a gated weight the first half of the panels is the gate. Biases are padded likewise.
//
// A quantised weight's inputs are cut into runs, each inside one group. Its scales are a second array, in which
// each panel has one record for each run, or one for all runs. A record is 16 scales, then any 16 zero points.
#pragma once
#include "formats.h"

#define PANEL 16
#define SPAN 32  // inputs
#define PANEL_VECTORS (PANEL / LANES)
#define LONGEST_RUN 256  // 32 bits hold this many products of int8 and int16
#define MIDDLE 8         // formats.py
#define ZERO_STEPS 8

typedef struct {
    char *data;
    const char *scales;
    const float *bias;
    i64 format, inputs, outputs, gated, panels;
    i64 run, records, scale_type, zeros, int8_activations;  // records for each panel
} Packed;

INLINE i64 panel_bytes(const Packed *w) { return round_up(w->inputs, SPAN) * PANEL * type_bits(w->format) / 8; }

INLINE i64 record_bytes(const Packed *w) { return PANEL * (type_bytes(w->scale_type) + w->zeros); }

INLINE const char *find_record(const Packed *w, i64 panel, i64 input) {
    return w->scales + (panel * w->records + (w->records > 1 ? input / w->run : 0)) * record_bytes(w);
}

// Where a word holds the i-th of its 4-bit inputs. One shift and one mask then leave consecutive inputs in the
// word's bytes, for int8 activations, or in its halves.
INLINE int nibble_shift(int int8_activations, int i) {
    const int together = int8_activations ? 4 : 2;
    return i / together * 4 + i % together * (32 / together);
}
