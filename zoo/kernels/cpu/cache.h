// The KV cache. A head's page holds keys as [head_size, PAGE] and values as [PAGE, head_size], so that each
// is the right side of a tile. Where tiles read bfloat16 pages directly, the first axis goes in pairs, as in
// tile.h.
#pragma once
#include "entry.h"
#include "tile.h"

#define PAGE 16

typedef struct {
    char *keys, *values;
    const float *scales;
    int64_t dtype, pages, heads, head_size;
} Cache;

// Whether tiles read the pages as they are, rather than float32 copies.
INLINE bool read_directly(const Cache *c) { return c->dtype != FP8 && c->head_size % 16 == 0; }
INLINE int tile_dtype(const Cache *c) { return read_directly(c) ? c->dtype : F32; }

INLINE int64_t page_offset(const Cache *c, int64_t page, int64_t head) {
    return (page * c->heads + head) * PAGE * c->head_size * size_of(c->dtype);
}

// The values in a row of a page that tiles read, which is whole vectors.
INLINE int64_t padded_head_size(const Cache *c) { return ceil_div(c->head_size, LANES) * LANES; }

// Stores one head of one token.
void write_slot(const Cache *cache, const Operand *k, const Operand *v, int64_t token, int64_t head,
                int64_t slot);

// A page's keys as tiles read them: the page itself, or a copy in `spare`.
const char *readable_keys(const Cache *cache, int64_t offset, float *spare);

// The same for its values, which are zero outside slots `first` to `end`: a weight of zero would not hide a
// NaN.
const char *readable_values(const Cache *cache, int64_t offset, int64_t first, int64_t end, float *spare);
