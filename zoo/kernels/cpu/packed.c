// Moves weights into and out of the packed form.
#include "packed.h"

#define PACKED_AT_ONCE 128  // steps, which stay in the first cache while their columns are filled

typedef struct {
    Packed weight;
    const char *source;
    int64_t expert_stride, output_stride, input_stride;
} Packing;

// Copies `count` inputs of one output into its column.
static void fill_column(int dtype, char *column, const char *source, int64_t stride, int64_t count) {
    if (dtype != BF16) {
        copy_strided(size_of(dtype), column, PANEL, source, stride, count);
    } else if (stride == 1 && count % 2 == 0) {
        copy_strided(4, column, PANEL, source, 1, count / 2);
    } else {
        copy_strided(2, column, 2 * PANEL, source, 2 * stride, (count + 1) / 2);
        copy_strided(2, column + 2, 2 * PANEL, source + 2 * stride, 2 * stride, count / 2);
    }
}

static void pack_panel(const void *arguments, int64_t expert, int64_t panel) {
    const Packing *a = arguments;
    const Packed *w = &a->weight;
    int64_t per_step = values_per_step(w->dtype), columns = MIN(PANEL, w->outputs - panel * PANEL);
    char *target = panel_at(w, expert, panel);
    if (columns < PANEL || w->inputs % per_step) memset(target, 0, step_count(w) * step_bytes(w));
    for (int64_t step = 0; step < step_count(w); step += PACKED_AT_ONCE) {
        int64_t input = step * per_step, count = MIN(PACKED_AT_ONCE * per_step, w->inputs - input);
        for (int64_t column = 0; column < columns; column++) {
            int64_t output = panel * PANEL + column;
            int64_t at = expert * a->expert_stride + output * a->output_stride + input * a->input_stride;
            fill_column(w->dtype, target + step * step_bytes(w) + column * column_bytes(w->dtype),
                        a->source + at * size_of(w->dtype), a->input_stride, count);
        }
    }
}

ENTRY pack(const Packing *a) {
    share_rows(pack_panel, a, (Shape){a->weight.experts, panel_count(&a->weight), PANEL * a->weight.inputs});
    return OK;
}

static void read_row(const Packed *w, int64_t expert, int64_t output, char *row) {
    int size = column_bytes(w->dtype);
    const char *column = panel_at(w, expert, output / PANEL) + output % PANEL * size;
    int64_t whole = w->inputs / values_per_step(w->dtype);
    copy_strided(size, row, 1, column, PANEL, whole);
    if (whole < step_count(w)) memcpy(row + whole * size, column + whole * step_bytes(w), 2);
}

typedef struct {
    Packed weight;
    char *out;
} Unpacking;

static void unpack_row(const void *arguments, int64_t expert, int64_t output) {
    const Unpacking *a = arguments;
    const Packed *w = &a->weight;
    read_row(w, expert, output, a->out + (expert * w->outputs + output) * w->inputs * size_of(w->dtype));
}

ENTRY unpack(const Unpacking *a) {
    share_rows(unpack_row, a, (Shape){a->weight.experts, a->weight.outputs, a->weight.inputs});
    return OK;
}

typedef struct {
    Packed weight;
    char *out;
    const int64_t *ids;
    int64_t count, first;
} Lookup;

static void look_up_row(const void *arguments, int64_t outer, int64_t token) {
    const Lookup *a = arguments;
    int64_t bytes = a->weight.inputs * size_of(a->weight.dtype);
    uint64_t output = (uint64_t)a->ids[token] - a->first;
    if (output < (uint64_t)a->weight.outputs) read_row(&a->weight, 0, output, a->out + token * bytes);
    else memset(a->out + token * bytes, 0, bytes);
}

ENTRY look_up(const Lookup *a) {
    share_rows(look_up_row, a, (Shape){1, a->count, a->weight.inputs});
    return OK;
}
