// For measuring: reads memory and does nothing with it.
#include "team.h"

#define TASK_BYTES 65536  // of each stream

typedef struct {
    const char *data;
    i64 bytes, streams, prefetch;  // bytes: a multiple of streams * TASK_BYTES
} Read;

static void read_part(const void *job, i64 task, void *own) {
    const Read *a = job;
    const i64 gap = a->bytes / a->streams;
    words seen = {0};
    for (i64 at = task * TASK_BYTES; at < (task + 1) * TASK_BYTES; at += LINE)
        for (const char *line = a->data + at; line < a->data + a->bytes; line += gap) {
            if (a->prefetch) __builtin_prefetch(line + a->prefetch);
            seen |= (words)load(line);
        }
    store(own, (floats)seen);
}

EXPORT_OP(read_only, Read) {
    if (team->reserve(team, 0, sizeof(floats))) return NO_MEMORY;
    team->run(team, read_part, a, a->bytes / a->streams / TASK_BYTES, a->bytes);
    return 0;
}
