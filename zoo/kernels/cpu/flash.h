// One task of attention, which flash.c computes on one thread.
#pragma once
#include "attention_call.h"

#define TASK_ROWS 96  // the most that a task has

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

// A row of a partial result is its weighted values, its largest score, and the sum of its weights.
INLINE int64_t partial_width(const Attention *a) { return padded_head_size(&a->cache) + 2; }

// `following` is the thread's next task, if that is known.
void run_task(const Attention *a, const Task *task, const Task *following);

// Writes a row's results from its weighted values, its largest score and the sum of its weights.
void finish_row(const Attention *a, char *out, float *lse, const float *values, float top, float total);
