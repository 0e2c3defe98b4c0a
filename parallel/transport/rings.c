/* Records between two ranks, through a ring buffer. A record is a 64-bit length and then that many bytes.

   Each entry point has the same arguments: the segment's view, the stream, the peer, the address of the data,
   and its length in bytes. */
#include "segment.h"

enum { VIEW, STREAM, PEER, DATA, LENGTH }; /* the arguments' places */

static ring *ring_between(const segment_view *view, int64_t stream, int64_t writer, int64_t reader) {
    ring *rings = (ring *)(view->ranks + view->size);
    return rings + (stream * view->size + writer) * view->size + reader;
}

/* How many of the `remaining` bytes to copy next. A chunk stops at the end of the ring's memory, and is
   small enough for the writer and the reader to work at the same time. */
static int64_t chunk_bytes(uint32_t position, int64_t remaining) {
    int64_t until_end = RING_BYTES - position % RING_BYTES;
    return min(min(remaining, RING_BYTES / 4), until_end);
}

static int write_bytes(const segment_view *view, ring *r, const char *data, int64_t length) {
    int64_t done = 0;
    while (done < length) {
        uint32_t position = r->written.value;
        int64_t chunk = chunk_bytes(position, length - done);
        /* The reader must have taken the bytes that this chunk overwrites. */
        if (await(view, &r->read, position + chunk - RING_BYTES) != OK) return ABORTED;
        memcpy(r->data + position % RING_BYTES, data + done, chunk);
        publish(&r->written, position + chunk);
        done += chunk;
    }
    return OK;
}

/* Writes a record, and waits for room as often as it must. */
int ring_write(const word *args) {
    const segment_view *view = args[VIEW].p;
    if (view->aborted) return ABORTED;
    ring *r = ring_between(view, args[STREAM].i, view->rank, args[PEER].i);
    int64_t length = args[LENGTH].i;
    if (write_bytes(view, r, (const char *)&length, sizeof length) != OK) return ABORTED;
    return write_bytes(view, r, args[DATA].p, length);
}

/* Writes a record if all of it fits now. Otherwise writes nothing, and returns RING_FULL. */
int ring_try_write(const word *args) {
    const segment_view *view = args[VIEW].p;
    if (view->aborted) return ABORTED;
    ring *r = ring_between(view, args[STREAM].i, view->rank, args[PEER].i);
    uint32_t unread = r->written.value - r->read.value;
    if (unread + sizeof(int64_t) + args[LENGTH].i > RING_BYTES) return RING_FULL;
    return ring_write(args);
}

/* Reads the next bytes, which are either a record's length or its content. */
int ring_read(const word *args) {
    const segment_view *view = args[VIEW].p;
    if (view->aborted) return ABORTED;
    ring *r = ring_between(view, args[STREAM].i, args[PEER].i, view->rank);
    char *data = args[DATA].p;
    int64_t length = args[LENGTH].i;
    int64_t done = 0;
    while (done < length) {
        uint32_t position = r->read.value;
        int64_t chunk = chunk_bytes(position, length - done);
        if (await(view, &r->written, position + chunk) != OK) return ABORTED;
        memcpy(data + done, r->data + position % RING_BYTES, chunk);
        publish(&r->read, position + chunk);
        done += chunk;
    }
    return OK;
}
