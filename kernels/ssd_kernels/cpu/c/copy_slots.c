// Moves tokens from one KV slot to another, in every layer at once.
#include "team.h"

typedef struct {
    char *storage;
    i64 planes, slots, slot_bytes;
    int32_t *history;
    const int32_t *sources, *destinations;
    i64 count;
} CopySlots;

static void copy_in_plane(const void *job, i64 plane, void *own) {
    const CopySlots *a = job;
    const i64 bytes = a->slot_bytes;
    char *slots = a->storage + plane * a->slots * bytes;
    for (i64 i = 0; i < a->count; i++)
        if (a->sources[i] >= 0) memcpy(slots + a->destinations[i] * bytes, slots + a->sources[i] * bytes, bytes);
}

EXPORT_OP(copy_slots, CopySlots) {
    i64 moved = 0;
    for (i64 i = 0; i < a->count; i++)
        if (a->sources[i] >= 0) a->history[a->destinations[i]] = a->history[a->sources[i]], moved++;
    if (moved) team->run(team, copy_in_plane, a, a->planes, a->planes * moved * a->slot_bytes);
    return 0;
}
