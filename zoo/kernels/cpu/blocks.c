#include "blocks.h"

// A panel's outputs are a line or two of each row, which the processor would not fetch by itself.
void fetch_outputs(const Product *a, const Block *block, int64_t panel) {
    int64_t size = size_of(a->out_dtype);
    for (int64_t row = 0; row < block->rows; row++)
        fetch_bytes(a->out + (row_number(block, row) * a->weight.outputs + panel * PANEL) * size,
                    PANEL * size);
}

void write_outputs(const Product *a, const Block *block, int64_t panel, const float *sums, int stride) {
    int64_t outputs = a->weight.outputs;
    int dtype = a->out_dtype;
    vec bias[2] = {0};
    for (int v = 0; v < 2 && a->bias; v++)
        bias[v] = load_until(a->bias_dtype, a->bias, panel * PANEL + v * LANES, outputs);
    for (int64_t row = 0; row < block->rows; row++) {
        char *out = a->out + row_number(block, row) * outputs * size_of(dtype);
        for (int v = 0; v < 2; v++) {
            vec y = load(F32, sums, row * stride + v * LANES) + bias[v];
            store_until(dtype, out, panel * PANEL + v * LANES, outputs, y);
        }
    }
}

void multiply_piece(Tile tile, const char *at, const char *next) {
    Run run = {.at = {at, at + tile.stride / 2}};
    int rows = tile.rows, tiles = ceil_div(rows, TILE_ROWS);
    tile.runs = &run, tile.run_count = 1, tile.vectors = 2, tile.sums_stride = PANEL;
    tile.ahead_stride = ceil_div(tile.ahead_stride, tiles);  // the tiles share out the fetching
    for (int i = 0; i < tiles; i++) {
        tile.rows = rows / (tiles - i);
        run.ahead[0] = next + i * tile.steps * tile.ahead_stride;
        run.ahead[1] = run.ahead[0] + tile.ahead_stride / 2;
        multiply_tile(&tile);
        rows -= tile.rows, tile.left += tile.rows, tile.sums += tile.rows * PANEL;
    }
}

// Cuts `whole` into even blocks, and returns the end of them.
static Block *add_blocks(Block *blocks, Block whole) {
    for (int64_t left = ceil_div(whole.rows, BLOCK_ROWS); left; left--, blocks++) {
        *blocks = whole;
        blocks->rows = whole.rows / left;
        whole.first += blocks->rows, whole.rows -= blocks->rows;
    }
    return blocks;
}

// Sorts the rows by expert into `order`, which has room for a count of each after them.
static Block *add_routed_blocks(Block *blocks, const Product *a, int64_t *order) {
    int64_t rows = a->tokens * a->choices, *starts = order + rows;
    for (int64_t row = 0; row < rows; row++) starts[a->experts[row] + 1]++;
    for (int64_t expert = 0; expert < a->weight.experts; expert++) {
        blocks = add_blocks(blocks, (Block){expert, starts[expert], starts[expert + 1], order});
        starts[expert + 1] += starts[expert];
    }
    for (int64_t row = 0; row < rows; row++) order[starts[a->experts[row]]++] = row;
    return blocks;
}

typedef struct {
    const Product *product;
    Multiply *multiply;
    const Block *blocks;
    int64_t parts;  // into which each block's panels are divided
} Plan;

static void multiply_part(const void *arguments, int64_t item) {
    const Plan *plan = arguments;
    int64_t part = item % plan->parts, panels = panel_count(&plan->product->weight);
    plan->multiply(plan->product, plan->blocks + item / plan->parts, panels * part / plan->parts,
                   panels * (part + 1) / plan->parts);
}

int multiply_blocks(const Product *a, Multiply *multiply) {
    const Packed *w = &a->weight;
    int64_t rows = a->tokens * a->choices;
    for (int64_t row = 0; a->experts && row < rows; row++)
        if (a->experts[row] < 0 || a->experts[row] >= w->experts) return BAD_INDEX;
    int64_t *order = a->experts ? calloc(rows + w->experts + 1, sizeof *order) : NULL;
    Block *blocks = malloc((rows / BLOCK_ROWS + w->experts) * sizeof *blocks);
    int status = blocks && (order || !a->experts) ? OK : NO_MEMORY;
    if (status == OK) {
        Block *end = order ? add_routed_blocks(blocks, a, order) : add_blocks(blocks, (Block){.rows = rows});
        Plan plan = {a, multiply, blocks, MIN(omp_get_max_threads(), panel_count(w))};
        share(multiply_part, &plan, (end - blocks) * plan.parts, rows * w->outputs * w->inputs / 4);
    }
    free(order);
    free(blocks);
    return status;
}
