// Attention over latents. A task is one vector of rows, where a row is `token * heads + head`.
#include "attention_call.h"
#include "latent.h"

#define BLOCK 32  // latents that are widened at a time
// A lone query's keys are cut into parts, so that one sequence can occupy every thread. The cuts depend on
// its own length alone, and so does the result. An exact build cuts none.
#define LEAST_PART 64
#define MOST_PARTS 8

typedef struct {
    Queries queries;
    double scale;
    int64_t value_size;
    const int32_t *chosen;  // [tokens, choices], or null
    int64_t choices;
    char *out;
    float *lse;
} LatentAttention;

typedef struct {
    int64_t sequence, first_row, rows;
    Entries keys;  // entries, or places in the token's `chosen`
    int64_t part, parts;  // the tasks of all parts follow each other
    vec *partial;         // if there are several
} LatentTask;

typedef struct {
    const LatentAttention *attention;
    LatentTask *tasks;  // null while they are only counted
    vec *partials;
    int64_t count, partial_count, cost;
} Plan;

// A result is a vector for each column of the weighted values, then the top scores and the weights' sums.
INLINE int64_t value_columns(const LatentAttention *a) { return ceil_div(a->value_size, SUMS) * SUMS; }
INLINE int64_t result_size(const LatentAttention *a) { return value_columns(a) + 2; }

typedef struct {
    int count, entries[BLOCK];
    const char *latents[BLOCK];
} Block;

// Takes the task's next keys, from `*next` on.
static void find_block(const LatentAttention *a, const LatentTask *task, int64_t *next, Block *block) {
    const Queries *q = &a->queries;
    const int64_t token = task->first_row / q->heads;
    const Entries seen = entries_seen(q, task->sequence, token);
    // Rows with other windows then still share their blocks' bounds.
    const int room = EXACT && !a->chosen ? BLOCK - *next % BLOCK : BLOCK;
    for (block->count = 0; block->count < room && *next < task->keys.end; ++*next) {
        int64_t entry = a->chosen ? a->chosen[token * a->choices + *next] : *next;
        if (a->chosen && (entry < seen.first || entry >= seen.end)) continue;
        block->entries[block->count] = entry;
        block->latents[block->count++] = latent_at(&q->rows, row_number(q, task->sequence, entry));
    }
}

static void finish(const LatentAttention *a, const LatentTask *task, vec *result) {
    const int dtype = a->queries.q.dtype;
    const vec top = result[value_columns(a)], total = result[value_columns(a) + 1];
    const vec factor = choose(total == 0, splat(0), 1 / total);
    for (int i = 0; i < task->rows; i++)
        a->lse[task->first_row + i] = total[i] == 0 ? NO_KEYS : top[i] + logf(total[i]);
    for (int64_t at = 0; at < a->value_size; at += LANES) {
        EACH(i, LANES) result[at + i] *= factor;
        transpose_vectors(result + at);
        for (int i = 0; i < task->rows; i++) {
            char *out = a->out + (task->first_row + i) * a->value_size * size_of(dtype);
            store_until(dtype, out, at, a->value_size, result[at + i]);
        }
    }
}

static void run_latent_task(const void *arguments, int64_t item) {
    const Plan *plan = arguments;
    const LatentAttention *a = plan->attention;
    const Queries *q = &a->queries;
    const LatentTask *task = plan->tasks + plan->count - 1 - item;  // later queries see more, so go first
    const int64_t width = q->rows.width, columns = value_columns(a), bytes = width * size_of(q->rows.dtype);
    vec queries[width + LANES], local_result[result_size(a)], weights[BLOCK];
    vec top = splat(NO_KEYS), total = splat(0);
    vec *result = task->parts > 1 ? task->partial : local_result;
    float keys[BLOCK][KEY_STRIDE] ALIGNED;
    ivec first = {0}, end = {0};
    for (int i = 0; i < task->rows; i++) {
        Entries seen = entries_seen(q, task->sequence, (task->first_row + i) / q->heads);
        first[i] = seen.first, end[i] = seen.end;
    }
    Block block, following;
    int64_t next = task->keys.first;
    find_block(a, task, &next, &block);
    for (int i = 0; i < block.count; i++) fetch_bytes(block.latents[i], bytes);
    read_queries(q, task->first_row, task->rows, a->scale, queries);
    memset(result, 0, columns * sizeof(vec));
    for (; block.count; block = following) {
        find_block(a, task, &next, &following);
        read_latents(&q->rows, block.latents, block.count, keys);
        for (int at = 0; at < block.count; at += SUMS) {
            vec sums[SUMS] = {0};
            add_broadcasts(sums, keys[at], KEY_STRIDE, 1, queries, width);
            EACH(i, SUMS) weights[at + i] = sums[i];
        }
        const vec earlier = top;
        for (int i = 0; i < block.count; i++) {
            ivec seen = (first <= block.entries[i]) & (block.entries[i] < end);
            weights[i] = choose(seen, weights[i], splat(-INFINITY));
            top = larger(weights[i], top);
        }
        const vec decay = exp_negative(earlier - top);
        total *= decay;
        for (int i = 0; i < block.count; i++) total += weights[i] = exp_negative(weights[i] - top);
        for (int64_t at = 0, fetched = 0; at < columns; at += SUMS) {
            for (; fetched * columns < following.count * (at + SUMS); fetched++)
                fetch_bytes(following.latents[fetched], bytes);
            vec sums[SUMS];
            EACH(i, SUMS) sums[i] = result[at + i] * decay;
            add_broadcasts(sums, keys[0] + at, 1, KEY_STRIDE, weights, block.count);
            EACH(i, SUMS) result[at + i] = sums[i];
        }
    }
    result[columns] = top, result[columns + 1] = total;
    if (task->parts == 1) finish(a, task, result);
}

static void join_parts(const void *arguments, int64_t item) {
    const Plan *plan = arguments;
    const LatentTask *task = plan->tasks + item;
    if (task->parts == 1 || task->part > 0) return;
    const int64_t columns = value_columns(plan->attention);
    vec *result = task->partial;
    for (const LatentTask *other = task + 1; other < task + task->parts; other++) {
        const vec *part = other->partial, top = larger(result[columns], part[columns]);
        const vec result_decay = exp_negative(result[columns] - top);
        const vec part_decay = exp_negative(part[columns] - top);
        for (int64_t at = 0; at < columns + 2; at++)
            result[at] = result[at] * result_decay + part[at] * part_decay;
        result[columns] = top;
    }
    finish(plan->attention, task, result);
}

static void add_tasks(Plan *plan, LatentTask task) {
    const LatentAttention *a = plan->attention;
    const Queries *q = &a->queries;
    const int64_t s = task.sequence;
    Entries keys = {entries_seen(q, s, task.first_row / q->heads).first,
                    entries_seen(q, s, (task.first_row + task.rows - 1) / q->heads).end};
    const int64_t count = a->chosen ? MIN(a->choices, keys.end - keys.first) : keys.end - keys.first;
    if (a->chosen) keys = (Entries){0, a->choices};
    // An even number, as the threads mostly are.
    const bool cut = !EXACT && q->starts[s + 1] - q->starts[s] == 1;
    task.parts = cut ? MAX(MIN(count / LEAST_PART & ~1, MOST_PARTS), 1) : 1;
    const int64_t size = ceil_div(count, task.parts * SUMS) * SUMS;
    for (task.part = 0; task.part < task.parts; task.part++, plan->count++) {
        task.keys.first = keys.first + task.part * size;
        task.keys.end = task.part + 1 < task.parts ? MIN(task.keys.first + size, keys.end) : keys.end;
        if (plan->tasks) {
            task.partial = plan->partials + plan->partial_count * result_size(a);
            plan->tasks[plan->count] = task;
        }
        if (task.parts > 1) plan->partial_count++;
    }
    plan->cost += (count + SUMS) * q->rows.width * 4;
}

// Rows share a vector if they share keys: those of a sequence, or of a token that chooses its own.
static void plan_tasks(Plan *plan) {
    const Queries *q = &plan->attention->queries;
    for (int64_t s = 0; s < q->sequences; s++) {
        for (int64_t row = q->starts[s] * q->heads, end = q->starts[s + 1] * q->heads; row < end;) {
            int64_t rows = MIN(LANES, plan->attention->chosen ? q->heads - row % q->heads : end - row);
            add_tasks(plan, (LatentTask){.sequence = s, .first_row = row, .rows = rows});
            row += rows;
        }
    }
}

ENTRY latent_attention(const LatentAttention *a) {
    if (!valid_queries(&a->queries)) return BAD_INDEX;
    Plan sizes = {a};
    plan_tasks(&sizes);
    const int64_t vectors = sizes.partial_count * result_size(a);
    vec *partials =
        aligned_alloc(64, ceil_div(vectors * sizeof(vec) + sizes.count * sizeof(LatentTask) + 1, 64) * 64);
    if (!partials) return NO_MEMORY;
    Plan plan = {a, (LatentTask *)(partials + vectors), partials};
    plan_tasks(&plan);
    share(run_latent_task, &plan, plan.count, plan.cost);
    if (vectors) share(join_parts, &plan, plan.count, vectors * LANES);
    free(partials);
    return OK;
}
