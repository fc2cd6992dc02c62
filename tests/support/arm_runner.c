// Runs the kernels' ops for tests/support/arm.py, on memory that it shares with the test.
//
// Usage: arm_runner MEMORY_FILE CORE_LIBRARY THREADS. It prints the memory's address, and then reads lines of
// "OP LIBRARY". The memory starts with the call, as `pool_replay` reads it. It answers with the status.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void *find(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_NOW), *symbol = handle ? dlsym(handle, name) : NULL;
    if (!symbol) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    return symbol;
}

int main(int count, char **arguments) {
    const int file = open(arguments[1], O_RDWR);
    int64_t *call = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    void *(*pool_open)(const int64_t *, int64_t) = find(arguments[2], "pool_open");
    int (*pool_replay)(void *, const int64_t *, int64_t, double *) = find(arguments[2], "pool_replay");
    int64_t threads = atoi(arguments[3]), unpinned[threads];
    memset(unpinned, -1, sizeof unpinned);
    void *pool = pool_open(unpinned, threads);

    setlinebuf(stdout);
    printf("%jd\n", (intmax_t)call);
    for (char op[64], library[4096]; scanf("%55s %4095[^\n]", op, library) == 2;) {
        call[0] = (int64_t)find(library, op);
        const int64_t *size = find(library, strcat(op, "_size"));
        printf("%d\n", *size == 8 * call[1] ? pool_replay(pool, call, 1, NULL) : -1);
    }
    return 0;
}
