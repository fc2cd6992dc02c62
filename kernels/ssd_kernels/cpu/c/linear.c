// out = x @ weight.T, with the scale, bias and SwiGLU that follow it. One library for each weight format.
//
// A task multiplies every row by a few panels that lie far apart: task t of n takes panels t, t + n, ...
// So a thread reads a few unbroken streams however many tasks it runs, prefetching never has to jump, and a
// gate panel shares its task with the matching up panel.
#include "exponential.h"
#include "linear_block.h"
#include "team.h"

// int8 weights meet int16 activations, scaled for each run of this many inputs. 32 bits hold a run's sum.
#define INTEGER_RUN 256

typedef struct {
    Packed weight;
    const float *x;
    i64 x_stride;
    float *out;
    i64 out_stride, rows, rounding;
    i64 tile_rows, tile_panels, depth, prefetch;
} Linear;

typedef struct {
    const Linear *a;
    i64 spans, blocks, block_rows, streams, tasks;
    char *activations;  // [blocks][spans][the block's rows][SPAN]
    float *scales;      // int8: [runs][rows]
} Job;

// Returns the factor that takes a run of activations to int16.
static float scale_run(const Job *job, i64 row, i64 start) {
    const Linear *a = job->a;
    const float *x = a->x + row * a->x_stride;
    floats top = splat(1e-30f);
    for (i64 k = start; k < least(start + INTEGER_RUN, a->weight.inputs); k += LANES)
        top = larger(magnitude(load_some(x + k, a->weight.inputs - k, 0)), top);
    float scale = lane_max(top) / 32512;  // leaves room for rounding to bf16
    job->scales[start / INTEGER_RUN * a->rows + row] = scale;
    return 1 / scale;
}

static void prepare_block(const void *shared, i64 block, void *own) {
    const Job *job = shared;
    const Linear *a = job->a;
    const i64 first = block * job->block_rows, rows = least(job->block_rows, a->rows - first);
    const i64 inputs = a->weight.inputs, rounding = a->rounding;
    for (i64 r = 0; r < rows; r++) {
        const float *x = a->x + (first + r) * a->x_stride;
        char *to = job->activations + (first * job->spans + r) * SPAN_BYTES;
        float factor = 1;
        for (i64 k = 0; k < inputs; k += SPAN, to += rows * SPAN_BYTES) {
            if (INTEGER && k % INTEGER_RUN == 0) factor = scale_run(job, first + r, k);
            UNROLLED for (int i = 0; i < SPAN; i += LANES) {
                floats value = round_to(rounding, load_some(x + k + i, inputs - k - i, 0));
                halves packed = narrow(INTEGER ? (words)nearest_integer(value * factor) : (words)value >> 16);
                if (PAIRED) memcpy(to + 2 * i, &packed, sizeof packed);
                else store(to + 4 * i, value);
            }
        }
    }
}

INLINE floats scaled_and_biased(const Packed *w, const float *sums, i64 column) {
    floats y = load(sums);
    if (INTEGER) y *= load(w->scale + column);
    return w->bias ? y + load(w->bias + column) : y;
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
                floats y = scaled_and_biased(&w, sum, column);
                if (w.gated) {
                    floats up = scaled_and_biased(&w, sum + streams * PANEL, column + w.panels / 2 * PANEL);
                    y = y / (1.f + exponential(-y)) * up;
                }
                store_some(a->out + row * a->out_stride + column, w.outputs - column, y);
            }
}

// With several blocks of rows, the inputs go in chunks: all blocks use one chunk of weights while it is in
// cache, and each prefetches its share of the next.
static void multiply_panels(const void *shared, i64 task, void *own) {
    const Job *job = shared;
    const Linear *a = job->a;
    const i64 panel = panel_bytes(&a->weight), span_bytes = SPAN / 2 * STEP_BYTES;
    const i64 chunk = INTEGER ? INTEGER_RUN / SPAN : job->blocks == 1 ? job->spans : a->depth / SPAN;
    Block b = {.panel_gap = job->tasks * panel, .ahead_pace = ceil_div(LINE, job->blocks)};
    for (i64 stream = 0; stream < job->streams; stream += a->tile_panels)
        for (i64 span = 0; span < job->spans; span += chunk) {
            b.weights = a->weight.data + task * panel + stream * b.panel_gap + span * span_bytes;
            b.spans = least(chunk, job->spans - span);
            b.fresh = span == 0;
            b.ahead = b.weights + a->prefetch + (job->blocks > 1 ? least(chunk, job->spans) * span_bytes : 0);
            const i64 share = b.spans * span_bytes / job->blocks;
            const int last = span + chunk >= job->spans && stream + a->tile_panels == job->streams;
            for (i64 first = 0; first < a->rows; first += job->block_rows, b.ahead += share) {
                i64 rows = least(job->block_rows, a->rows - first);
                float *sums = (float *)own + first * MAX_PANELS * PANEL;
                b.activations = job->activations + (first * job->spans + span * rows) * SPAN_BYTES;
                b.scales = job->scales + span * SPAN / INTEGER_RUN * a->rows + first;
                b.sums = sums + stream * PANEL;
                BLOCK_KERNELS[rows][a->tile_panels](&b);
                if (last) write_outputs(job, task, sums, first, rows);
            }
        }
}

EXPORT_OP(linear, Linear) {
    if (!a->rows) return 0;
    const Packed *w = &a->weight;
    Job job = {a, .spans = ceil_div(w->inputs, SPAN), .blocks = ceil_div(a->rows, a->tile_rows)};
    job.block_rows = ceil_div(a->rows, job.blocks);
    job.streams = most(a->tile_panels, w->gated ? 2 : 1);
    job.tasks = w->panels / job.streams;
    i64 activation_bytes = a->rows * job.spans * SPAN_BYTES;
    i64 scale_bytes = ceil_div(w->inputs, INTEGER_RUN) * a->rows * sizeof(float);
    if (team->reserve(team, activation_bytes + scale_bytes, a->rows * MAX_PANELS * PANEL * sizeof(float)))
        return NO_MEMORY;
    job.activations = team->shared;
    job.scales = (float *)(job.activations + activation_bytes);
    team->run(team, prepare_block, &job, job.blocks, a->rows * w->inputs);
    team->run(team, multiply_panels, &job, job.tasks, w->inputs * w->outputs * ceil_div(a->rows, 4));
    return 0;
}

// For measuring: the multiply instruction of `linear` on registers alone.
typedef struct {
    i64 tasks, products;  // products in each task
} Multiply;

// Keeps the compiler from computing a product once for all the sums.
INLINE floats opaque(floats x) {
#ifdef __x86_64__
    __asm__ volatile("" : "+x"(x));
#elif defined(__aarch64__)
    __asm__ volatile("" : "+w"(x));
#endif
    return x;
}

static void multiply_registers(const void *job, i64 task, void *own) {
    floats x = splat(1.f / (task + 3));
    Sums sums[ACCUMULATORS];
    _Pragma("GCC unroll 24") for (int i = 0; i < ACCUMULATORS; i++) sums[i] = (Sums)splat(task + i);
    const i64 products_a_turn = ACCUMULATORS * LANES * (PAIRED ? 2 : 1);
    for (i64 left = ((const Multiply *)job)->products; left > 0; left -= products_a_turn)
        _Pragma("GCC unroll 24") for (int i = 0; i < ACCUMULATORS; i++) {
            x = opaque(x);
            sums[i] = accumulate(sums[i], x, x);
        }
    _Pragma("GCC unroll 24") for (int i = 0; i < ACCUMULATORS; i++)
        store((floats *)own + i, (floats)sums[i]);
}

EXPORT_OP(multiply_only, Multiply) {
    if (team->reserve(team, 0, ACCUMULATORS * sizeof(floats))) return NO_MEMORY;
    team->run(team, multiply_registers, a, a->tasks, a->tasks * a->products);
    return 0;
}
