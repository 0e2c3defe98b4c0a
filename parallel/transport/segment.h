/* The layout of the memory that the ranks of one host share, and how they wait for each other. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

typedef union {
    int64_t i;
    double d;
    void *p;
} word;

enum { OK, ABORTED, FULL };
enum { SLOT_BYTES = 1 << 18, RING_BYTES = 1 << 18, STREAMS = 2 };

/* Written by one rank and awaited by others. It wraps around. */
typedef struct {
    _Alignas(128) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
} counter;

/* A rank's part in collectives. Rounds alternate between the slots: a rank can only start round n + 2 after
   all have published round n + 1, and so have finished reading round n. */
typedef struct {
    counter round;
    char slots[2][SLOT_BYTES];
} desk;

/* Bytes on their way from one rank to another. */
typedef struct {
    counter written, read;
    char data[RING_BYTES];
} ring;

/* One rank's private view of a segment: a desk for each rank, then a ring for each stream and pair. */
typedef struct {
    desk *desks;
    int64_t rank, size, spin_ns;
    _Atomic int64_t aborted;
} seat;

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

void publish(counter *c, uint32_t value);
int await(const seat *s, counter *c, uint32_t target);
