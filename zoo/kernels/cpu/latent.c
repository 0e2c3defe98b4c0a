// Reading and writing latents.
#include "latent.h"

bool valid_queries(const Queries *a) {
    if (a->starts[0] != 0 || a->starts[a->sequences] != a->tokens) return false;
    for (int64_t s = 0; s < a->sequences; s++) {
        if (a->starts[s + 1] < a->starts[s] || a->lengths[s] < 0) return false;
        if (a->tables && ceil_div(a->lengths[s], PAGE) > a->table_width) return false;
        int64_t last = a->lengths[s] / a->rows.ratio - 1, step = ceil_div(PAGE, a->rows.ratio);
        if (last < 0 || a->starts[s + 1] == a->starts[s]) continue;
        if (!a->tables) {
            int64_t first = entries_seen(a, s, a->starts[s]).first;
            if (row_number(a, s, first) < 0 || row_number(a, s, last) >= a->rows.count) return false;
            continue;
        }
        int64_t first = entries_seen(a, s, a->starts[s]).first * a->rows.ratio / PAGE;
        for (int64_t index = first; index < ceil_div(a->lengths[s], PAGE); index++) {
            int64_t page = a->tables[s * a->table_width + index];
            if (page < 0 || (page + 1) * step > a->rows.count) return false;
        }
    }
    return true;
}

void transpose_vectors(vec *square) {
    const ivec lanes = lane_numbers(), low = lanes / 2 + lanes % 2 * LANES, high = low + LANES / 2;
    vec now[LANES], next[LANES];
    EACH(i, LANES) now[i] = square[i];
    for (int round = 1; round < LANES; round *= 2) {
        EACH(i, LANES) next[i] = permute_two(now[i / 2], now[i / 2 + LANES / 2], i % 2 ? high : low);
        EACH(i, LANES) now[i] = next[i];
    }
    EACH(i, LANES) square[i] = now[i];
}

void read_queries(const Queries *a, int64_t first, int count, float scale, vec *columns) {
    const char *rows[LANES];
    for (int i = 0; i < count; i++) rows[i] = row_at(&a->q, (first + i) / a->heads, (first + i) % a->heads);
    for (int64_t at = 0; at < a->rows.width; at += LANES) {
        for (int i = 0; i < LANES; i++)
            columns[at + i] =
                i < count ? load_until(a->q.dtype, rows[i], at, a->rows.width) * scale : splat(0);
        transpose_vectors(columns + at);
    }
}

INLINE void widen_latent(int dtype, const char *latent, int64_t width, float *key) {
    for (int64_t at = 0; at < width; at += LANES) store(F32, key, at, load_until(dtype, latent, at, width));
}

void read_latents(const LatentRows *rows, const char *const *latents, int count, float (*keys)[KEY_STRIDE]) {
    const int64_t width = rows->width, padded = ceil_div(width, SUMS) * SUMS;
    for (int i = 0; i < count; i++) {
        FOR_DTYPE(rows->dtype, widen_latent, latents[i], width, keys[i]);
        if (padded > width) memset(keys[i] + width, 0, (padded - width) * sizeof(float));
    }
    for (int i = count; i % SUMS; i++) memset(keys[i], 0, padded * sizeof(float));
}

typedef struct {
    LatentRows rows;
    Operand x;
    const int32_t *places;
    int64_t tokens;
} Writing;

static void write_latent(const void *arguments, int64_t outer, int64_t token) {
    const Writing *a = arguments;
    const int64_t place = a->places[token];
    if (place < 0) return;
    char *row = latent_at(&a->rows, page_row(&a->rows, place / PAGE, place % PAGE));
    convert(a->rows.dtype, row, a->x.dtype, row_at(&a->x, 0, token), a->rows.width);
}

ENTRY write_latents(const Writing *a) {
    for (int64_t token = 0; token < a->tokens; token++)
        if (page_row(&a->rows, a->places[token] / PAGE, a->places[token] % PAGE) >= a->rows.count)
            return BAD_INDEX;
    share_rows(write_latent, a, (Shape){1, a->tokens, a->rows.width});
    return OK;
}

typedef struct {
    Shape shape;
    char *out;
    Operand x, y;
    int64_t x_width;
} Joining;

static void join_row(const void *arguments, int64_t outer, int64_t inner) {
    const Joining *a = arguments;
    const int64_t size = size_of(a->x.dtype), bytes = a->shape.width * size, first = a->x_width * size;
    char *out = a->out + (outer * a->shape.inner + inner) * bytes;
    memcpy(out, row_at(&a->x, outer, inner), first);
    memcpy(out + first, row_at(&a->y, outer, inner), bytes - first);
}

ENTRY join(const Joining *a) {
    share_rows(join_row, a, a->shape);
    return OK;
}
