// Attention is cut into tasks by attention.c, and each task is computed by flash.c.
#pragma once
#include "cache.h"

#define TASK_ROWS 96
#define NO_KEYS -1e30f  // as in attention.py

typedef struct {
    Cache cache;
    Operand q;   // [tokens, heads, head_size]
    char *out;   // the same, contiguous
    float *lse;  // [tokens, heads], or null
    int64_t tokens, heads;
    double scale, soft_cap;
    int64_t window, causal;
    const float *slopes;
    int64_t sequences;
    const int32_t *starts, *reach;
    const int32_t *lengths, *tables;  // null for whole sequences, whose cache has no pages
    int64_t table_stride, table_width;
    Operand k, v;  // of whole sequences, in q's dtype
} Attention;

// Some rows of one sequence and KV head, over some of its keys. The query heads that share the KV head are
// successive rows, so they share one pass over the keys: a row is numbered `query * group + head in the
// group`.
typedef struct {
    int64_t sequence, head, first_row, rows;
    int64_t first_key, end_key;
    int64_t part, parts;  // of the rows' keys. The tasks of all parts follow each other.
    float *partial;       // if there are several parts: [rows, partial_width]
    int64_t cost_before;  // of all earlier tasks
} Task;

typedef struct {
    int64_t first, end;
} Span;

INLINE int64_t group_size(const Attention *a) { return a->heads / a->cache.heads; }
INLINE int64_t query_count(const Attention *a, int64_t s) { return a->starts[s + 1] - a->starts[s]; }
INLINE int64_t key_count(const Attention *a, int64_t s) {
    return a->lengths ? a->lengths[s] : query_count(a, s);
}

// A row of a partial result is its weighted values, its largest score, and the sum of its weights.
INLINE int64_t partial_width(const Attention *a) { return padded_head_size(&a->cache) + 2; }

INLINE int64_t page_of(const Attention *a, int64_t s, int64_t index) {
    return a->tables[s * a->table_stride + index];
}

INLINE char *output_at(const Attention *a, int64_t token, int64_t head) {
    return a->out + (token * a->heads + head) * a->cache.head_size * size_of(a->q.dtype);
}

INLINE float *lse_at(const Attention *a, int64_t token, int64_t head) {
    return a->lse ? a->lse + token * a->heads + head : NULL;
}

INLINE int64_t position_of(const Attention *a, int64_t s, int64_t query) {
    return key_count(a, s) - query_count(a, s) + query;
}

INLINE Span keys_seen(const Attention *a, int64_t s, int64_t query) {
    int64_t position = position_of(a, s, query), length = key_count(a, s);
    int64_t last = a->reach ? a->reach[a->starts[s] + query] : position;
    if (!a->causal) last = a->window ? position + a->window - 1 : length;
    return (Span){a->window ? MAX(position - a->window + 1, 0) : 0, MIN(last + 1, length)};
}

// Lays `count` tokens of a whole sequence out as a page's keys and values, each of PAGE padded rows at most.
void fill_page(const Attention *a, int64_t head, int64_t token, int count, float *keys, float *values);

// `following` is the thread's next task, if that is known.
void run_task(const Attention *a, const Task *task, const Task *following);

// Writes a row's results from its weighted values, its largest score and the sum of its weights.
void finish_row(const Attention *a, char *out, float *lse, const float *values, float top, float total);
