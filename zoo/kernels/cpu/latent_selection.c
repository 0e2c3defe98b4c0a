// An indexer's choice of entries. Only a few tokens have their scores in memory at a time.
#include "latent.h"

#define TOKENS 32
#define PART 1024  // entries that one task scores

typedef struct {
    Queries queries;
    const float *weights;  // [tokens, heads]
    int64_t budget;
    int32_t *chosen;  // [tokens, budget]
} Selection;

typedef struct {
    const Selection *selection;
    int64_t first_token, sequences[TOKENS], parts;
    int32_t *ranks;  // [TOKENS, parts * PART]: integers in the order of the scores
} Round;

INLINE int32_t rank_of(float score) {
    int32_t bits = READ(int32_t, &score);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

INLINE int64_t entry_count(const Round *round, int64_t i) {
    return entries_seen(&round->selection->queries, round->sequences[i], round->first_token + i).end;
}

static void score_part(const void *arguments, int64_t item) {
    const Round *round = arguments;
    const Selection *a = round->selection;
    const Queries *q = &a->queries;
    const int64_t query = item / round->parts, token = round->first_token + query;
    const int64_t count = entry_count(round, query);
    const int64_t first = item % round->parts * PART, end = MIN(first + PART, count), width = q->rows.width;
    if (count <= a->budget || first >= end) return;
    vec queries[width + LANES], scores[PART] = {0};
    float keys[SUMS][KEY_STRIDE] ALIGNED;
    const char *latents[PART];
    for (int64_t entry = first; entry < end; entry++)
        latents[entry - first] = latent_at(&q->rows, row_number(q, round->sequences[query], entry));
    for (int64_t head = 0; head < q->heads; head += LANES) {
        read_queries(q, token * q->heads + head, MIN(LANES, q->heads - head), 1, queries);
        const vec weights = load_until(F32, a->weights + token * q->heads, head, q->heads);
        for (int64_t at = 0; at < end - first; at += SUMS) {
            vec sums[SUMS] = {0};
            read_latents(&q->rows, latents + at, MIN(SUMS, end - first - at), keys);
            add_broadcasts(sums, keys[0], KEY_STRIDE, 1, queries, width);
            EACH(i, SUMS) scores[at + i] += larger(splat(0), sums[i]) * weights;
        }
    }
    for (int64_t at = 0; at < end - first; at++)
        round->ranks[item * PART + at] = rank_of(lane_sum(scores[at]));
}

static int64_t count_above(const int32_t *ranks, int64_t count, int32_t bar) {
    ivec lane_counts = {0};
    int64_t at = 0, total = 0;
    for (; at + LANES <= count; at += LANES) lane_counts -= READ(ivec, ranks + at) > bar;
    for (; at < count; at++) total += ranks[at] > bar;
    EACH(i, LANES) total += lane_counts[i];
    return total;
}

// In the order of the entries. Among equal scores, the earliest win.
static void choose_entries(const void *arguments, int64_t query) {
    const Round *round = arguments;
    const int64_t budget = round->selection->budget, count = entry_count(round, query);
    const int32_t *ranks = round->ranks + query * round->parts * PART;
    int32_t *chosen = round->selection->chosen + (round->first_token + query) * budget;
    if (count <= budget) {
        for (int64_t at = 0; at < budget; at++) chosen[at] = at < count ? at : -1;
        return;
    }
    int64_t low = INT32_MIN, high = INT32_MAX;  // closes in on the rank of the last that is chosen
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (count_above(ranks, count, middle) < budget) high = middle;
        else low = middle + 1;
    }
    int64_t ties = budget - count_above(ranks, count, low);
    for (int64_t entry = 0; entry < count; entry++)
        if (ranks[entry] > low || (ranks[entry] == low && ties-- > 0)) *chosen++ = entry;
}

ENTRY select_latents(const Selection *a) {
    const Queries *q = &a->queries;
    if (!valid_queries(q) || q->window) return BAD_INDEX;
    int64_t most = 1;
    for (int64_t s = 0; s < q->sequences; s++) most = MAX(most, q->lengths[s] / q->rows.ratio);
    Round round = {a, .parts = ceil_div(most, PART)};
    round.ranks = malloc(MIN(TOKENS, q->tokens + 1) * round.parts * PART * sizeof *round.ranks);
    if (!round.ranks) return NO_MEMORY;
    for (int64_t s = 0; round.first_token < q->tokens; round.first_token += TOKENS) {
        const int64_t tokens = MIN(TOKENS, q->tokens - round.first_token);
        for (int64_t i = 0; i < tokens; i++) {
            while (q->starts[s + 1] <= round.first_token + i) s++;
            round.sequences[i] = s;
        }
        if (most > a->budget) share(score_part, &round, tokens * round.parts, tokens * most * q->rows.width);
        share(choose_entries, &round, tokens, tokens * MAX(most, a->budget));
    }
    free(round.ranks);
    return OK;
}
