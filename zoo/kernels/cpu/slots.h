// A batch's sequences, and the slots in which they keep a state.
#pragma once
#include "entry.h"

typedef struct {
    int64_t count;
    const int32_t *starts, *lengths;
    char *slots;  // or null
    int64_t slot_count, slot_bytes;
    const int64_t *slot_rows;  // the slot of each sequence
} Sequences;

// The place `offset` bytes into a sequence's slot. A padding row has none.
INLINE char *slot_of(const Sequences *s, int64_t sequence, int64_t offset) {
    return s->slots && s->lengths[sequence] ? s->slots + s->slot_rows[sequence] * s->slot_bytes + offset
                                            : NULL;
}

INLINE bool sequences_fit(const Sequences *s, int64_t tokens) {
    for (int64_t i = 0; i < s->count; i++) {
        if (s->starts[i] > s->starts[i + 1]) return false;
        if (s->slots && (s->slot_rows[i] < 0 || s->slot_rows[i] >= s->slot_count)) return false;
    }
    return s->starts[0] == 0 && s->starts[s->count] == tokens;
}
