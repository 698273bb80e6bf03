/* Conversions of float16 and bfloat16, rounding to nearest even. They select instead of
 * branching, so that loops over them vectorise. */
#ifndef BF_KERNELS_HALF_H
#define BF_KERNELS_HALF_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define BF_FLOAT32_INFINITY 0x7F800000U
#define BF_FLOAT32_MAGNITUDE 0x7FFFFFFFU

static inline uint32_t bf_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bf_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bf_select(bool condition, uint32_t chosen, uint32_t otherwise) {
    uint32_t mask = 0U - condition;
    return (chosen & mask) | (otherwise & ~mask);
}

static inline float bf_from_bfloat16(uint16_t half) {
    return bf_float_of((uint32_t)half << 16);
}

static inline uint16_t bf_to_bfloat16(float value) {
    uint32_t bits = bf_bits_of(value);
    uint32_t rounded = bits + 0x7FFFU + (bits >> 16 & 1U);
    bool is_nan = (bits & BF_FLOAT32_MAGNITUDE) > BF_FLOAT32_INFINITY;
    return (uint16_t)(bf_select(is_nan, bits | 0x400000U, rounded) >> 16);
}

/* The exponent biases of float32 and float16 differ by 112. */
static inline float bf_from_float16(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFU;
    uint32_t bits = (magnitude << 13) + (112U << 23);
    bits = bf_select(magnitude >= 0x7C00U, bits | BF_FLOAT32_INFINITY, bits);
    bits = bf_select(magnitude < 0x400U, bf_bits_of((float)(int32_t)magnitude * 0x1p-24F), bits);
    return bf_float_of(bits | (half & 0x8000U) << 16);
}

static inline uint16_t bf_to_float16(float value) {
    uint32_t magnitude = bf_bits_of(value) & BF_FLOAT32_MAGNITUDE;
    uint32_t half = (magnitude - (112U << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13;
    /* Floats just above 0.5 are 2^-24 apart, as subnormal halves are: the addition rounds. */
    uint32_t subnormal = bf_bits_of(bf_float_of(magnitude) + 0.5F) - bf_bits_of(0.5F);
    half = bf_select(magnitude < bf_bits_of(0x1p-14F), subnormal, half);
    half = bf_select(magnitude >= bf_bits_of(0x1p16F), 0x7C00U, half);
    half = bf_select(magnitude > BF_FLOAT32_INFINITY, 0x7E00U, half);
    return (uint16_t)(half | (bf_bits_of(value) >> 16 & 0x8000U));
}

#endif
