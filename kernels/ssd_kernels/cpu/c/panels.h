// The layout of a packed weight, which no tile changes.
//
// A panel holds 16 outputs, as one run of steps. A step holds two inputs: for bf16 and int8 as 16 pairs,
// which is what the dot instructions take, and otherwise as 16 values of one input, then 16 of the next.
// Zeros pad the inputs to whole spans and the panels to a multiple of four. In a gated weight the first half
// of the panels is the gate. Scales and biases are padded in the same way.
#pragma once
#include "formats.h"

#define PANEL 16
#define SPAN 32  // inputs
#define PANEL_VECTORS (PANEL / LANES)

typedef struct {
    char *data;
    float *scale;
    const float *bias;
    i64 format, inputs, outputs, gated, panels;
} Packed;

INLINE i64 panel_bytes(const Packed *w) { return round_up(w->inputs, SPAN) * PANEL * type_bytes(w->format); }
