#include "segment.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { YIELD_AFTER_NS = 50 * 1000, NAP_NS = 100 * 1000 * 1000 };

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int reached(uint32_t value, uint32_t target) { return (int32_t)(value - target) >= 0; }

void publish(counter *c, uint32_t value) {
    c->value = value;
    if (c->sleepers) syscall(SYS_futex, &c->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Spins, then sleeps, until the counter reaches the target or the seat is aborted. */
int await(const seat *s, counter *c, uint32_t target) {
    if (reached(c->value, target)) return OK;
    for (int64_t start = now_ns(), spent = 0; spent < s->spin_ns; spent = now_ns() - start) {
        for (int i = 0; i < 32; i++) {
            if (reached(c->value, target)) return OK;
            relax();
        }
        /* The rank we wait for may be queued on this very core. */
        if (spent > YIELD_AFTER_NS) sched_yield();
    }
    const struct timespec nap = {0, NAP_NS};
    uint32_t seen;
    c->sleepers++;
    while (!reached(seen = c->value, target) && !s->aborted)
        syscall(SYS_futex, &c->value, FUTEX_WAIT, seen, &nap, NULL, 0);
    c->sleepers--;
    return reached(seen, target) ? OK : ABORTED;
}

/* ranks, out: int64 */
int segment_bytes(const word *args) {
    int64_t size = args[0].i;
    *(int64_t *)args[1].p = size * sizeof(desk) + STREAMS * size * size * sizeof(ring);
    return OK;
}
