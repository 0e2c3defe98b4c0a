/* Reads and writes arrays of float32, bfloat16 and float16 as floats. The conversions use only integer
   arithmetic and selections, which the compiler can vectorise on any processor. */
#pragma once
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

enum { FLOAT32, BFLOAT16, FLOAT16 }; /* the dtypes, which host.py knows too */

enum {
    FLOAT32_INFINITY = 0x7f800000,
    BFLOAT16_NAN = 0x7fc0,
    FLOAT16_SIGN = 0x8000,
    FLOAT16_LEAST_NORMAL = 0x400,
    FLOAT16_INFINITY = 0x7c00,
    FLOAT16_NAN = 0x7e00,
    EXTRA_MANTISSA_BITS = 13,               /* that float32 has beyond float16's */
    EXTRA_EXPONENT_BIAS = (127 - 15) << 23, /* that float32 has beyond float16's, in its place in a float32 */
};

typedef union {
    uint32_t bits;
    float value;
} float_bits;

INLINE float float_of(uint32_t bits) { return (float_bits){.bits = bits}.value; }
INLINE uint32_t bits_of(float value) { return (float_bits){.value = value}.bits; }

INLINE float from_float16(uint32_t half) {
    uint32_t sign = (half & FLOAT16_SIGN) << 16;
    uint32_t magnitude = half & 0x7fff;
    /* Twice the bias turns the all-ones exponent of infinity and NaN into float32's all-ones exponent. */
    uint32_t bias = magnitude >= FLOAT16_INFINITY ? 2 * EXTRA_EXPONENT_BIAS : EXTRA_EXPONENT_BIAS;
    uint32_t normal = (magnitude << EXTRA_MANTISSA_BITS) + bias;
    uint32_t subnormal = bits_of((int32_t)magnitude * 0x1p-24f);
    return float_of(sign | (magnitude < FLOAT16_LEAST_NORMAL ? subnormal : normal));
}

/* Rounds to nearest, ties to even. */
INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    uint32_t magnitude = bits & 0x7fffffff;
    uint32_t last_kept_bit = bits >> 16 & 1;
    uint32_t rounded = (bits + 0x7fff + last_kept_bit) >> 16;
    return magnitude > FLOAT32_INFINITY ? BFLOAT16_NAN : rounded;
}

/* Rounds to nearest, ties to even. */
INLINE uint16_t to_float16(float value) {
    uint32_t bits = bits_of(value);
    uint32_t sign = bits >> 16 & FLOAT16_SIGN;
    uint32_t magnitude = bits & 0x7fffffff;
    /* The last place of 0.5f is worth one float16 subnormal, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t last_kept_bit = magnitude >> EXTRA_MANTISSA_BITS & 1;
    uint32_t normal = (magnitude - EXTRA_EXPONENT_BIAS + 0xfff + last_kept_bit) >> EXTRA_MANTISSA_BITS;
    uint32_t saturated = normal < FLOAT16_INFINITY ? normal : FLOAT16_INFINITY;
    uint32_t number = magnitude < bits_of(0x1p-14f) ? subnormal : saturated;
    return sign | (magnitude > FLOAT32_INFINITY ? FLOAT16_NAN : number);
}

INLINE float load(const void *data, int64_t i, int dtype) {
    if (dtype == FLOAT32) return ((const float *)data)[i];
    uint32_t half = ((const uint16_t *)data)[i];
    return dtype == BFLOAT16 ? float_of(half << 16) : from_float16(half);
}

INLINE void store(void *data, int64_t i, int dtype, float value) {
    if (dtype == FLOAT32) {
        ((float *)data)[i] = value;
    } else if (dtype == BFLOAT16) {
        ((uint16_t *)data)[i] = to_bfloat16(value);
    } else {
        ((uint16_t *)data)[i] = to_float16(value);
    }
}
