/* Records between two ranks: a 64-bit length and then that many bytes. Each entry point takes
   seat, stream, peer, data, bytes. */
#include "segment.h"

static ring *ring_of(const seat *s, int64_t stream, int64_t from, int64_t to) {
    return (ring *)(s->desks + s->size) + (stream * s->size + from) * s->size + to;
}

/* Pieces stop at the ring's end, and are small enough for writer and reader to overlap. */
static int64_t piece(uint32_t at, int64_t bytes) {
    return min(min(bytes, RING_BYTES / 4), RING_BYTES - at % RING_BYTES);
}

static int put(const seat *s, ring *r, const char *data, int64_t bytes) {
    for (int64_t done = 0, step; done < bytes; done += step) {
        uint32_t at = r->written.value;
        step = piece(at, bytes - done);
        if (await(s, &r->read, at + step - RING_BYTES)) return ABORTED;
        memcpy(r->data + at % RING_BYTES, data + done, step);
        publish(&r->written, at + step);
    }
    return OK;
}

/* Writes a record, waiting for room. */
int ring_write(const word *args) {
    const seat *s = args[0].p;
    if (s->aborted) return ABORTED;
    ring *r = ring_of(s, args[1].i, s->rank, args[2].i);
    return put(s, r, (const char *)&args[4].i, sizeof(int64_t)) || put(s, r, args[3].p, args[4].i);
}

/* Writes a record if all of it fits now. */
int ring_offer(const word *args) {
    const seat *s = args[0].p;
    if (s->aborted) return ABORTED;
    ring *r = ring_of(s, args[1].i, s->rank, args[2].i);
    uint32_t used = r->written.value - r->read.value;
    return used + sizeof(int64_t) + args[4].i > RING_BYTES ? FULL : ring_write(args);
}

/* Reads the next bytes, be they a record's length or its content. */
int ring_read(const word *args) {
    const seat *s = args[0].p;
    if (s->aborted) return ABORTED;
    ring *r = ring_of(s, args[1].i, args[2].i, s->rank);
    char *data = args[3].p;
    for (int64_t done = 0, step, bytes = args[4].i; done < bytes; done += step) {
        uint32_t at = r->read.value;
        step = piece(at, bytes - done);
        if (await(s, &r->written, at + step)) return ABORTED;
        memcpy(data + done, r->data + at % RING_BYTES, step);
        publish(&r->read, at + step);
    }
    return OK;
}
