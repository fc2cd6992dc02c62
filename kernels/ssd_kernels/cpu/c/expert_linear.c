// `linear` for each chosen expert, on the rows that chose it. It is compiled after linear.c, whose tasks it runs.
//
// The tasks of all experts are one job, so the threads wait for each other only twice.
typedef struct {
    Linear all;  // with the first expert's weights
    const int32_t *choices, *starts;
    i64 experts, active;
} ExpertLinear;

typedef struct {
    Linear product;
    Job job;
} Expert;

// Gives an expert with more rows than the tile's a block of fewer panels and more rows, to widen its weights once.
static void narrow_block(Linear *a) {
    while (a->rows > a->tile_rows && BLOCK_KERNELS[1][a->tile_panels / 2]) {
        a->tile_panels /= 2, a->prefetch *= 2;
        while (a->tile_rows < MAX_ROWS && BLOCK_KERNELS[a->tile_rows + 1][a->tile_panels]) a->tile_rows++;
    }
}

static void prepare_expert(const void *shared, i64 index, void *own) {
    const Job *job = &((const Expert *)shared)[index].job;
    for (i64 task = 0; task < job->blocks * job->pieces; task++) prepare_piece(job, task, own);
}

static void multiply_experts(const void *shared, i64 task, void *own) {
    const Expert *chosen = shared;
    multiply_panels(&chosen[task / chosen->job.tasks].job, task % chosen->job.tasks, own);
}

EXPORT_OP(expert_linear, ExpertLinear) {
    const Packed *w = &a->all.weight;
    const i64 choices = a->starts[a->experts], table_bytes = round_up(a->experts * sizeof(Expert), LINE);
    if (!choices) return 0;
    if (team->reserve(team, table_bytes + choices * row_bytes(w) + a->experts * LINE, sums_bytes(a->all.rows)))
        return NO_MEMORY;
    Expert *chosen = team->shared;
    char *room = (char *)team->shared + table_bytes;
    i64 count = 0;
    for (i64 expert = 0; expert < a->experts; expert++) {
        const i64 rows = a->starts[expert + 1] - a->starts[expert];
        if (!rows) continue;
        Expert *each = &chosen[count++];
        each->product = a->all;
        each->product.rows = rows;
        each->product.weight.data += expert * w->panels * panel_bytes(w);
        if (QUANTIZED) each->product.weight.scales = find_record(w, expert * w->panels, 0);
        narrow_block(&each->product);
        each->job = plan_job(&each->product, streams_of(&a->all), room);
        each->job.choices = a->choices + a->starts[expert];
        each->job.choices_a_row = w->gated ? a->active : 1;
        room += round_up(rows * row_bytes(w), LINE);
    }
    team->run(team, prepare_expert, chosen, count, choices * w->inputs);
    team->run(team, multiply_experts, chosen, count * chosen->job.tasks, count * w->inputs * w->outputs);
    return 0;
}
