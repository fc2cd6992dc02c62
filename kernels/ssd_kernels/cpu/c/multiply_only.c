// For measuring: the multiply instruction of `linear` on registers alone.
#include "products.h"
#include "team.h"

typedef struct {
    i64 tasks, products;  // products in each task
} Multiply;

static void multiply_registers(const void *job, i64 task, void *own) {
    floats x = splat(1.f / (task + 3));
    Sums sums[ACCUMULATORS];
    _Pragma("GCC unroll 24") for (int i = 0; i < ACCUMULATORS; i++) sums[i] = (Sums)splat(task + i);
    const i64 products_a_turn = ACCUMULATORS * LANES * PART_INPUTS;
    for (i64 left = ((const Multiply *)job)->products; left > 0; left -= products_a_turn)
        _Pragma("GCC unroll 24") for (int i = 0; i < ACCUMULATORS; i++) {
            OPAQUE(x);  // or one product would serve all the sums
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
