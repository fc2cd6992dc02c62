// What an op sees of the thread pool.
//
// An op takes a struct of 8-byte fields that Python writes in order, once it has checked the struct's size.
// It runs on the calling thread, hands its tasks to the team, and returns NO_MEMORY or 0.
#pragma once
#include "simd.h"

#define EXPORT __attribute__((visibility("default")))
#define NO_MEMORY 1

// Begins an op's definition, with the parameters `a` and `team`, and exports the size of its struct.
#define EXPORT_OP(name, Arguments)                    \
    EXPORT const i64 name##_size = sizeof(Arguments); \
    EXPORT int name(const Arguments *a, Team *team)

// `own` is the running thread's workspace.
typedef void Task(const void *job, i64 index, void *own);

typedef struct Team {
    i64 threads;
    void *shared;  // a workspace for the whole op
    // Makes the workspaces at least this large. They start at a cache line and hold anything.
    int (*reserve)(struct Team *, i64 shared_bytes, i64 own_bytes);
    // Returns once every task has run. `cost` is roughly the number of values that they touch in all.
    void (*run)(struct Team *, Task *, const void *job, i64 count, i64 cost);
} Team;
