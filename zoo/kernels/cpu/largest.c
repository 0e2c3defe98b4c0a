// Picks the largest logits of each row: experts for a router, and the token of greedy decoding.
#include "entry.h"

typedef struct {
    Shape shape;
    Operand logits;
    int64_t *ids;    // [rows, k]
    float *weights;  // [rows, k]: probabilities for a router, a log-probability for greedy decoding
    int64_t k, normalize;
} Choice;

INLINE vec load_logits(int dtype, const char *row, int64_t at, int64_t width) {
    if (at + LANES <= width) return load(dtype, row, at);
    return choose(lane_numbers() < (int)(width - at), load_tail(dtype, row, at, width), splat(-INFINITY));
}

// The first largest logit's id. Also gives that logit, and the sum of e^(logit - top).
static int64_t scan(int dtype, const char *row, int64_t width, float *top, float *total) {
    vec tops = splat(-INFINITY), places = {0}, sums = {0};
    for (int64_t at = 0; at < width; at += LANES) {
        vec x = load_logits(dtype, row, at, width);
        places = choose(x > tops, (vec)(lane_numbers() + (int)at), places);
        tops = larger(x, tops);
    }
    float largest = lane_max(tops);
    int64_t id = width - 1;
    for (int lane = 0; lane < LANES; lane++)
        if (tops[lane] == largest) id = MIN(id, ((ivec)places)[lane]);
    vec lost = {0};  // compensated summation, as a vocabulary has many small terms
    for (int64_t at = 0; at < width; at += LANES) {
        vec term = exp_negative(load_logits(dtype, row, at, width) - largest) - lost, next = sums + term;
        lost = next - sums - term, sums = next;
    }
    *top = largest, *total = lane_sum(sums);
    return id;
}

static void greedy_row(const void *arguments, int64_t outer, int64_t row) {
    const Choice *a = arguments;
    float top, total;
    a->ids[row] = scan(a->logits.dtype, row_at(&a->logits, outer, row), a->shape.width, &top, &total);
    a->weights[row] = -logf(total);
}

ENTRY greedy(const Choice *a) {
    share_rows(greedy_row, a, a->shape);
    return OK;
}

static void route_row(const void *arguments, int64_t outer, int64_t row) {
    const Choice *a = arguments;
    int64_t width = a->shape.width, *ids = a->ids + row * a->k, kept = 0;
    float logits[width], *weights = a->weights + row * a->k, top, total, chosen = 0;
    convert(F32, logits, a->logits.dtype, row_at(&a->logits, outer, row), width);
    scan(F32, (const char *)logits, width, &top, &total);
    for (int64_t id = 0; id < width; id++) {  // an insertion sort, whose ids are valid even among NaNs
        int64_t place = kept;
        kept = MIN(kept + 1, a->k);
        for (; place > 0 && logits[id] > logits[ids[place - 1]]; place--)
            if (place < a->k) ids[place] = ids[place - 1];
        if (place < a->k) ids[place] = id;
    }
    for (int64_t i = 0; i < a->k; i++) chosen += weights[i] = expf(logits[ids[i]] - top) / total;
    for (int64_t i = 0; i < a->k && a->normalize; i++) weights[i] /= chosen;
}

ENTRY route(const Choice *a) {
    share_rows(route_row, a, a->shape);
    return OK;
}
