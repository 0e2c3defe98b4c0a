// Divides work among OpenMP's threads, which are as many as torch's.
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "entry.h"

#define WORTH_THREADS 16384  // values, which take about as long as waking the threads
#define SPINS 1000           // a wait spins this often, then yields as often again, then sleeps

// Threads that stay together over many calls of `share`. Nobody waits for a thread that holds no item,
// whereas each OpenMP region waits for them all, which on a busy machine can take a time slice.
typedef struct {
    Work *work;
    const void *arguments;
    // Items are numbered over the team's whole life, so that a late thread cannot mistake an item of new
    // work for one of old. `first` is the serial number of the current work's item 0.
    int64_t first;
    _Atomic int64_t offered, taken, finished;  // counts of items
    atomic_bool dismissed;
} Team;

static _Thread_local Team *current_team;  // the one that this thread leads, if any

static void rest(int64_t attempt) {
    if (attempt >= 2 * SPINS) usleep(50);
    else if (attempt >= SPINS) sched_yield();
#ifdef __x86_64__
    else __builtin_ia32_pause();
#endif
}

// Runs an item, if one is left. The work cannot change until all its items have finished.
static bool run_item(Team *team) {
    for (int64_t serial = team->taken; serial < team->offered;) {
        if (atomic_compare_exchange_weak(&team->taken, &serial, serial + 1)) {
            team->work(team->arguments, serial - team->first);
            team->finished++;
            return true;
        }
    }
    return false;
}

int with_team(int (*lead)(const void *arguments), const void *arguments) {
    Team team ALIGNED = {0};
    int status = OK;
#pragma omp parallel
    if (omp_get_thread_num() == 0) {
        current_team = &team;
        status = lead(arguments);
        current_team = NULL;
        team.dismissed = true;
    } else {
        for (int64_t attempt = 0; !team.dismissed; attempt++) {
            if (run_item(&team)) attempt = 0;
            else rest(attempt);
        }
    }
    return status;
}

void share(Work *work, const void *arguments, int64_t count, int64_t cost) {
    Team *team = current_team;
    if (count < 2 || cost < WORTH_THREADS || omp_get_max_threads() == 1) {
        for (int64_t item = 0; item < count; item++) work(arguments, item);
    } else if (team) {
        team->work = work;
        team->arguments = arguments;
        team->first = team->offered;
        team->offered += count;
        while (run_item(team)) continue;
        for (int64_t attempt = 0; team->finished < team->offered; attempt++) rest(attempt);
    } else {
#pragma omp parallel for schedule(dynamic)
        for (int64_t item = 0; item < count; item++) work(arguments, item);
    }
}

typedef struct {
    RowWork *work;
    const void *arguments;
    int64_t rows, inner, runs;
} Rows;

static void run_of_rows(const void *arguments, int64_t run) {
    const Rows *a = arguments;
    int64_t first = a->rows * run / a->runs, end = a->rows * (run + 1) / a->runs;
    int64_t outer = first / a->inner, inner = first % a->inner;
    for (int64_t row = first; row < end; row++) {
        a->work(a->arguments, outer, inner);
        if (++inner == a->inner) inner = 0, outer++;
    }
}

void share_rows(RowWork *work, const void *arguments, Shape shape) {
    int64_t count = shape.outer * shape.inner;
    Rows rows = {work, arguments, count, shape.inner, MIN(count, RUNS_PER_THREAD * omp_get_max_threads())};
    share(run_of_rows, &rows, rows.runs, count * shape.width);
}
