// Products with the quantised weights of zoo/kernels/quantized/matrix.py.
//
// A few rows decode the weight in registers. More rows decode a piece of a panel into the first cache, for
// the micro-kernel. Both sum in the order of the slots. For 16-bit inputs, FP4 has a quicker way, and
// so do integers with BF16 instructions.
#include "quantized.h"

#define MOST_INPUT_BYTES (512 << 10)  // that a few rows keep on the stack

// Writes a row's inputs for `count` slots from `first` on, as `dtype`. Padding gets zeros.
static void read_slots(const Coded *a, const Block *block, int64_t row, int64_t first, int64_t count,
                       int dtype, char *target) {
    const char *x = block->inputs[row];
    int64_t from = a->product.x.dtype, inputs = a->product.weight.inputs;
    if (!a->order) {
        int64_t present = MIN(count, inputs - first);
        convert(dtype, target, from, x + first * size_of(from), present);
        memset(target + present * size_of(dtype), 0, (count - present) * size_of(dtype));
        return;
    }
    const int32_t *order = a->order + block->expert * a->words * per_word(a->code) + first;
    uint32_t wide[count];
    uint16_t narrow[count];
    for (int64_t i = 0; i < count; i++) {
        if (from == F32) wide[i] = order[i] < inputs ? READ(uint32_t, x + 4 * order[i]) : 0;
        else narrow[i] = order[i] < inputs ? READ(uint16_t, x + 2 * order[i]) : 0;
    }
    convert(dtype, target, from, from == F32 ? (void *)wide : narrow, count);
}

// `x` is [rows, slots].
INLINE void stream_rows(int code, int rows, const Coded *a, int64_t expert, int64_t panel, const float *x,
                        float *out) {
    Reader r = reader_of(code, a, expert, panel);
    const int64_t words = a->words, slots = words * per_word(code);
    vec sums[WIDE_ROWS][2] = {0};
    for (int64_t word = 0; word < words; word++, x += per_word(code)) {
        fetch_bytes(r.words + word * WORD_BYTES + 2 * STREAM_AHEAD, WORD_BYTES);
        read_word(&r, word);
        EACH(k, per_word(code)) EACH(v, 2) {
            vec w = weights(code, &r, v, k);
            EACH(row, rows) sums[row][v] = add_product(sums[row][v], splat(x[row * slots + k]), w);
        }
    }
    EACH(row, rows) EACH(v, 2) store(F32, out, row * PANEL + v * LANES, sums[row][v]);
}

// The FP4 number in each lane's lowest field. Eight lanes hold its magnitudes, and its top bit is the sign.
INLINE vec fp4_level(const Reader *r, uvec fields) {
    if (LANES != 8) return level(TABLE4, r, fields);
    return (vec)((uvec)permute(r->table[0], (ivec)(fields & 7)) | (fields >> 3 << 31));
}

// As `stream_rows`, with a look-up and one product for each weight: a scale is applied to its group's sum.
INLINE void stream_fp4_rows(int rows, const Coded *a, int64_t expert, int64_t panel, const float *x,
                            float *out) {
    Reader r = reader_of(TABLE4, a, expert, panel);
    const int64_t words = a->words, slots = words * 8;
    const int chains = rows == 1 ? 2 : 1;  // four sums in all hide the latency of a product
    vec totals[WIDE_ROWS][2] = {0};
    r.zeros = NULL;
    for (int64_t word = 0; word < words;) {
        vec sums[WIDE_ROWS][2][2] = {0};
        read_group(&r, word);
        do {
            fetch_bytes(r.words + word * WORD_BYTES + 2 * STREAM_AHEAD, WORD_BYTES);
            EACH(v, 2) r.fields[v] = READ(uvec, r.words + word * WORD_BYTES + v * sizeof(uvec));
            EACH(k, 8) EACH(v, 2) {
                vec w = fp4_level(&r, r.fields[v] >> 4 * k);
                EACH(row, rows) {
                    vec *sum = &sums[row][v][k % chains];
                    *sum = add_product(*sum, splat(x[row * slots + word * 8 + k]), w);
                }
            }
        } while (++word < words && r.groups[word] == r.group);
        EACH(row, rows) EACH(v, 2) EACH(chain, chains) totals[row][v] += sums[row][v][chain] * r.scale[v];
    }
    EACH(row, rows) EACH(v, 2) store(F32, out, row * PANEL + v * LANES, totals[row][v]);
}

static void stream_panels(const Coded *a, const Block *block, int64_t first, int64_t end) {
    int64_t slots = a->words * per_word(a->code);
    // Float32 must not depend on the batch.
    const bool by_group = !EXACT && !a->zeros && !a->mins && a->product.x.dtype != F32;
    float x[block->rows][slots], sums[WIDE_ROWS * PANEL] ALIGNED;
    for (int64_t row = 0; row < block->rows; row++) read_slots(a, block, row, 0, slots, F32, (char *)x[row]);
    for (int64_t panel = first; panel < end; panel++) {
#define ROWS(N)                                                               \
    if (N <= WIDE_ROWS && block->rows == N)                                   \
        by_group ? stream_fp4_rows(N, a, block->expert, panel, x[0], sums)    \
                 : FOR_CODE(a->code, stream_rows, N, a, block->expert, panel, x[0], sums);
        ROWS(1) ROWS(2) ROWS(3) ROWS(4)
        write_outputs(&a->product, block, panel, sums, PANEL);
    }
}

// A step of the micro-kernel's bfloat16 right side.
INLINE vec paired(vec first, vec second) {
#if HAS_BF16
    ivec interleaved = lane_numbers() * 0x10001 + (LANES << 16);
    __asm__("vcvtne2ps2bf16 %0, %1, %0\n\tvpermw %0, %2, %0" : "+&v"(first) : "v"(second), "v"(interleaved));
#endif
    return first;
}

// Decodes words `first` to `end` of a panel as a right side of `dtype`.
INLINE void decode(int code, int dtype, const Coded *a, int64_t expert, int64_t panel, int64_t first,
                   int64_t end, vec *right) {
    Reader r = reader_of(code, a, expert, panel);
    for (int64_t word = first; word < end; word++) {
        read_word(&r, word);
        if (HAS_BF16 && dtype == BF16) {
            EACH(k, per_word(code) / 2) EACH(v, 2) {
                *right++ = paired(weights(code, &r, v, 2 * k), weights(code, &r, v, 2 * k + 1));
            }
        } else {
            EACH(k, per_word(code)) EACH(v, 2) *right++ = weights(code, &r, v, k);
        }
    }
}

static void multiply_panels(const Coded *a, const Block *block, int64_t first, int64_t end) {
    int dtype = EXACT ? F32 : left_dtype(a->product.x.dtype), fields = per_word(a->code);
    int64_t piece = PIECE_STEPS * values_per_step(dtype) / fields, expert = block->expert;
    LeftRow left[block->rows];
    vec right[2 * PIECE_STEPS];
    float sums[GROUP_COLUMNS / PANEL][block->rows * PANEL] ALIGNED;
    Tile tile = {.dtype = dtype, .left = left, .stride = 2 * sizeof(vec)};
    tile.ahead_stride = WORD_BYTES * values_per_step(dtype) / fields;
    for (int64_t start = first; start < end; start += GROUP_COLUMNS / PANEL) {
        int64_t stop = MIN(start + GROUP_COLUMNS / PANEL, end);
        for (int64_t word = 0; word < a->words; word += piece) {
            int64_t words = MIN(piece, a->words - word);
            bool last = word + words == a->words;
            tile.steps = words * fields / values_per_step(dtype), tile.resume = word > 0;
            for (int64_t row = 0; row < block->rows; row++)
                read_slots(a, block, row, word * fields, words * fields, dtype, left[row].values);
            for (int64_t panel = start; panel < stop; panel++) {
                const char *next = panel + 1 < stop ? word_at(a, expert, panel + 1, word)
                                   : last           ? word_at(a, expert, stop, 0)
                                                    : word_at(a, expert, start, word + words);
                FOR_CODE(a->code, decode, dtype, a, expert, panel, word, word + words, right);
                tile.sums = sums[panel - start];
                multiply_piece(&a->product, block, tile, (Piece){panel, last, (const char *)right, next});
            }
        }
    }
}

#if HAS_BF16 && !EXACT
// Integers times bfloat16, two nibbles to a lane: scales and zero points are applied once for each group. An
// 8-bit code counts as two nibbles, the high one with 16 times the input.
#define CENTRE 8  // taken from each nibble, so that the sums stay small

typedef struct {
    uint16_t pairs[4][2];  // the inputs for nibbles k and k + 4
    float total;           // of the group's inputs, up to and including this word's
} WordInputs;

INLINE void pair_inputs(int code, const Coded *a, const Block *block, int64_t row, WordInputs *inputs) {
    const int32_t *groups = a->groups + block->expert * a->words;
    float x[a->words][per_word(code)], total = 0;
    read_slots(a, block, row, 0, a->words * per_word(code), F32, (char *)x);
    for (int64_t word = 0; word < a->words; word++) {
        float word_sum = 0;
        EACH(k, per_word(code)) word_sum += x[word][k];
        bool continues_group = word && groups[word] == groups[word - 1];
        total = continues_group ? total + word_sum : word_sum;
        inputs[word].total = total;
        EACH(n, 8) {
            float value = code == INT4 ? x[word][n] : x[word][n / 2] * (n % 2 ? 16 : 1);
            inputs[word].pairs[n % 4][n / 4] = READ(uint32_t, &value) >> 16;
        }
    }
}

// `x` is [rows, words].
INLINE void dot_rows(int rows, const Coded *a, int64_t expert, int64_t panel, const WordInputs *x,
                     float *out) {
    Reader r = reader_of(INT4, a, expert, panel);
    const int64_t words = a->words;
    const float centre = a->code == INT4 ? CENTRE : 17 * CENTRE;
    const hvec levels[2] = {to_bf16(r.table[0] - CENTRE), to_bf16(r.table[0] - CENTRE)};  // for any fifth bit
    const vec table = READ(vec, levels);
    vec totals[WIDE_ROWS][2] = {0};
    for (int64_t word = 0; word < words;) {
        vec sums[WIDE_ROWS][2][2] = {0};
        read_group(&r, word);
        do {
            fetch_bytes(r.words + word * WORD_BYTES + 2 * STREAM_AHEAD, WORD_BYTES);
            EACH(k, 4) EACH(v, 2) {
                uvec fields = READ(uvec, r.words + word * WORD_BYTES + v * sizeof(uvec)) >> 4 * k;
                __asm__("vpermw %1, %0, %0" : "+v"(fields) : "v"(table));
                EACH(row, rows) {
                    vec sum = sums[row][v][k % 2], pair = splat(READ(float, x[row * words + word].pairs[k]));
                    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(pair), "v"(fields));
                    sums[row][v][k % 2] = sum;
                }
            }
        } while (++word < words && r.groups[word] == r.group);
        EACH(row, rows) EACH(v, 2) {
            totals[row][v] += (sums[row][v][0] + sums[row][v][1]) * r.scale[v];
            totals[row][v] += (centre * r.scale[v] + r.offset[v]) * x[row * words + word - 1].total;
        }
    }
    EACH(row, rows) EACH(v, 2) store(F32, out, row * PANEL + v * LANES, totals[row][v]);
}

static void dot_panels(const Coded *a, const Block *block, int64_t first, int64_t end) {
    WordInputs x[block->rows][a->words];
    float sums[block->rows][PANEL] ALIGNED;
    for (int64_t row = 0; row < block->rows; row++)
        a->code == INT4 ? pair_inputs(INT4, a, block, row, x[row]) : pair_inputs(INT8, a, block, row, x[row]);
    for (int64_t panel = first; panel < end; panel++) {
        for (int64_t row = 0; row < block->rows; row += 4) {
            switch (block->rows - row) {
                case 1: dot_rows(1, a, block->expert, panel, x[row], sums[row]); break;
                case 2: dot_rows(2, a, block->expert, panel, x[row], sums[row]); break;
                case 3: dot_rows(3, a, block->expert, panel, x[row], sums[row]); break;
                default: dot_rows(4, a, block->expert, panel, x[row], sums[row]);
            }
        }
        write_outputs(&a->product, block, panel, sums[0], PANEL);
    }
}
#endif

static void multiply(const Product *product, const Block *block, int64_t first, int64_t end) {
    const Coded *a = (const Coded *)product;
    bool fits = block->rows * a->words * per_word(a->code) * sizeof(float) <= MOST_INPUT_BYTES;
#if HAS_BF16 && !EXACT
    int most_rows = a->code == INT4 ? 16 : a->code == INT8 ? 4 : 0;  // beyond which decoding once is quicker
    if (fits && product->x.dtype == BF16 && block->rows <= most_rows) return dot_panels(a, block, first, end);
#endif
    (fits && block->rows <= WIDE_ROWS ? stream_panels : multiply_panels)(a, block, first, end);
}

ENTRY quantized_product(const Coded *a) { return multiply_blocks(&a->product, multiply); }

static void decode_panel(const void *arguments, int64_t expert, int64_t panel) {
    const Coded *a = arguments;
    const Packed *w = &a->product.weight;
    const int64_t fields = per_word(a->code), piece = PIECE_STEPS / fields;
    vec values[PIECE_STEPS][2];
    for (int64_t word = 0; word < a->words; word += piece) {
        const int64_t end = MIN(word + piece, a->words);
        FOR_CODE(a->code, decode, F32, a, expert, panel, word, end, values[0]);
        for (int64_t slot = word * fields, i = 0; slot < end * fields; slot++, i++) {
            const int64_t input = a->order ? a->order[expert * a->words * fields + slot] : slot;
            if (input >= w->inputs) continue;
            char *column = a->product.out + (expert * w->inputs + input) * w->outputs * size_of(w->dtype);
            EACH(v, 2) store_until(w->dtype, column, panel * PANEL + v * LANES, w->outputs, values[i][v]);
        }
    }
}

// Writes [experts, inputs, outputs] to the product's `out`.
ENTRY quantized_values(const Coded *a) {
    const Packed *w = &a->product.weight;
    share_rows(decode_panel, a, (Shape){w->experts, panel_count(w), PANEL * w->inputs});
    return OK;
}
