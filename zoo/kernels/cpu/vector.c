// The parts of vector.h that are not worth inlining.
#include "vector.h"

vec load_tail(int dtype, const void *array, int64_t at, int64_t end) {
    vec padded = {0};
    if (at < end) memcpy(&padded, (const char *)array + at * size_of(dtype), (end - at) * size_of(dtype));
    return dtype == FP8 ? from_fp8(READ(bvec, &padded)) : load(dtype, &padded, 0);
}

void store_tail(int dtype, void *array, int64_t at, int64_t end, vec x) {
    vec padded;
    if (dtype == FP8) WRITE(&padded, to_fp8(x));
    else store(dtype, &padded, 0, x);
    if (at < end) memcpy((char *)array + at * size_of(dtype), &padded, (end - at) * size_of(dtype));
}

void convert(int to, void *target, int from, const void *source, int64_t count) {
    if (to == from) {
        memcpy(target, source, count * size_of(to));
        return;
    }
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        vec x = from == FP8 ? from_fp8(READ(bvec, (const char *)source + at)) : load(from, source, at);
        if (to == FP8) WRITE((char *)target + at, to_fp8(x));
        else store(to, target, at, x);
    }
    if (at < count) store_tail(to, target, at, count, load_tail(from, source, at, count));
}

INLINE void copy_items(int size, char *target, int64_t target_stride, const char *source,
                       int64_t source_stride, int64_t count) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i++)
        memcpy(target + i * target_stride * size, source + i * source_stride * size, size);
}

void copy_strided(int size, void *target, int64_t target_stride, const void *source, int64_t source_stride,
                  int64_t count) {
    if (size == 4) copy_items(4, target, target_stride, source, source_stride, count);
    else if (size == 2) copy_items(2, target, target_stride, source, source_stride, count);
    else copy_items(1, target, target_stride, source, source_stride, count);
}
