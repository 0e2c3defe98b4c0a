// Deals work out to OpenMP's threads, which are torch's.
#include "entry.h"

#define WORTH_THREADS 16384  // values, which take about as long as waking the threads

void share(Work *work, const void *arguments, int64_t count, int64_t cost) {
    if (count < 2 || cost < WORTH_THREADS || omp_get_max_threads() == 1) {
        for (int64_t item = 0; item < count; item++) work(arguments, item);
        return;
    }
#pragma omp parallel
#pragma omp for schedule(dynamic) nowait
    for (int64_t item = 0; item < count; item++) work(arguments, item);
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
