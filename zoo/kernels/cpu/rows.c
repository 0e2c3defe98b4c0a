// Operations that make each row of the result from the same row of their inputs.
#include "entry.h"
#include "functions.h"

typedef struct {
    Shape shape;
    char *out;  // contiguous, in x's dtype
    Operand x;
} Rows;

// Defines entry point `name`, whose body sees its arguments `a`, and a row's `x`, `out`, `dtype` and `width`.
// It is compiled for each dtype.
#define ROW_ENTRY(name, Arguments) \
    INLINE void name##_body(int, const Arguments *, int64_t, int64_t, const char *, char *, int64_t); \
    static void name##_row(const void *arguments, int64_t outer, int64_t inner) { \
        const Arguments a = *(const Arguments *)arguments; \
        const Rows *r = &a.rows; \
        char *out = r->out + (outer * r->shape.inner + inner) * r->shape.width * size_of(r->x.dtype); \
        FOR_DTYPE(r->x.dtype, name##_body, &a, outer, inner, row_at(&r->x, outer, inner), out, r->shape.width); \
    } \
    ENTRY name(const Arguments *a) { \
        share_rows(name##_row, a, a->rows.shape); \
        return OK; \
    } \
    INLINE void name##_body(int dtype, const Arguments *a, int64_t outer, int64_t inner, const char *x, \
                            char *out, int64_t width)

#define EACH_VECTOR(at, width) for (int64_t at = 0; at < width; at += LANES)

typedef struct {
    Rows rows;
    Operand weight, bias;  // either may be null
    int64_t centered;
    double eps, offset;
} Norm;

ROW_ENTRY(norm, Norm) {
    vec sum = {0}, squares = {0};
    if (a->centered)
        EACH_VECTOR(at, width) sum += load_until(dtype, x, at, width);
    float mean = lane_sum(sum) / width;
    EACH_VECTOR(at, width) {
        vec centered = load_until(dtype, x, at, width) - mean;
        if (at + LANES > width) centered = choose(lane_numbers() < (int)(width - at), centered, splat(0));
        squares += centered * centered;
    }
    float factor = 1 / sqrtf(lane_sum(squares) / width + (float)a->eps), offset = a->offset;
    const char *weight = row_at(&a->weight, outer, inner), *bias = row_at(&a->bias, outer, inner);
    EACH_VECTOR(at, width) {
        vec y = (load_until(dtype, x, at, width) - mean) * factor;
        if (a->weight.data) y *= load_until(a->weight.dtype, weight, at, width) + offset;
        if (a->bias.data) y += load_until(a->bias.dtype, bias, at, width);
        store_until(dtype, out, at, width, y);
    }
}

typedef struct {
    Rows rows;
    Operand y;
    double scale;
} Add;

ROW_ENTRY(add, Add) {
    const char *y = row_at(&a->y, outer, inner);
    float scale = a->scale;
    EACH_VECTOR(at, width) {
        vec sum = load_until(dtype, x, at, width) + scale * load_until(a->y.dtype, y, at, width);
        store_until(dtype, out, at, width, sum);
    }
}

typedef struct {
    Rows rows;
    int64_t function;
    double constant;
    int64_t gated;  // x's rows are twice as wide, and their second half multiplies the result
} Map;

INLINE void map_values(int dtype, int function, const Map *a, const char *x, char *out, int64_t width) {
    const char *up = x + width * size_of(dtype);
    EACH_VECTOR(at, width) {
        fetch(x + at * size_of(dtype) + 2048);
        vec y = apply(function, load_until(dtype, x, at, width), a->constant);
        store_until(dtype, out, at, width, a->gated ? y * load_until(dtype, up, at, width) : y);
    }
}

ROW_ENTRY(map, Map) {
    // The commonest have loops of their own, which keep their constants in registers.
    if (a->function == GELU) map_values(dtype, GELU, a, x, out, width);
    else if (a->function == SILU) map_values(dtype, SILU, a, x, out, width);
    else map_values(dtype, a->function, a, x, out, width);
}

typedef struct {
    Rows rows;
    const float *cos, *sin;  // [outer, pairs]
    int64_t pairs, interleaved;
} Rotation;

ROW_ENTRY(rotate, Rotation) {
    int64_t pairs = a->pairs, half = pairs * size_of(dtype);
    const float *cos = a->cos + outer * pairs, *sin = a->sin + outer * pairs;
    if (a->interleaved) {
        ivec lanes = lane_numbers();
        EACH_VECTOR(at, 2 * pairs) {
            vec values = load_until(dtype, x, at, 2 * pairs);
            vec c = permute(load_until(F32, cos, at / 2, pairs), lanes / 2);
            vec s = permute(load_until(F32, sin, at / 2, pairs), lanes / 2);
            vec turned = values * c + permute(values, lanes ^ 1) * choose((lanes & 1) == 0, -s, s);
            store_until(dtype, out, at, 2 * pairs, turned);
        }
    } else {
        EACH_VECTOR(at, pairs) {
            vec first = load_until(dtype, x, at, pairs), second = load_until(dtype, x + half, at, pairs);
            vec c = load_until(F32, cos, at, pairs), s = load_until(F32, sin, at, pairs);
            store_until(dtype, out, at, pairs, first * c - second * s);
            store_until(dtype, out + half, at, pairs, second * c + first * s);
        }
    }
    if (width > 2 * pairs) memcpy(out + 2 * half, x + 2 * half, (width - 2 * pairs) * size_of(dtype));
}

typedef struct {
    Rows rows;  // x is each token's first choice
    int64_t choices, choice_stride;
    const float *weights;  // [tokens, choices]
} Combination;

ROW_ENTRY(combine, Combination) {
    EACH_VECTOR(at, width) {
        vec sum = {0};
        for (int64_t choice = 0; choice < a->choices; choice++) {
            const char *output = x + choice * a->choice_stride * size_of(dtype);
            sum += a->weights[inner * a->choices + choice] * load_until(dtype, output, at, width);
        }
        store_until(dtype, out, at, width, sum);
    }
}
