// What a mixture of experts does besides its products.
#include "entry.h"
#include "functions.h"

enum { SOFTMAX_SCORE, SIGMOID_SCORE, SQRT_SOFTPLUS_SCORE };  // as in experts.py

typedef struct {
    Shape shape;
    Operand logits, correction, scales;  // the last two may be null
    const int64_t *preset;                // [rows, chosen], or null to choose
    int64_t *ids;                        // [rows, chosen]
    float *weights;
    int64_t chosen, normalize, score, groups, kept_groups;
    double scale, eps;
} Selection;

// The places of the `k` largest values, best first. An insertion sort, which NaNs do not upset.
static void rank_values(const float *values, int64_t count, int64_t k, int64_t *ids) {
    for (int64_t id = 0; id < count; id++) {
        int64_t place = MIN(id, k);
        for (; place > 0 && values[id] > values[ids[place - 1]]; place--)
            if (place < k) ids[place] = ids[place - 1];
        if (place < k) ids[place] = id;
    }
}

// `x` has room for whole vectors.
static void score_logits(int score, float *x, int64_t count) {
    if (score == SIGMOID_SCORE) {
        for (int64_t at = 0; at < count; at += LANES)
            store(F32, x, at, sigmoid(load_until(F32, x, at, count)));
    } else if (score == SQRT_SOFTPLUS_SCORE) {
        for (int64_t i = 0; i < count; i++) x[i] = sqrtf(x[i] > 20 ? x[i] : log1pf(expf(x[i])));
    } else {
        float top = -INFINITY, total = 0;
        for (int64_t i = 0; i < count; i++) top = MAX(top, x[i]);
        for (int64_t at = 0; at < count; at += LANES)
            store(F32, x, at, exp_negative(smaller(splat(0), load_until(F32, x, at, count) - top)));
        for (int64_t i = 0; i < count; i++) total += x[i];
        for (int64_t i = 0; i < count; i++) x[i] /= total;
    }
}

static void drop_groups(const Selection *a, float *merits) {
    int64_t size = a->shape.width / a->groups, best[2], order[a->groups];
    float sums[a->groups];
    for (int64_t group = 0; group < a->groups; group++) {
        const float *members = merits + group * size;
        rank_values(members, size, 2, best);
        sums[group] = members[best[0]] + members[best[1]];
    }
    rank_values(sums, a->groups, a->groups, order);
    for (int64_t place = a->kept_groups; place < a->groups; place++)
        for (int64_t i = 0; i < size; i++) merits[order[place] * size + i] = -INFINITY;
}

static void select_row(const void *arguments, int64_t outer, int64_t row) {
    const Selection *a = arguments;
    int64_t count = a->shape.width, k = a->chosen, *ids = a->ids + row * k;
    float scores[count + LANES], other[count], *weights = a->weights + row * k, total = 0;
    convert(F32, scores, a->logits.dtype, row_at(&a->logits, outer, row), count);
    score_logits(a->score, scores, count);
    if (a->preset) {
        memcpy(ids, a->preset + row * k, k * sizeof *ids);
    } else {
        if (a->correction.data) convert(F32, other, a->correction.dtype, a->correction.data, count);
        for (int64_t i = 0; i < count; i++) other[i] = a->correction.data ? other[i] + scores[i] : scores[i];
        if (a->kept_groups < a->groups) drop_groups(a, other);
        rank_values(other, count, k, ids);
    }
    for (int64_t i = 0; i < k; i++) total += weights[i] = scores[ids[i]];
    if (a->scales.data) convert(F32, other, a->scales.dtype, a->scales.data, count);
    for (int64_t i = 0; i < k; i++) {
        if (a->normalize) weights[i] /= total + (float)a->eps;
        weights[i] *= (float)a->scale * (a->scales.data ? other[ids[i]] : 1);
    }
}

ENTRY select_experts(const Selection *a) {
    for (int64_t i = 0; a->preset && i < a->shape.inner * a->chosen; i++)
        if (a->preset[i] < 0 || a->preset[i] >= a->shape.width) return BAD_INDEX;
    share_rows(select_row, a, a->shape);
    return OK;
}

typedef struct {
    Shape shape;
    char *out;  // contiguous
    Operand x;
} Rows;

INLINE char *out_row(const Rows *r, int dtype, int64_t outer, int64_t inner) {
    return r->out + (outer * r->shape.inner + inner) * r->shape.width * size_of(dtype);
}

static void widen_row(const void *arguments, int64_t outer, int64_t inner) {
    const Rows *r = arguments;
    convert(F32, out_row(r, F32, outer, inner), r->x.dtype, row_at(&r->x, outer, inner), r->shape.width);
}

ENTRY to_float32(const Rows *a) {
    share_rows(widen_row, a, a->shape);
    return OK;
}

typedef struct {
    Rows rows;  // x's are twice as wide
    int64_t function, interleaved;
    double limit, slope, shift;
} Gate;

INLINE void gate_values(int dtype, const Gate *a, const char *x, char *out) {
    const int64_t width = a->rows.shape.width;
    const vec limit = splat(a->limit);
    const float slope = a->slope, shift = a->shift;
    const ivec even = lane_numbers() * 2 % LANES, lower = lane_numbers() < LANES / 2;
    for (int64_t at = 0; at < width; at += LANES) {
        vec gate, up;
        if (a->interleaved) {
            vec first = load_until(dtype, x, 2 * at, 2 * width), second = {0};
            if (2 * at + LANES < 2 * width) second = load_until(dtype, x, 2 * at + LANES, 2 * width);
            gate = choose(lower, permute(first, even), permute(second, even));
            up = choose(lower, permute(first, even + 1), permute(second, even + 1));
        } else {
            gate = load_until(dtype, x, at, width);
            up = load_until(dtype, x + width * size_of(dtype), at, width);
        }
        gate = smaller(limit, gate), up = larger(-limit, smaller(limit, up));
        if (a->function == SILU) gate *= sigmoid(slope * gate);
        else apply(a->function, 1, &gate, 0);
        store_until(dtype, out, at, width, gate * (up + shift));
    }
}

static void gate_row(const void *arguments, int64_t outer, int64_t inner) {
    const Gate *a = arguments;
    const Rows *r = &a->rows;
    FOR_DTYPE(r->x.dtype, gate_values, a, row_at(&r->x, outer, inner), out_row(r, r->x.dtype, outer, inner));
}

ENTRY clamped_gate(const Gate *a) {
    share_rows(gate_row, a, a->rows.shape);
    return OK;
}

typedef struct {
    Rows rows;
    Operand table;
    const int64_t *experts;  // [outer, inner]
    int64_t count;
} Biases;

INLINE void add_bias(int dtype, const Biases *a, const char *x, const char *bias, char *out) {
    const int64_t width = a->rows.shape.width;
    for (int64_t at = 0; at < width; at += LANES)
        store_until(dtype, out, at, width,
                    load_until(dtype, x, at, width) + load_until(a->table.dtype, bias, at, width));
}

static void add_bias_row(const void *arguments, int64_t outer, int64_t inner) {
    const Biases *a = arguments;
    const Rows *r = &a->rows;
    const int64_t expert = a->experts[outer * r->shape.inner + inner];
    const char *x = row_at(&r->x, outer, inner);
    char *out = out_row(r, r->x.dtype, outer, inner);
    if (expert < 0) memcpy(out, x, r->shape.width * size_of(r->x.dtype));
    else FOR_DTYPE(r->x.dtype, add_bias, a, x, row_at(&a->table, 0, expert), out);
}

ENTRY add_expert_biases(const Biases *a) {
    for (int64_t i = 0; i < a->rows.shape.outer * a->rows.shape.inner; i++)
        if (a->experts[i] >= a->count) return BAD_INDEX;
    share_rows(add_bias_row, a, a->rows.shape);
    return OK;
}

typedef struct {
    const int64_t *experts;
    int64_t *out, count, first, end;
} Renumbering;

ENTRY local_experts(const Renumbering *a) {
    for (int64_t i = 0; i < a->count; i++)
        a->out[i] = a->experts[i] >= a->first && a->experts[i] < a->end ? a->experts[i] - a->first : -1;
    return OK;
}
