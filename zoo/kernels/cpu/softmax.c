// The softmax of rows of logits, and its gradient. See softmax.py in the folder above.
#include "entry.h"

typedef struct {
    Shape shape;
    Operand logits;
    const float *temperatures;  // or null
    int64_t *ids;
    float *tops, *log_totals, *entropies;  // the last may be null
    int64_t negated;                       // the log-totals, which makes them the log-probs of `ids`
} Softmax;

INLINE vec load_logits(int dtype, const char *row, int64_t at, int64_t width) {
    if (at + LANES <= width) return load(dtype, row, at);
    return choose(lane_numbers() < (int)(width - at), load_tail(dtype, row, at, width), splat(-INFINITY));
}

INLINE void summarize(int dtype, const Softmax *a, int64_t number) {
    const char *row = row_at(&a->logits, 0, number);
    const int64_t width = a->shape.width;
    vec tops = splat(-INFINITY), places = {0};
    for (int64_t at = 0; at < width; at += LANES) {
        vec x = load_logits(dtype, row, at, width);
        places = choose(x > tops, (vec)(lane_numbers() + (int)at), places);
        tops = larger(x, tops);
    }
    const float top = lane_max(tops), gain = a->temperatures ? 1 / a->temperatures[number] : 1;
    int64_t id = width - 1;
    for (int lane = 0; lane < LANES; lane++)
        if (tops[lane] == top) id = MIN(id, ((ivec)places)[lane]);
    vec sums = {0}, lost = {0}, moments = {0};
    for (int64_t at = 0; at < width; at += 4 * LANES) {
        vec term = {0};
        EACH(i, 4) {
            vec d = larger(splat(-88), (load_logits(dtype, row, at + i * LANES, width) - top) * gain);
            vec weight = exp_negative(d);
            term += weight, moments += weight * d;
        }
        term -= lost;  // compensated summation, as a vocabulary has many small terms
        vec next = sums + term;
        lost = next - sums - term, sums = next;
    }
    const float total = lane_sum(sums), log_total = logf(total);
    a->ids[number] = id, a->tops[number] = top, a->log_totals[number] = a->negated ? -log_total : log_total;
    if (a->entropies) a->entropies[number] = log_total - lane_sum(moments) / total;
}

static void softmax_row(const void *arguments, int64_t outer, int64_t number) {
    const Softmax *a = arguments;
    FOR_DTYPE(a->logits.dtype, summarize, a, number);
}

ENTRY softmax(const Softmax *a) {
    share_rows(softmax_row, a, a->shape);
    return OK;
}

typedef struct {
    Shape shape;
    Operand raw;
    const int64_t *targets;
    double scale, cap;
    const float *softmax, *grad_logprob, *grad_entropy;  // the last may be null
    Operand out;
} Gradient;

static void gradient_row(const void *arguments, int64_t outer, int64_t number) {
    const Gradient *a = arguments;
    const int64_t rows = a->shape.inner, width = a->shape.width;
    const int target = MAX(MIN(a->targets[number], width), -1), from = a->raw.dtype, to = a->out.dtype;
    const float top = a->softmax[number], log_total = a->softmax[rows + number];
    const float scale = a->scale, cap = a->cap;
    const float grad = a->grad_logprob[number], grad_entropy = a->grad_entropy ? a->grad_entropy[number] : 0;
    const float entropy = a->grad_entropy ? a->softmax[2 * rows + number] : 0;
    const char *raw = row_at(&a->raw, outer, number);
    char *out = row_at(&a->out, outer, number);
    for (int64_t at = 0; at < width; at += LANES) {
        vec logits = load_until(from, raw, at, width) * scale, slope = splat(scale);
        if (cap != 0) {
            vec squashed = hyperbolic_tangent(logits / cap);
            logits = squashed * cap, slope *= 1 - squashed * squashed;
        }
        // Anything lower is lost in any sum, and would lead to slow denormals.
        vec logprobs = larger(splat(-50), smaller(splat(0), logits - top) - log_total);
        vec others = exp_negative(logprobs) * (grad + grad_entropy * (logprobs + entropy));
        vec at_target = choose(lane_numbers() + (int)at == target, splat(grad), splat(0));
        store_until(to, out, at, width, (at_target - others) * slope);
    }
}

ENTRY logit_gradient(const Gradient *a) {
    share_rows(gradient_row, a, a->shape);
    return OK;
}
