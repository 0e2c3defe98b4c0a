// Queries against latents; see latent.py in the folder above.
//
// Each lane of a vector is one head of one query, and a latent's values are broadcast. So latents are read as
// plain rows, wherever they lie, and a softmax needs no sum across lanes.
#pragma once
#include "cache.h"

#define WIDEST 1024                     // values in a latent
#define KEY_STRIDE (WIDEST + 16)        // an odd number of cache lines
#define SUMS (LANES == 16 ? 16 : 8)     // vectors that stay in registers

typedef struct {
    char *data;
    int64_t dtype, count, width, ratio;
} LatentRows;

typedef struct {
    LatentRows rows;
    Operand q;
    int64_t tokens, heads, window, sequences;
    const int32_t *starts, *lengths, *tables;  // the last is null without a cache
    int64_t table_width;
    const int32_t *first_places;  // of each sequence's position 0, where there are no tables
} Queries;

typedef struct {
    int64_t first, end;
} Entries;

INLINE int64_t page_row(const LatentRows *rows, int64_t page, int64_t offset) {
    return page * ceil_div(PAGE, rows->ratio) + offset / rows->ratio;
}

INLINE int64_t row_number(const Queries *a, int64_t s, int64_t entry) {
    int64_t token = (entry + 1) * a->rows.ratio - 1;
    if (!a->tables) return (a->first_places[s] + token) / a->rows.ratio;
    return page_row(&a->rows, a->tables[s * a->table_width + token / PAGE], token % PAGE);
}

INLINE char *latent_at(const LatentRows *rows, int64_t number) {
    return rows->data + number * rows->width * size_of(rows->dtype);
}

INLINE Entries entries_seen(const Queries *a, int64_t s, int64_t token) {
    int64_t end = MAX(a->lengths[s] - (a->starts[s + 1] - 1 - token), 0) / a->rows.ratio;
    return (Entries){a->window ? MAX(end - a->window, 0) : 0, end};
}

// `sums[i] += values[i * across + step * along] * vectors[step]`, over the steps.
INLINE void add_broadcasts(vec *sums, const float *values, int across, int along, const vec *vectors,
                           int64_t steps) {
    for (int64_t step = 0; step < steps; step++, values += along)
        EACH(i, SUMS) sums[i] = add_product(sums[i], splat(values[i * across]), vectors[step]);
}

// Whether the sequences divide the tokens, and every entry that they see lies within the rows.
bool valid_queries(const Queries *a);

// Sets `columns[c]` to column c of `count` rows from `first` on, where a row is `token * heads + head`.
void read_queries(const Queries *a, int64_t first, int count, float scale, vec *columns);

// Widens `count` latents into `keys`, with zeros up to the next multiple of SUMS in both directions.
void read_latents(const LatentRows *rows, const char *const *latents, int count, float (*keys)[KEY_STRIDE]);

void transpose_vectors(vec *square);
