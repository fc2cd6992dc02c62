// A persistent thread pool, and the loop that replays a recorded list of ops on it.
//
// The calling thread is worker 0. Each worker takes tasks from the front of its own range, so that it reads
// memory in order, and then steals from the back of the others'. The caller waits for tasks, never for
// threads: a worker that is asleep or descheduled with no task claimed delays nothing.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "team.h"

#define SPINS 400            // pauses before a waiting thread starts to yield
#define AWAKE_SECONDS 1e-3   // longer than Python takes between two steps
#define WORTH_SHARING 16384  // a job that costs less is over before another thread could join it
#define OWN_LINES _Alignas(2 * LINE)

typedef struct Pool Pool;

typedef struct {
    OWN_LINES _Atomic uint64_t range;  // the next task in the low half, the end in the high half
    OWN_LINES void *own;
    Pool *pool;
    pthread_t thread;
} Worker;

struct Pool {
    Team team;
    i64 shared_bytes, own_bytes;
    pthread_mutex_t caller, sleep_lock;
    pthread_cond_t wake_up;
    OWN_LINES _Atomic uint64_t jobs;
    Task *task;
    const void *job;
    _Atomic int sleepers, stopping;
    OWN_LINES _Atomic i64 unfinished;
    Worker workers[];
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void spin_wait(i64 turn) {
    if (turn >= SPINS) sched_yield();
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#elif defined(__aarch64__)
    else __asm__ volatile("isb");
#endif
}

static i64 claim(Worker *from, int front) {
    uint64_t range = atomic_load(&from->range);
    while ((uint32_t)range < range >> 32)
        if (atomic_compare_exchange_weak(&from->range, &range, front ? range + 1 : range - (1ull << 32)))
            return front ? (uint32_t)range : (range >> 32) - 1;
    return -1;
}

// Runs tasks until none is left. A worker reads the job only once it has claimed a task, and a job cannot end
// while a task is claimed, so a late worker never runs an old job.
static void work(Worker *self) {
    Pool *pool = self->pool;
    i64 threads = pool->team.threads, done = 0;
    for (i64 step = 0; step < threads; step++) {
        Worker *from = &pool->workers[(self - pool->workers + step) % threads];
        for (i64 index; (index = claim(from, from == self)) >= 0; done++)
            pool->task(pool->job, index, self->own);
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void await_job(Pool *pool, uint64_t seen) {
    double sleep_at = now() + AWAKE_SECONDS;
    for (i64 turn = 0; turn < SPINS || now() < sleep_at; turn++) {
        if (atomic_load(&pool->jobs) != seen) return;
        spin_wait(turn);
    }
    pthread_mutex_lock(&pool->sleep_lock);
    for (;;) {
        atomic_store(&pool->sleepers, 1);
        if (atomic_load(&pool->jobs) != seen) break;
        pthread_cond_wait(&pool->wake_up, &pool->sleep_lock);
    }
    pthread_mutex_unlock(&pool->sleep_lock);
}

static void publish_job(Pool *pool) {
    atomic_fetch_add(&pool->jobs, 1);
    if (atomic_load(&pool->sleepers) && atomic_exchange(&pool->sleepers, 0)) {
        pthread_mutex_lock(&pool->sleep_lock);
        pthread_cond_broadcast(&pool->wake_up);
        pthread_mutex_unlock(&pool->sleep_lock);
    }
}

static void *serve(void *worker) {
    Pool *pool = ((Worker *)worker)->pool;
    for (;;) {
        uint64_t seen = atomic_load(&pool->jobs);
        if (atomic_load(&pool->stopping)) return NULL;
        work(worker);
        await_job(pool, seen);
    }
}

static void run(Team *team, Task *task, const void *job, i64 count, i64 cost) {
    Pool *pool = (Pool *)team;
    if (team->threads == 1 || count < 2 || cost < WORTH_SHARING) {
        for (i64 index = 0; index < count; index++) task(job, index, pool->workers[0].own);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (i64 i = 0; i < team->threads; i++) {
        uint64_t first = ceil_div(count * i, team->threads), end = ceil_div(count * (i + 1), team->threads);
        atomic_store_explicit(&pool->workers[i].range, end << 32 | first, memory_order_release);
    }
    publish_job(pool);
    work(&pool->workers[0]);
    for (i64 turn = 0; atomic_load(&pool->unfinished); turn++) spin_wait(turn);
}

static int regrow(void **space, i64 bytes) {
    void *grown;
    if (posix_memalign(&grown, 4096, bytes)) return NO_MEMORY;
    free(*space);
    *space = grown;
    return 0;
}

static int reserve(Team *team, i64 shared_bytes, i64 own_bytes) {
    Pool *pool = (Pool *)team;
    if (shared_bytes > pool->shared_bytes) {
        if (regrow(&team->shared, 2 * shared_bytes)) return NO_MEMORY;
        pool->shared_bytes = 2 * shared_bytes;
    }
    if (own_bytes > pool->own_bytes) {
        for (i64 i = 0; i < team->threads; i++)
            if (regrow(&pool->workers[i].own, 2 * own_bytes)) return NO_MEMORY;
        pool->own_bytes = 2 * own_bytes;
    }
    return 0;
}

// Holds a thread on a core. If the core is not available, the thread stays where it was.
static void pin(pthread_t thread, i64 core) {
#ifdef __linux__
    cpu_set_t *set = core < 0 ? NULL : CPU_ALLOC(core + 1);
    if (!set) return;
    CPU_ZERO_S(CPU_ALLOC_SIZE(core + 1), set);
    CPU_SET_S(core, CPU_ALLOC_SIZE(core + 1), set);
    pthread_setaffinity_np(thread, CPU_ALLOC_SIZE(core + 1), set);
    CPU_FREE(set);
#else
    (void)thread, (void)core;
#endif
}

EXPORT void pool_pin_caller(i64 core) { pin(pthread_self(), core); }

// `cores[i]` is negative for a thread that may run anywhere. A thread that cannot start is left out.
EXPORT Pool *pool_open(const i64 *cores, i64 threads) {
    Pool *pool;
    size_t bytes = sizeof(Pool) + threads * sizeof(Worker);
    if (posix_memalign((void **)&pool, 2 * LINE, bytes)) return NULL;
    memset(pool, 0, bytes);
    pool->team = (Team){threads, NULL, reserve, run};
    pthread_mutex_init(&pool->caller, NULL);
    pthread_mutex_init(&pool->sleep_lock, NULL);
    pthread_cond_init(&pool->wake_up, NULL);
    sigset_t all, before;  // signals are for the host program's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pool->workers[0].pool = pool;
    for (i64 i = 1; i < threads; i++) {
        Worker *worker = &pool->workers[i];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, serve, worker)) worker->pool = NULL;
        else pin(worker->thread, cores[i]);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

// Ends the threads and frees the workspaces. A later replay still works, on the calling thread alone.
EXPORT void pool_stop(Pool *pool) {
    pthread_mutex_lock(&pool->caller);
    atomic_store(&pool->stopping, 1);
    publish_job(pool);
    for (i64 i = 1; i < pool->team.threads; i++)
        if (pool->workers[i].pool) pthread_join(pool->workers[i].thread, NULL);
    for (i64 i = 0; i < pool->team.threads; i++) {
        free(pool->workers[i].own);
        pool->workers[i].own = NULL;
    }
    free(pool->team.shared);
    pool->team = (Team){1, NULL, reserve, run};
    pool->shared_bytes = pool->own_bytes = 0;
    pthread_mutex_unlock(&pool->caller);
}

EXPORT void pool_free(Pool *pool) {
    pool_stop(pool);
    free(pool);
}

// Each call in `program` is an op's address, its number of arguments, and those. `seconds` may be NULL.
EXPORT int pool_replay(Pool *pool, const i64 *program, i64 calls, double *seconds) {
    int failure = 0;
    pthread_mutex_lock(&pool->caller);
    for (i64 call = 0; call < calls && !failure; call++, program += 2 + program[1]) {
        double start = seconds ? now() : 0;
        failure = ((int (*)(const void *, Team *))program[0])(program + 2, &pool->team);
        if (seconds) seconds[call] = now() - start;
    }
    pthread_mutex_unlock(&pool->caller);
    return failure;
}
