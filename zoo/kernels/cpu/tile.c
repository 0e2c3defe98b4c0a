#include "tile.h"

// Hides a running value from the compiler, which would work out each address beforehand and run out of registers.
#define ADVANCE(x, amount) ({ x += amount; __asm__("" : "+r"(x)); })

// Adds `right` times the word at `left`, which is a float32 value or, if `pairs`, two of bfloat16.
// A `direct` product reads the word itself. That takes an instruction less for each row, but a load more.
INLINE vec add_word(bool pairs, bool direct, vec sum, const char *left, vec right) {
#if LANES == 16
    if (direct) {
        const struct Word { char bytes[4]; } *word = (const struct Word *)left;
        if (pairs) __asm__("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(right), "m"(*word));
        else __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(right), "m"(*word));
        return sum;
    }
    if (pairs) {
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(right), "v"(splat(READ(float, left))));
        return sum;
    }
#endif
    return add_product(sum, splat(READ(float, left)), right);
}

// Adds the product of the rows' words at `left` and one step's columns.
INLINE void add_words(bool pairs, int rows, int vectors, vec sums[][4], const char *left, const vec *right) {
    EACH(r, rows) EACH(v, vectors) {
        bool direct = rows == TILE_ROWS && r % 3 == 2;
        sums[r][v] = add_word(pairs, direct, sums[r][v], left + r * sizeof(LeftRow), right[v]);
    }
}

// Adds the step that lies `at` bytes into a run, and moves `left` and `at` on.
INLINE void add_step(int dtype, int rows, int vectors, vec sums[][4], const Run *run, int64_t stride,
                     const char **left, int64_t *at) {
    vec right[4];
    if (dtype == BF16 && !HAS_BF16) {
        EACH(v, vectors) right[v] = (vec)(READ(uvec, run->at[v] + *at) << 16);
        add_words(false, rows, vectors, sums, *left, right);
        *left += 4;
        __asm__("" ::: "memory");  // load the pairs again, as no register is free to keep them
        EACH(v, vectors) right[v] = (vec)(READ(uvec, run->at[v] + *at) & 0xffff0000);
    } else {
        EACH(v, vectors) right[v] = load(dtype == F16 ? F16 : F32, run->at[v] + *at, 0);
    }
    add_words(dtype == BF16 && HAS_BF16, rows, vectors, sums, *left, right);
    *left += 4;
    ADVANCE(*at, stride);
}

INLINE void fetch_wanted(const char *start) { EACH(line, WANTED_BYTES / 64) fetch(start + 64 * line); }

INLINE void multiply(int dtype, int rows, int vectors, const Tile *tile) {
    vec sums[TILE_ROWS][4];
    float *out = tile->sums;
    const int64_t out_stride = tile->sums_stride, stride = tile->stride, ahead_stride = tile->ahead_stride;
    EACH(r, rows) EACH(v, vectors) sums[r][v] = splat(0);
    if (tile->resume) EACH(r, rows) {
        EACH(v, vectors) sums[r][v] = load(F32, out, v * LANES);
        ADVANCE(out, out_stride);
    }
    const char *left = tile->left->values;
    const char *const *wanted = tile->wanted, *const *wanted_end = wanted + tile->wanted_count;
    // A full tile with little to fetch is bound by its instructions, so it goes in rounds of two words a row.
    const int round = dtype == BF16 && !HAS_BF16 ? 1 : 2;  // steps
    const int64_t rounds = rows == TILE_ROWS && round * ahead_stride <= 64 ? tile->steps / round : 0;
    while (wanted_end - wanted > rounds) fetch_wanted(*wanted++);
    for (const Run *next = tile->runs; next < tile->runs + tile->run_count; next++) {
        const Run run = *next;
        int64_t at = 0, ahead = 0;
        for (int64_t end = rounds * round * stride; rows == TILE_ROWS && at < end;) {
            if (__builtin_expect(wanted < wanted_end, false)) fetch_wanted(*wanted++);
            fetch(run.ahead[0] + ahead);
            ahead += round * ahead_stride;
            add_step(dtype, rows, vectors, sums, &run, stride, &left, &at);
            if (round == 2) add_step(dtype, rows, vectors, sums, &run, stride, &left, &at);
        }
        for (int64_t end = tile->steps * stride; at < end; ahead += ahead_stride) {
            EACH(v, vectors) if (LANES == 16 || v % 2 == 0) fetch(run.ahead[v] + ahead);
            add_step(dtype, rows, vectors, sums, &run, stride, &left, &at);
        }
    }
    out = tile->sums;
    EACH(r, rows) {
        EACH(v, vectors) store(F32, out, v * LANES, sums[r][v]);
        ADVANCE(out, out_stride);
    }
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
