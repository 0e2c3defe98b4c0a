// Pages for keys and values that no cache holds.
#pragma once
#include "attention_call.h"

// Lays `count` tokens of a whole sequence out as a page's keys and values, each of PAGE padded rows at most.
void fill_page(const Attention *a, int64_t head, int64_t token, int count, float *keys, float *values);
