// Products with packed weights, plain or routed to experts.
#include "packed.h"

#define BLOCK_ROWS 96      // their left side stays in the second cache while the panels pass
#define GROUP_COLUMNS 512  // the sums that are kept while a long row is taken in pieces
#define STREAM_AHEAD 1024  // bytes

typedef struct {
    Packed weight;
    Operand x;  // [tokens, choices, inputs]
    int64_t tokens, choices;
    const int64_t *experts;  // [tokens, choices], or null for a plain product
    const void *bias;
    int64_t bias_dtype;
    char *out;  // [tokens, choices, outputs]
    int64_t out_dtype;
} Product;

// Rows that share an expert. A row is numbered `token * choices + choice`.
typedef struct {
    int64_t expert, first, rows;
    const int64_t *order;  // the numbers of rows `first` on, or null if they are in order
} Block;

typedef struct {
    const Product *product;
    const Block *blocks;
    int64_t parts;  // into which each block's panels are divided
} Plan;

INLINE int64_t row_number(const Block *block, int64_t row) {
    return block->order ? block->order[block->first + row] : block->first + row;
}

// Fills `left` with the block's inputs from `start` on, as far as they fit.
static void read_inputs(const Product *a, const Block *block, int64_t start, LeftRow *left) {
    int dtype = a->weight.dtype;
    for (int64_t row = 0; row < block->rows; row++) {
        int64_t number = row_number(block, row);
        const char *x = row_at(&a->x, number / a->choices, number % a->choices);
        fill_left(dtype, left + row, a->x.dtype, x + start * size_of(a->x.dtype),
                  MIN(left_capacity(dtype), a->weight.inputs - start));
    }
}

// A panel's outputs are a line or two of each row, which the processor would not fetch by itself.
static void fetch_outputs(const Product *a, const Block *block, int64_t panel) {
    int64_t size = size_of(a->out_dtype);
    for (int64_t row = 0; row < block->rows; row++)
        fetch_bytes(a->out + (row_number(block, row) * a->weight.outputs + panel * PANEL) * size,
                    PANEL * size);
}

static void write_outputs(const Product *a, const Block *block, int64_t panel, const float *sums,
                          int stride) {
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

INLINE int64_t piece_steps(const Packed *w) { return left_capacity(w->dtype) / values_per_step(w->dtype); }
INLINE int64_t piece_count(const Packed *w) { return MAX(1, ceil_div(step_count(w), piece_steps(w))); }

// A tile over one piece of the inputs. The caller adds its rows and sums.
INLINE Tile piece_tile(const Packed *w, int64_t piece, const Run *run) {
    return (Tile){.dtype = w->dtype,
                  .runs = run,
                  .run_count = 1,
                  .stride = step_bytes(w),
                  .resume = piece > 0,
                  .steps = MIN(piece_steps(w), step_count(w) - piece * piece_steps(w))};
}

INLINE const char *piece_at(const Packed *w, int64_t expert, int64_t panel, int64_t piece) {
    return panel_at(w, expert, panel) + piece * piece_steps(w) * step_bytes(w);
}

// A few rows are bound by memory. Each half of the panels is read as one unbroken stream, both at once.
static void stream_panels(const Product *a, const Block *block, int64_t first, int64_t end) {
    const Packed *w = &a->weight;
    int64_t pieces = piece_count(w), half = ceil_div(end - first, 2);
    LeftRow left[pieces * block->rows];
    float sums[WIDE_ROWS][2 * PANEL] ALIGNED;
    for (int64_t piece = 0; piece < pieces; piece++)
        read_inputs(a, block, piece * left_capacity(w->dtype), left + piece * block->rows);
    for (int64_t panel = first; panel < first + half; panel++) {
        int vectors = panel + half < end ? 4 : 2;
        for (int64_t piece = 0; piece < pieces; piece++) {
            Run run;
            for (int v = 0; v < vectors; v++) {
                run.at[v] =
                    piece_at(w, block->expert, panel + v / 2 * half, piece) + v % 2 * step_bytes(w) / 2;
                run.ahead[v] = run.at[v] + STREAM_AHEAD;
            }
            Tile tile = piece_tile(w, piece, &run);
            tile.rows = block->rows, tile.vectors = vectors, tile.left = left + piece * block->rows;
            tile.sums = sums[0], tile.sums_stride = 2 * PANEL, tile.ahead_stride = tile.stride;
            multiply_tile(&tile);
        }
        for (int i = 0; i < vectors / 2; i++)
            write_outputs(a, block, panel + i * half, sums[0] + i * PANEL, 2 * PANEL);
    }
}

// All rows times one piece of one panel. The tiles share out the fetching of the piece that comes next.
static void multiply_piece(const Packed *w, int64_t piece, const char *at, const char *next, int64_t rows,
                           const LeftRow *left, float *sums) {
    Run run = {.at = {at, at + step_bytes(w) / 2}};
    Tile tile = piece_tile(w, piece, &run);
    int tiles = ceil_div(rows, TILE_ROWS);
    tile.vectors = 2, tile.sums_stride = PANEL, tile.ahead_stride = ceil_div(tile.stride, tiles);
    for (int i = 0, row = 0; i < tiles; i++, row += tile.rows) {
        tile.rows = (int)(rows - row) / (tiles - i), tile.left = left + row, tile.sums = sums + row * PANEL;
        run.ahead[0] = next + i * tile.steps * tile.ahead_stride;
        run.ahead[1] = run.ahead[0] + tile.ahead_stride / 2;
        multiply_tile(&tile);
    }
}

static void multiply_panels(const Product *a, const Block *block, int64_t first, int64_t end) {
    const Packed *w = &a->weight;
    int64_t pieces = piece_count(w), group = pieces > 1 ? GROUP_COLUMNS / PANEL : 1;
    LeftRow left[block->rows];
    float sums[group][block->rows * PANEL] ALIGNED;
    for (int64_t start = first; start < end; start += group) {
        int64_t stop = MIN(start + group, end);
        for (int64_t piece = 0; piece < pieces; piece++) {
            if (pieces > 1 || start == first) read_inputs(a, block, piece * left_capacity(w->dtype), left);
            bool last = piece == pieces - 1;
            for (int64_t panel = start; panel < stop; panel++) {
                const char *next = panel + 1 < stop ? piece_at(w, block->expert, panel + 1, piece)
                                   : last           ? piece_at(w, block->expert, stop, 0)
                                                    : piece_at(w, block->expert, start, piece + 1);
                const char *at = piece_at(w, block->expert, panel, piece);
                if (last) fetch_outputs(a, block, panel);
                multiply_piece(w, piece, at, next, block->rows, left, sums[panel - start]);
                if (last) write_outputs(a, block, panel, sums[panel - start], PANEL);
            }
        }
    }
}

static void multiply_part(const void *arguments, int64_t item) {
    const Plan *plan = arguments;
    const Product *a = plan->product;
    const Block *block = plan->blocks + item / plan->parts;
    int64_t part = item % plan->parts, panels = panel_count(&a->weight);
    bool few = block->rows <= WIDE_ROWS && block->rows * piece_count(&a->weight) <= BLOCK_ROWS;
    (few ? stream_panels : multiply_panels)(a, block, panels * part / plan->parts,
                                            panels * (part + 1) / plan->parts);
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

static void multiply_blocks(const Product *a, const Block *blocks, int64_t count) {
    const Packed *w = &a->weight;
    Plan plan = {a, blocks, MIN(omp_get_max_threads(), panel_count(w))};
    share(multiply_part, &plan, count * plan.parts, a->tokens * a->choices * w->outputs * w->inputs / 4);
}

ENTRY product(const Product *a) {
    Block *blocks = malloc((a->tokens / BLOCK_ROWS + 1) * sizeof *blocks);
    if (!blocks) return NO_MEMORY;
    multiply_blocks(a, blocks, add_blocks(blocks, (Block){.rows = a->tokens}) - blocks);
    free(blocks);
    return OK;
}

ENTRY routed_product(const Product *a) {
    int64_t rows = a->tokens * a->choices, experts = a->weight.experts;
    for (int64_t row = 0; row < rows; row++)
        if (a->experts[row] < 0 || a->experts[row] >= experts) return BAD_INDEX;
    int64_t *order = calloc(rows + experts + 1, sizeof *order);
    Block *blocks = malloc((rows / BLOCK_ROWS + experts) * sizeof *blocks), *end = blocks;
    int status = order && blocks ? OK : NO_MEMORY;
    if (status == OK) {
        int64_t *starts = order + rows;  // a counting sort by expert
        for (int64_t row = 0; row < rows; row++) starts[a->experts[row] + 1]++;
        for (int64_t expert = 0; expert < experts; expert++) {
            end = add_blocks(end, (Block){expert, starts[expert], starts[expert + 1], order});
            starts[expert + 1] += starts[expert];
        }
        for (int64_t row = 0; row < rows; row++) order[starts[a->experts[row]]++] = row;
        multiply_blocks(a, blocks, end - blocks);
    }
    free(order);
    free(blocks);
    return status;
}
