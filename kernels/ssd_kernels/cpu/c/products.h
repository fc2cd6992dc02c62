// How one library widens its weights and multiplies them.
//
// It is compiled for one weight FORMAT, with SCALE_TYPE, ZEROS and INT8_ACTIVATIONS as the format has them, and
// with BF16_DOT where that instruction applies. Integer sums are exact, so every instruction set gets the same.
#pragma once
#include "panels.h"

#define QUANTIZED (FORMAT >= INT8)
#define INTEGER (FORMAT == INT8 || FORMAT == INT4)

// One instruction takes this many inputs, a part of a step. Their activations fill one word.
#define PART_INPUTS (INT8_ACTIVATIONS ? 4 : INTEGER || BF16_DOT ? 2 : 1)
#define STEP_INPUTS (FORMAT == INT4 ? 8 : 2)
#define STEP_BYTES (STEP_INPUTS * PANEL * type_bits(FORMAT) / 8)
#define SPAN_BYTES (SPAN * 4 / PART_INPUTS)  // of one row's activations
#define SPAN_WEIGHT_BYTES (SPAN / STEP_INPUTS * STEP_BYTES)  // of one panel

#if defined(__AVX512VNNI__)
#define VNNI ""
#elif defined(__AVXVNNI__) && LANES == 8
#define VNNI "%{vex%} "
#endif

// Without VNNI, products of bytes are summed in the two halves of a word. They may wrap on the way.
#if INT8_ACTIVATIONS && defined(X86) && !defined(VNNI)
#define HALF_SUMS 1
#else
#define HALF_SUMS 0
#endif

#if INTEGER
typedef ints Sums;
#else
typedef floats Sums;
#endif

#if FORMAT == FP8 && BF16_DOT
// Moves the bits of 32 bytes into place and adds the difference of the biases. A subnormal looks its addend up.
INLINE floats fp8_as_bf16(halves pairs) {
    static const uint16_t addends[32] = {0, 0x3AF0, 0x3B60, 0x3B90, 0x3BC0, 0x3BD0, 0x3BE0, 0x3BF0};
    __m512i v = _mm512_cvtepi8_epi16((__m256i)pairs);
    __mmask32 subnormal = _mm512_testn_epi16_mask(v, _mm512_set1_epi16(0x78));
    __m512i addend = _mm512_mask_permutexvar_epi16(_mm512_set1_epi16(120 << 7), subnormal, v, (__m512i)load(addends));
    return (floats)_mm512_add_epi16(_mm512_slli_epi16(v, 4) & _mm512_set1_epi16(0x87F0), addend);
}
#endif

#ifdef NEON
// NEON multiplies half a vector by one value. This puts the first of each pair of int16 in the low half.
INLINE floats split_pairs(floats pairs) {
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return (floats)vqtbl1q_u8((uint8x16_t)pairs, order);
}
#else
INLINE floats split_pairs(floats pairs) { return pairs; }
#endif

// One vector of one part of a step.
INLINE floats load_weights(const char *step, int vector, int part) {
#if FORMAT == INT4
    const uint32_t mask = INT8_ACTIVATIONS ? 0x0F0F0F0F : 0x000F000F;
    const floats nibbles = load(step + vector * sizeof(words));
    return (floats)((words)(INT8_ACTIVATIONS ? nibbles : split_pairs(nibbles)) >> 4 * part & mask);
#elif QUANTIZED
    halves pairs;
    memcpy(&pairs, step + vector * sizeof pairs, sizeof pairs);
#if FORMAT == FP8 && BF16_DOT
    return fp8_as_bf16(pairs);
#elif FORMAT == FP8
    return from_fp8(part ? pairs : pairs << 8);
#elif defined(X86)
    return (floats)X86(cvtepi8_epi16)((native_halves)pairs);
#elif defined(NEON)
    return split_pairs((floats)vmovl_s8((int8x8_t)pairs));
#else
    return (floats)widen(pairs);
#endif
#else
    if (FORMAT != BF16) return load_as(FORMAT, step, part * PANEL + vector * LANES, 2 * PANEL);
    floats pairs = load(step + vector * sizeof pairs);
    return BF16_DOT ? pairs : part ? second_of_pair(pairs) : first_of_pair(pairs);
#endif
}

INLINE ints signed_field(floats v, int index, int bits) {
    return (ints)((words)v << (32 - bits * (index + 1))) >> (32 - bits);
}

// gcc copies sums around the intrinsics of VNNI and FMA, and regroups plain additions, until it spills.
INLINE Sums accumulate(Sums sums, floats weights, floats x) {
#if INTEGER && defined(VNNI)
    if (INT8_ACTIVATIONS) __asm__(VNNI "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    else __asm__(VNNI "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
#elif INTEGER && defined(X86)
    const native_ints a = (native_ints)weights, b = (native_ints)x;
    if (HALF_SUMS) sums = (ints)X86(add_epi16)((native_ints)sums, X86(maddubs_epi16)(a, b));
    else sums += (ints)X86(madd_epi16)(a, b);
    __asm__("" : "+v"(sums));
    return sums;
#elif INT8_ACTIVATIONS && defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
    return (ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
#elif INT8_ACTIVATIONS && defined(NEON)
    const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)x;
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (ints)vpadalq_s16((int32x4_t)sums, pairs);
#elif INTEGER && defined(NEON)
    const int16x8_t a = (int16x8_t)weights, b = (int16x8_t)x;
    return (ints)vmlal_high_laneq_s16(vmlal_laneq_s16((int32x4_t)sums, vget_low_s16(a), b, 0), a, b, 1);
#elif INTEGER
    UNROLLED for (int i = 0; i < PART_INPUTS; i++)
        sums += signed_field(weights, i, FORMAT == INT8 ? 8 : 32 / PART_INPUTS) * signed_field(x, i, 32 / PART_INPUTS);
    return sums;
#elif BF16_DOT
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)x);
#elif defined(X86)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
#else
    return multiply_add(weights, x, sums);
#endif
}

INLINE floats sums_as_floats(Sums sums) {
#if HALF_SUMS
    sums = (ints)X86(madd_epi16)((native_ints)sums, X86(set1_epi16)(1));
#endif
    return CONVERT(sums, floats);
}
