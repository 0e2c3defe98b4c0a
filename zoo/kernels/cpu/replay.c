// Repeats recorded calls. See capture.py.
#include "entry.h"

typedef struct {
    int (*function)(const void *arguments);
    const void *arguments;
} Call;

typedef struct {
    const Call *calls;
    int64_t count;
    int64_t *failed;  // receives the index of a call that fails
} Stretch;

ENTRY replay(const Stretch *a) {
    for (int64_t i = 0; i < a->count; i++) {
        int status = a->calls[i].function(a->calls[i].arguments);
        if (status) {
            *a->failed = i;
            return status;
        }
    }
    return OK;
}
