// What products share, whatever the form of their weight: rows go in blocks, each for one expert.
#pragma once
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

INLINE int64_t row_number(const Block *block, int64_t row) {
    return block->order ? block->order[block->first + row] : block->first + row;
}

INLINE const char *input_row(const Product *a, const Block *block, int64_t row) {
    int64_t number = row_number(block, row);
    return row_at(&a->x, number / a->choices, number % a->choices);
}

void fetch_outputs(const Product *a, const Block *block, int64_t panel);
void write_outputs(const Product *a, const Block *block, int64_t panel, const float *sums, int stride);

// All of `tile`'s rows, however many, times one piece of a panel, which lies `at`. Meanwhile `next` is
// fetched, at the tile's `ahead_stride` for each step.
void multiply_piece(Tile tile, const char *at, const char *next);

// Computes a block's outputs in panels `first` to `end`.
typedef void Multiply(const Product *a, const Block *block, int64_t first, int64_t end);

// Forms the blocks, and shares them and their panels among the threads.
int multiply_blocks(const Product *a, Multiply *multiply);
