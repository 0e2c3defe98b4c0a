// Sums of products of bytes: four to a lane, with unsigned weights and signed inputs.
#pragma once
#include "vector.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

#if defined(__AVX512VNNI__)
#define VNNI "vpdpbusd"
#elif defined(__AVXVNNI__)
#define VNNI "%{vex%} vpdpbusd"
#endif

#if defined(__AVX2__) && !defined(VNNI)
#define BY_PAIRS true  // the sums pass through 16 bits
#else
#define BY_PAIRS false
#endif

// Where weights of all 8 bits would overflow, or the instruction wants it, they come with 128 taken off.
#ifdef __aarch64__
#define SIGNED_BYTES true
#else
#define SIGNED_BYTES BY_PAIRS
#endif

#define OPERATION(name, instruction)                           \
    INLINE ivec name(ivec a, ivec b) {                         \
        ivec y;                                                \
        __asm__(instruction " %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); \
        return y;                                              \
    }

// The lowest byte of each lane.
INLINE bvec low_bytes(uvec x) {
#if LANES == 8  // the compiler would take them out one by one
    const bytes order = {0, 4, 8, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 8, 12};
    __asm__("vpshufb %1, %0, %0" : "+v"(x) : "v"(order));
    const vec packed = permute((vec)x, (ivec){0, 4});
    return READ(bvec, &packed);
#else
    return __builtin_convertvector(x, bvec);
#endif
}

// The entries of `table`, which has the same 16 in each 16 bytes.
#ifdef __AVX2__
OPERATION(look_up_bytes, "vpshufb")
#elif defined(__aarch64__)
INLINE ivec look_up_bytes(ivec table, ivec x) { return (ivec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)x); }
#else
INLINE ivec look_up_bytes(ivec table, ivec x) {
    bytes entries;
    for (int i = 0; i < 4 * LANES; i++) entries[i] = ((bytes)table)[((bytes)x)[i]];
    return (ivec)entries;
}
#endif

// `add_dot` takes weights of `bits` bits. Its sums begin as `first_sum` and end as `last_sum`, which between
// them add `start`. With 4 bits, at most eight calls may come between the two.
#if BY_PAIRS
OPERATION(byte_pairs, "vpmaddubsw")
OPERATION(short_pairs, "vpmaddwd")
OPERATION(add_shorts, "vpaddw")
OPERATION(add_words, "vpaddd")

#if LANES == 8
OPERATION(with_sign, "vpsignb")
#else
INLINE ivec with_sign(ivec x, ivec of) { return (ivec)(((bytes)x ^ ((bytes)of < 0)) - ((bytes)of < 0)); }
#endif

INLINE ivec widened(ivec pairs) { return short_pairs(pairs, (ivec){0} + 0x10001); }

INLINE ivec add_dot(int bits, bool first, ivec sum, ivec weights, ivec x) {
    ivec term =
        bits == 8 ? byte_pairs(with_sign(weights, weights), with_sign(x, weights)) : byte_pairs(weights, x);
    if (bits > 4) term = widened(term);
    if (first) return term;
    sum = bits > 4 ? add_words(sum, term) : add_shorts(sum, term);
    __asm__ volatile("" : "+v"(sum));  // or the compiler makes all products first, and runs out of registers
    return sum;
}

INLINE ivec first_sum(int32_t start) { return (ivec){0}; }
INLINE ivec last_sum(int bits, ivec sum, int32_t start) {
    return bits == 8 ? sum : (bits > 4 ? sum : widened(sum)) + start;
}
#else
INLINE ivec add_dot(int bits, bool first, ivec sum, ivec weights, ivec x) {
#if defined(VNNI) && LANES == 16
    __asm__(VNNI " %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
#elif defined(VNNI)
    __asm__(VNNI " %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x));
    return sum;
#elif defined(__ARM_FEATURE_DOTPROD)
    return (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
#elif defined(__aarch64__)
    int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)weights), vget_low_s8((int8x16_t)x));
    int16x8_t high = vmull_high_s8((int8x16_t)weights, (int8x16_t)x);
    return (ivec)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, high));
#else
    ivec even = (ivec)(((shorts)weights & 255) * ((shorts)((uvec)x << 8 & 0xff00ff00) >> 8));
    ivec odd = (ivec)(((shorts)weights >> 8 & 255) * ((shorts)x >> 8));
    return sum + (even >> 16) + (odd >> 16) + ((ivec)((uvec)even << 16) >> 16) +
           ((ivec)((uvec)odd << 16) >> 16);
#endif
}

INLINE ivec first_sum(int32_t start) { return (ivec){0} + start; }
INLINE ivec last_sum(int bits, ivec sum, int32_t start) { return sum; }
#endif
