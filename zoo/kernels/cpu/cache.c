#include "cache.h"

// One head's row in the cache's dtype: the row itself, or a copy in `spare`.
static const void *stored_form(const Cache *c, int dtype, const char *row, const float *scale, float *spare) {
    if (dtype == c->dtype) return row;
    float wide[c->head_size];
    convert(F32, wide, dtype, row, c->head_size);
    if (c->dtype == FP8)
        for (int64_t at = 0; at < c->head_size; at += LANES)
            store_until(F32, wide, at, c->head_size, load_until(F32, wide, at, c->head_size) / *scale);
    convert(c->dtype, spare, F32, wide, c->head_size);
    return spare;
}

void write_slot(const Cache *c, const Operand *k, const Operand *v, int64_t token, int64_t head,
                int64_t slot) {
    int64_t offset = page_offset(c, slot / PAGE, head), place = slot % PAGE, width = c->head_size;
    int size = size_of(c->dtype), per_step = values_per_step(tile_dtype(c)), column = size * per_step;
    float spare[width];
    const void *key = stored_form(c, k->dtype, row_at(k, token, head), c->scales, spare);
    copy_strided(column, c->keys + offset + place * column, PAGE, key, 1, width / per_step);
    const void *value = stored_form(c, v->dtype, row_at(v, token, head), c->scales + 1, spare);
    char *target = c->values + offset + place / per_step * width * column + place % per_step * size;
    if (per_step == 1) memcpy(target, value, width * size);
    else copy_strided(size, target, per_step, value, 1, width);
}

typedef struct {
    Cache cache;
    Operand k, v;
    const int32_t *slots;
    int64_t tokens;
} Writing;

static void write_head(const void *arguments, int64_t token, int64_t head) {
    const Writing *a = arguments;
    if (a->slots[token] >= 0) write_slot(&a->cache, &a->k, &a->v, token, head, a->slots[token]);
}

ENTRY write_cache(const Writing *a) {
    for (int64_t token = 0; token < a->tokens; token++)
        if (a->slots[token] >= a->cache.pages * PAGE) return BAD_INDEX;
    share_rows(write_head, a, (Shape){a->tokens, a->cache.heads, 8 * a->cache.head_size});
    return OK;
}

const char *readable_keys(const Cache *c, int64_t offset, float *spare) {
    if (read_directly(c)) return c->keys + offset;
    convert(F32, spare, c->dtype, c->keys + offset, PAGE * c->head_size);
    return (const char *)spare;
}

const char *readable_values(const Cache *c, int64_t offset, int64_t first, int64_t end, float *spare) {
    const char *page = c->values + offset;
    if (read_directly(c) && first <= 0 && end >= PAGE) return page;
    int dtype = tile_dtype(c);
    int64_t width = padded_head_size(c);
    if (dtype == BF16) {
        for (int slot = 0; slot < PAGE; slot += 2) {
            uint32_t kept = (first <= slot && slot < end ? 0xffff : 0) |
                            (first <= slot + 1 && slot + 1 < end ? 0xffff0000 : 0);
            for (int64_t at = slot / 2 * width; at < (slot / 2 + 1) * width; at += LANES)
                store(F32, spare, at, kept ? (vec)((uvec)load(F32, page, at) & kept) : splat(0));
        }
    } else {
        if (first > 0 || end < PAGE || width > c->head_size) memset(spare, 0, PAGE * width * size_of(dtype));
        for (int64_t slot = MAX(first, 0); slot < MIN(end, PAGE); slot++)
            convert(dtype, (char *)spare + slot * width * size_of(dtype), c->dtype,
                    page + slot * c->head_size * size_of(c->dtype), c->head_size);
    }
    return (const char *)spare;
}
