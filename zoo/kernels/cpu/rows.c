// Operations that make each row of the result from the same row of their inputs.
#include "entry.h"
#include "functions.h"

typedef struct {
    Shape shape;
    char *out;  // contiguous, in x's dtype
    Operand x;
} Rows;

// A row of x, and its place in the result.
typedef struct {
    int64_t outer, inner, width;
    const char *x;
    char *out;
} Row;

#define NO_END INT64_MAX
#define ROWS_AHEAD 3072  // bytes
#define AT_ONCE 4        // vectors of the commonest activations

// Defines entry point `name`, whose body sees its arguments `a`, a `row`, its `dtype`, and the `end` at which
// a vector is cut. Rows of whole vectors get a copy for each dtype, whose loops have nothing to check.
#define ROW_ENTRY(name, Arguments)                                                     \
    INLINE void name##_body(int, int64_t, const Arguments *, Row);                     \
    static void name##_row(const void *arguments, int64_t outer, int64_t inner) {      \
        const Arguments *a = arguments;                                                \
        const Rows *r = &a->rows;                                                      \
        Row row = {outer, inner, r->shape.width, row_at(&r->x, outer, inner), r->out}; \
        row.out += (outer * r->shape.inner + inner) * row.width * size_of(r->x.dtype); \
        if (row.width % LANES) name##_body(r->x.dtype, row.width, a, row);             \
        else FOR_DTYPE(r->x.dtype, name##_body, NO_END, a, row);                       \
    }                                                                                  \
    ENTRY name(const Arguments *a) {                                                   \
        share_rows(name##_row, a, a->rows.shape);                                      \
        return OK;                                                                     \
    }                                                                                  \
    INLINE void name##_body(int dtype, int64_t end, const Arguments *a, Row row)

#define EACH_VECTOR(at, width) for (int64_t at = 0; at < width; at += LANES)

typedef struct {
    Rows rows;
    Operand weight, bias;  // either may be null
    int64_t centered;
    double eps, offset;
} Norm;

ROW_ENTRY(norm, Norm) {
    vec sum = {0}, squares = {0};
    if (a->centered) EACH_VECTOR(at, row.width) sum += load_until(dtype, row.x, at, end);
    float mean = lane_sum(sum) / row.width;
    EACH_VECTOR(at, row.width) {
        vec centered = load_until(dtype, row.x, at, end) - mean;
        if (at + LANES > end) centered = choose(lane_numbers() < (int)(end - at), centered, splat(0));
        squares += centered * centered;
    }
    const float factor = 1 / sqrtf(lane_sum(squares) / row.width + (float)a->eps), offset = a->offset;
    const Operand w = a->weight, b = a->bias;
    const char *weight = row_at(&w, row.outer, row.inner), *bias = row_at(&b, row.outer, row.inner);
    EACH_VECTOR(at, row.width) {
        fetch(row.x + at * size_of(dtype) + ROWS_AHEAD);
        vec y = (load_until(dtype, row.x, at, end) - mean) * factor;
        if (w.data) y *= load_until(w.dtype, weight, at, end) + offset;
        if (b.data) y += load_until(b.dtype, bias, at, end);
        store_until(dtype, row.out, at, end, y);
    }
}

typedef struct {
    Rows rows;
    Operand y;
    double scale;
} Add;

ROW_ENTRY(add, Add) {
    const char *y = row_at(&a->y, row.outer, row.inner);
    const int y_dtype = a->y.dtype;
    const float scale = a->scale;
    EACH_VECTOR(at, row.width) {
        fetch(row.x + at * size_of(dtype) + ROWS_AHEAD), fetch(y + at * size_of(dtype) + ROWS_AHEAD);
        vec sum = load_until(dtype, row.x, at, end) + scale * load_until(y_dtype, y, at, end);
        store_until(dtype, row.out, at, end, sum);
    }
}

typedef struct {
    Rows rows;
    int64_t function;
    double constant;
    int64_t gated;  // x's rows are twice as wide, and their second half multiplies the result
} Map;

// Maps `count` vectors at a time from `at` on, while that many are left, and returns where it stopped.
INLINE int64_t map_vectors(int dtype, int64_t end, int function, int count, const Map *a, Row row,
                           int64_t at) {
    const char *up = a->gated ? row.x + row.width * size_of(dtype) : NULL;
    const float constant = a->constant;
    for (; at + (count - 1) * LANES < row.width; at += count * LANES) {
        vec y[count];
        EACH(i, count) fetch(row.x + (at + i * LANES) * size_of(dtype) + ROWS_AHEAD);
        EACH(i, count) y[i] = load_until(dtype, row.x, at + i * LANES, end);
        apply(function, count, y, constant);
        if (up) EACH(i, count) y[i] *= load_until(dtype, up, at + i * LANES, end);
        EACH(i, count) store_until(dtype, row.out, at + i * LANES, end, y[i]);
    }
    return at;
}

ROW_ENTRY(map, Map) {
    int64_t at = 0;
    if (end == NO_END && a->function == GELU) at = map_vectors(dtype, NO_END, GELU, AT_ONCE, a, row, 0);
    if (end == NO_END && a->function == SILU) at = map_vectors(dtype, NO_END, SILU, AT_ONCE, a, row, 0);
    map_vectors(dtype, end, a->function, 1, a, row, at);
}

typedef struct {
    Rows rows;
    const float *cos, *sin;  // [outer, pairs]
    int64_t pairs, interleaved;
} Rotation;

ROW_ENTRY(rotate, Rotation) {
    const char *x = row.x;
    char *out = row.out;
    int64_t pairs = a->pairs, half = pairs * size_of(dtype);
    const float *cos = a->cos + row.outer * pairs, *sin = a->sin + row.outer * pairs;
    if (a->interleaved) {
        ivec lanes = lane_numbers();
        EACH_VECTOR(at, 2 * pairs) {
            vec values = load_until(dtype, x, at, 2 * pairs);
            vec c = permute(load_until(F32, cos, at / 2, pairs), lanes / 2);
            vec s = permute(load_until(F32, sin, at / 2, pairs), lanes / 2);
            vec rotated = values * c + permute(values, lanes ^ 1) * choose((lanes & 1) == 0, -s, s);
            store_until(dtype, out, at, 2 * pairs, rotated);
        }
    } else {
        EACH_VECTOR(at, pairs) {
            vec first = load_until(dtype, x, at, pairs), second = load_until(dtype, x + half, at, pairs);
            vec c = load_until(F32, cos, at, pairs), s = load_until(F32, sin, at, pairs);
            store_until(dtype, out, at, pairs, first * c - second * s);
            store_until(dtype, out + half, at, pairs, second * c + first * s);
        }
    }
    if (row.width > 2 * pairs) memcpy(out + 2 * half, x + 2 * half, (row.width - 2 * pairs) * size_of(dtype));
}

typedef struct {
    Rows rows;  // x is each token's first choice
    int64_t choices, choice_stride;
    const float *weights;  // [tokens, choices]
} Combination;

ROW_ENTRY(combine, Combination) {
    EACH_VECTOR(at, row.width) {
        vec sum = {0};
        for (int64_t choice = 0; choice < a->choices; choice++) {
            const char *output = row.x + choice * a->choice_stride * size_of(dtype);
            sum += a->weights[row.inner * a->choices + choice] * load_until(dtype, output, at, end);
        }
        store_until(dtype, row.out, at, end, sum);
    }
}

typedef struct {
    Rows rows;
    const float *lse;  // [tokens, heads]
    Operand sinks;
} Sinks;

ROW_ENTRY(apply_sinks, Sinks) {
    float sink;
    convert(F32, &sink, a->sinks.dtype, a->sinks.data + row.inner * size_of(a->sinks.dtype), 1);
    const vec kept = sigmoid(splat(a->lse[row.outer * a->rows.shape.inner + row.inner] - sink));
    EACH_VECTOR(at, row.width) store_until(dtype, row.out, at, end, kept * load_until(dtype, row.x, at, end));
}
