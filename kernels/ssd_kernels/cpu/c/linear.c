// out = x @ weight.T, with the bias and the gate that follow it. One library for each weight format.
//
// A task multiplies every row by a few panels that lie far apart: task t of n takes panels t, t + n, ...
// So a thread reads a few unbroken streams however many tasks it runs, prefetching never has to jump, and a
// gate panel shares its task with the matching up panel.
#include "exponential.h"
#include "linear_block.h"
#include "team.h"

#define PIECE 1024  // inputs whose activations one task prepares

typedef struct {
    Packed weight;
    const float *x;
    i64 x_stride;
    float *out;
    i64 out_stride, rows, rounding, gelu;
    i64 tile_rows, tile_panels, depth, prefetch;
} Linear;

typedef struct {
    const Linear *a;
    i64 spans, run, row_runs, pieces, blocks, block_rows, streams, tasks;
    char *activations;  // [blocks][spans][the block's rows][SPAN]
    Run *runs;          // [blocks][runs][the block's rows]
    // For an expert: the row of `out` for each of its rows, and how many of those share a row of `x`.
    const int32_t *choices;
    i64 choices_a_row;
} Job;

INLINE i64 output_row(const Job *job, i64 row) { return job->choices ? job->choices[row] : row; }
INLINE i64 input_row(const Job *job, i64 row) { return job->choices ? job->choices[row] / job->choices_a_row : row; }

INLINE char *find_activations(const Job *job, i64 first, i64 rows, i64 input) {
    return job->activations + (first * job->spans + input / SPAN * rows) * SPAN_BYTES;
}

INLINE Run *find_runs(const Job *job, i64 first, i64 rows, i64 input) {
    return job->runs + first * job->row_runs + input / job->run * rows;
}

static void prepare_piece(const void *shared, i64 task, void *own) {
    const Job *job = shared;
    const Linear *a = job->a;
    const i64 first = task / job->pieces * job->block_rows, rows = least(job->block_rows, a->rows - first);
    const i64 start = task % job->pieces * PIECE, end = least(start + PIECE, a->weight.inputs);
    Run *runs = find_runs(job, first, rows, start);
    for (i64 k = start; k < end; k += job->run)
        for (i64 r = 0; r < rows; r++) {
            const float *x = a->x + input_row(job, first + r) * a->x_stride + k;
            char *to = find_activations(job, first, rows, k) + r * SPAN_BYTES;
            *runs++ = prepare_run(x, least(job->run, end - k), a->rounding, to, rows * SPAN_BYTES);
        }
}

INLINE floats biased(const Packed *w, const float *sums, i64 column) {
    return w->bias ? load(sums) + load(w->bias + column) : load(sums);
}

static void write_outputs(const Job *job, i64 task, const float *sums, i64 first, i64 rows) {
    const Linear *a = job->a;
    const Packed w = a->weight;
    const i64 streams = w.gated ? job->streams / 2 : job->streams;
    for (i64 row = first; row < first + rows; row++, sums += MAX_PANELS * PANEL)
        for (i64 stream = 0; stream < streams; stream++)
            for (i64 lane = 0; lane < PANEL; lane += LANES) {
                i64 column = (task + stream * job->tasks) * PANEL + lane;
                const float *sum = sums + stream * PANEL + lane;
                floats y = biased(&w, sum, column);
                if (w.gated) {
                    floats up = biased(&w, sum + streams * PANEL, column + w.panels / 2 * PANEL);
                    floats opening = a->gelu ? y * (1.59576912f + 0.0713548163f * y * y) : y;  // tanh as a sigmoid
                    y = y / (1.f + exponential(-opening)) * up;
                }
                store_some(a->out + output_row(job, row) * a->out_stride + column, w.outputs - column, y);
            }
}

// With several blocks of rows, the inputs go in chunks: all blocks use one chunk of weights while it is in
// cache, and each prefetches its share of the next.
static void multiply_panels(const void *shared, i64 task, void *own) {
    const Job *job = shared;
    const Linear *a = job->a;
    const Packed *w = &a->weight;
    const i64 panel = panel_bytes(w), span_bytes = SPAN_WEIGHT_BYTES;
    const i64 chunk = job->blocks == 1 ? job->spans : a->depth / SPAN;
    Block b = {.panel_gap = job->tasks * panel, .ahead_pace = ceil_div(LINE, job->blocks)};
    b.run_spans = w->run / SPAN;
    b.record_gap = job->tasks * w->records * record_bytes(w);
    b.record_pace = w->records > 1 ? record_bytes(w) : 0;
    for (i64 stream = 0; stream < job->streams; stream += a->tile_panels)
        for (i64 span = 0; span < job->spans; span += chunk) {
            b.weights = w->data + task * panel + stream * b.panel_gap + span * span_bytes;
            if (QUANTIZED) b.record = find_record(w, task + stream * job->tasks, span * SPAN);
            b.spans = least(chunk, job->spans - span);
            b.fresh = span == 0;
            b.ahead = b.weights + a->prefetch + (job->blocks > 1 ? least(chunk, job->spans) * span_bytes : 0);
            const i64 share = b.spans * span_bytes / job->blocks;
            const int last = span + chunk >= job->spans && stream + a->tile_panels == job->streams;
            for (i64 first = 0; first < a->rows; first += job->block_rows, b.ahead += share) {
                i64 rows = least(job->block_rows, a->rows - first);
                float *sums = (float *)own + first * MAX_PANELS * PANEL;
                b.activations = find_activations(job, first, rows, span * SPAN);
                b.runs = find_runs(job, first, rows, span * SPAN);
                b.sums = sums + stream * PANEL;
                BLOCK_KERNELS[rows][a->tile_panels](&b);
                if (last) write_outputs(job, task, sums, first, rows);
            }
        }
}

INLINE i64 run_inputs(const Packed *w) { return QUANTIZED ? w->run : LONGEST_RUN; }
INLINE i64 streams_of(const Linear *a) { return most(a->tile_panels, a->weight.gated ? 2 : 1); }
INLINE i64 sums_bytes(i64 rows) { return rows * MAX_PANELS * PANEL * sizeof(float); }

// The room that one row's activations take.
INLINE i64 row_bytes(const Packed *w) {
    return ceil_div(w->inputs, SPAN) * SPAN_BYTES + ceil_div(w->inputs, run_inputs(w)) * sizeof(Run);
}

static Job plan_job(const Linear *a, i64 streams, char *room) {
    const Packed *w = &a->weight;
    Job job = {a, .spans = ceil_div(w->inputs, SPAN), .blocks = ceil_div(a->rows, a->tile_rows)};
    job.block_rows = ceil_div(a->rows, job.blocks);
    job.streams = streams;
    job.tasks = w->panels / job.streams;
    job.run = run_inputs(w);
    job.row_runs = ceil_div(w->inputs, job.run);
    job.pieces = ceil_div(w->inputs, PIECE);
    job.activations = room;
    job.runs = (Run *)(room + a->rows * job.spans * SPAN_BYTES);
    return job;
}

EXPORT_OP(linear, Linear) {
    if (!a->rows) return 0;
    const Packed *w = &a->weight;
    if (team->reserve(team, a->rows * row_bytes(w), sums_bytes(a->rows))) return NO_MEMORY;
    const Job job = plan_job(a, streams_of(a), team->shared);
    team->run(team, prepare_piece, &job, job.blocks * job.pieces, a->rows * w->inputs);
    team->run(team, multiply_panels, &job, job.tasks, w->inputs * w->outputs * ceil_div(a->rows, 4));
    return 0;
}
