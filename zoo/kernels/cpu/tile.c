#include "tile.h"

#define EACH(i, count) _Pragma("GCC unroll 12") for (int i = 0; i < count; i++)

// Adds the product of the rows' words at `left` and one step's columns.
INLINE void add_words(bool pairs, int rows, int vectors, vec sums[][4], const char *left, const vec *right) {
    EACH(r, rows) {
        vec x = splat(READ(float, left + r * sizeof(LeftRow)));
        EACH(v, vectors) {
#if HAS_BF16
            if (pairs) {
                vec sum = sums[r][v];
                __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(right[v]));
                sums[r][v] = sum;
                continue;
            }
#endif
            sums[r][v] = add_product(sums[r][v], x, right[v]);
        }
    }
}

INLINE void multiply(int dtype, int rows, int vectors, const Tile *tile) {
    vec sums[TILE_ROWS][4], right[4];
    float *out = tile->sums;
    const int64_t out_stride = tile->sums_stride, stride = tile->stride, ahead_stride = tile->ahead_stride;
    EACH(r, rows) EACH(v, vectors) sums[r][v] = splat(0);
    if (tile->resume) EACH(r, rows) EACH(v, vectors) sums[r][v] = load(F32, out, r * out_stride + v * LANES);
    const char *left = tile->left->values;
    for (const Run *next = tile->runs; next < tile->runs + tile->run_count; next++) {
        const Run run = *next;
        for (int64_t at = 0, ahead = 0, end = tile->steps * stride; at < end; at += stride) {
            EACH(v, vectors) if (LANES == 16 || v % 2 == 0) fetch(run.ahead[v] + ahead);
            ahead += ahead_stride;
            if (dtype == BF16 && !HAS_BF16) {
                EACH(v, vectors) right[v] = (vec)(READ(uvec, run.at[v] + at) << 16);
                add_words(false, rows, vectors, sums, left, right);
                left += 4;
                __asm__("" ::: "memory");  // load the pairs again, as no register is free to keep them
                EACH(v, vectors) right[v] = (vec)(READ(uvec, run.at[v] + at) & 0xffff0000);
            } else {
                EACH(v, vectors) right[v] = load(dtype == F16 ? F16 : F32, run.at[v] + at, 0);
            }
            add_words(dtype == BF16, rows, vectors, sums, left, right);
            left += 4;
        }
    }
    EACH(r, rows) EACH(v, vectors) store(F32, out, r * out_stride + v * LANES, sums[r][v]);
}

#define SHAPE(ROWS, VECTORS)                                                                             \
    if (ROWS <= (VECTORS == 4 ? WIDE_ROWS : TILE_ROWS) && tile->rows == ROWS && tile->vectors == VECTORS) \
        return multiply(dtype, ROWS, VECTORS, tile);

INLINE void multiply_any_shape(int dtype, const Tile *tile) {
    SHAPE(1, 4) SHAPE(2, 4) SHAPE(3, 4) SHAPE(4, 4)
    SHAPE(12, 2) SHAPE(11, 2) SHAPE(10, 2) SHAPE(9, 2) SHAPE(8, 2) SHAPE(7, 2)
    SHAPE(6, 2) SHAPE(5, 2) SHAPE(4, 2) SHAPE(3, 2) SHAPE(2, 2) SHAPE(1, 2)
}

// Compiled apart, which is quicker than as one function.
#define APART static __attribute__((noinline))
APART void multiply_f32(const Tile *tile) { multiply_any_shape(F32, tile); }
APART void multiply_bf16(const Tile *tile) { multiply_any_shape(BF16, tile); }
APART void multiply_f16(const Tile *tile) { multiply_any_shape(F16, tile); }

void multiply_tile(const Tile *tile) {
    (tile->dtype == BF16 ? multiply_bf16 : tile->dtype == F16 ? multiply_f16 : multiply_f32)(tile);
}
