// Conversions between fp32 and the types that weights and KV are stored in. All round to nearest even.
#pragma once
#include "simd.h"

#define FP32 0
#define BF16 1
#define FP16 2
#define INT8 3
#define INT4 4
#define FP8 5

INLINE i64 type_bytes(i64 float_type) { return float_type == FP32 ? 4 : 2; }
INLINE i64 type_bits(i64 type) { return type == INT4 ? 4 : type >= INT8 ? 8 : 8 * type_bytes(type); }

INLINE words widen(halves h) {
#ifdef X86
    return (words)X86(cvtepu16_epi32)((native_halves)h);
#elif defined(NEON)
    return (words)vmovl_u16((uint16x4_t)h);
#else
    return CONVERT(h, words);
#endif
}

INLINE halves narrow(words w) { return CONVERT(w, halves); }

// The low byte of each lane.
INLINE bytes narrow_to_bytes(words w) {
#if LANES == 8
    __m128i h = (__m128i)narrow(w & 0xFF);
    return (bytes)_mm_packus_epi16(h, h)[0];
#else
    return CONVERT(w, bytes);
#endif
}

// One unsigned byte in each lane.
INLINE ints load_bytes(const void *from) {
#ifdef X86
    __m128i held = {0};
    memcpy(&held, from, LANES);
    return (ints)X86(cvtepu8_epi32)(held);
#elif defined(NEON)
    uint32_t held;
    memcpy(&held, from, LANES);
    return (ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(held))));
#else
    bytes held;
    memcpy(&held, from, LANES);
    return CONVERT(held, ints);
#endif
}

INLINE floats from_fp16(halves h) {
#ifdef X86
    return X86(cvtph_ps)((native_halves)h);
#elif defined(NEON)
    return (floats)vcvt_f32_f16((float16x4_t)h);
#else
    words w = widen(h), shifted = (w & 0x7FFF) << 13;
    words special = (words)((ints)shifted >= 0x0F800000) & 0x7F800000;
    return (floats)((words)((floats)shifted * 0x1p112f) | special | (w & 0x8000) << 16);
#endif
}

// The e4m3 number in each lane's high byte, divided by FP8_FACTOR. Reading its bits as fp16 also covers subnormals.
#define FP8_FACTOR 256
INLINE floats from_fp8(halves h) { return from_fp16((halves)((signed_halves)h >> 1) & 0xBF80); }

INLINE halves to_fp16(floats v) {
#ifdef X86
    return (halves)X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(NEON)
    return (halves)vcvt_f16_f32((float32x4_t)v);
#else
    floats size = smaller(splat(65536), magnitude(v));
    words bits = (words)size;
    words normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    words tiny = (words)(size + 0.5f) - (words)splat(0.5f);  // the addition rounds to steps of 2^-24
    words result = (words)choose(size < 0x1p-14f, (floats)tiny, (floats)normal);
    return narrow((result | ((words)(v != v) & 0x7FFF)) & 0x7FFF) | narrow((words)v >> 16 & 0x8000);
#endif
}

INLINE floats round_to_bf16(floats v) {
    words bits = (words)v;
    return (floats)(((bits + 0x7FFF + (bits >> 16 & 1)) | (words)(v != v)) & 0xFFFF0000);
}

INLINE floats round_to(i64 type, floats v) {
    return type == BF16 ? round_to_bf16(v) : type == FP16 ? from_fp16(to_fp16(v)) : v;
}

// Rounds to the nearest integer, for magnitudes below 2^22.
INLINE ints nearest_integer(floats v) { return (ints)(v + 0x1.8p23f) - (ints)splat(0x1.8p23f); }

// A 32-bit word holds a pair of bf16 values.
INLINE floats first_of_pair(floats pairs) { return (floats)((words)pairs << 16); }
INLINE floats second_of_pair(floats pairs) { return (floats)((words)pairs & 0xFFFF0000); }

// A vector from element `at` of a line of `count` elements; zeros past its end.
INLINE floats load_as(i64 type, const void *line, i64 at, i64 count) {
    if (type == FP32) return load_some((const float *)line + at, count - at, 0);
    halves h;
    if (__builtin_expect(count - at >= LANES, 1)) {
        memcpy(&h, (const uint16_t *)line + at, sizeof h);
    } else {
        uint16_t held[LANES] = {0};
        memcpy(held, (const uint16_t *)line + at, most(count - at, 0) * 2);
        memcpy(&h, held, sizeof h);
    }
    return type == BF16 ? (floats)(widen(h) << 16) : from_fp16(h);
}

INLINE void store_as(i64 type, void *line, i64 at, i64 count, floats v) {
    if (type == FP32) {
        store_some((float *)line + at, count - at, v);
        return;
    }
    halves h = type == BF16 ? narrow((words)round_to_bf16(v) >> 16) : to_fp16(v);
    if (count - at >= LANES) memcpy((uint16_t *)line + at, &h, sizeof h);
    else memcpy((uint16_t *)line + at, &h, (count - at) * 2);
}
