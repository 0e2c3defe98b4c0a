// A packed weight: [experts, panels, steps, PANEL columns], padded with zeros. Steps are as in tile.h.
#pragma once
#include "entry.h"
#include "tile.h"

#define PANEL (2 * LANES)  // outputs

typedef struct {
    char *data;
    int64_t dtype, experts, outputs, inputs;
} Packed;

INLINE int64_t panel_count(const Packed *w) { return ceil_div(w->outputs, PANEL); }
INLINE int64_t step_count(const Packed *w) { return ceil_div(w->inputs, values_per_step(w->dtype)); }
INLINE int64_t step_bytes(const Packed *w) { return PANEL * column_bytes(w->dtype); }

INLINE char *panel_at(const Packed *w, int64_t expert, int64_t panel) {
    return w->data + (expert * panel_count(w) + panel) * step_count(w) * step_bytes(w);
}
