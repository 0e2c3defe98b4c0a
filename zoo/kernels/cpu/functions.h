// Functions of single values.
#pragma once
#include "vector.h"

enum { SCALE, SOFT_CAP, SILU, GELU, GELU_TANH, RELU, QUICK_GELU };  // as in kernels.py

// The normal distribution function, by Abramowitz and Stegun's 7.1.26, to within 1e-7.
INLINE vec normal_cdf(vec x) {
    vec t = 1 / (1 + 0.3275911f * (float)M_SQRT1_2 * magnitude(x));
    vec series = -0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f));
    vec tail = 0.5f * t * (0.254829592f + t * series) * exp_negative(-0.5f * x * x);
    return choose(x < 0, tail, 1 - tail);
}

INLINE vec apply(int function, vec x, float constant) {
    switch (function) {
        case SCALE: return x * constant;
        case SOFT_CAP: return hyperbolic_tangent(x / constant) * constant;
        case SILU: return x * sigmoid(x);
        case GELU: return x * normal_cdf(x);
        case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
        case RELU: return larger(splat(0), x);
        default: return x * sigmoid(1.702f * x);
    }
}
