// Vectors of the instruction set's own width, and the few operations that C has no operator for.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i native_ints;
typedef __m256i native_halves;
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i native_ints;
typedef __m128i native_halves;
#elif defined(NEON)
#include <arm_neon.h>
#define LANES 4
#else
#define LANES 4
#endif

// How many vectors of sums fit in registers beside their operands.
#if LANES == 16 || defined(NEON)
#define ACCUMULATORS 24
#else
#define ACCUMULATORS 12
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define LINE 64  // bytes in a cache line

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef int16_t signed_halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));

// Converts each lane's value. gcc 8, which is `cc` on RHEL 8, lacks the builtin.
#if defined(__clang__) || __GNUC__ >= 9
#define CONVERT __builtin_convertvector
#else
#define CONVERT(vector, type)                                                  \
    ({                                                                         \
        __auto_type from_ = (vector);                                          \
        type to_;                                                              \
        for (int lane_ = 0; lane_ < LANES; lane_++) to_[lane_] = from_[lane_]; \
        to_;                                                                   \
    })
#endif

// Stops the compiler from optimising across this point, and keeps the vector in a register.
#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#else
#define OPAQUE(vector) (void)(vector)
#endif

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 count, i64 size) { return (count + size - 1) / size; }
INLINE i64 round_up(i64 count, i64 size) { return ceil_div(count, size) * size; }

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats splat_bits(int32_t x) { return (floats)(x + (ints){0}); }

INLINE floats load(const void *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, floats v) { memcpy(to, &v, sizeof v); }

// The first `left` values, if that is less than a vector, and `fill` in the other lanes.
INLINE floats load_some(const float *from, i64 left, float fill) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float held[LANES];
    store(held, splat(fill));
    memcpy(held, from, most(left, 0) * sizeof(float));
    return load(held);
}

INLINE void store_some(float *to, i64 left, floats v) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(to, v);
    } else {
        float held[LANES];
        store(held, v);
        memcpy(to, held, most(left, 0) * sizeof(float));
    }
}

INLINE words lane_numbers(void) {
    static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (words)load(numbers);
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

// a * b + c. The compiler never fuses on its own, so every call site rounds alike.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(X86)
    return X86(fmadd_ps)(a, b, c);
#elif defined(NEON)
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

// Both give `b` where either is NaN.
#ifdef X86
INLINE floats larger(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE floats smaller(floats a, floats b) { return X86(min_ps)(a, b); }
#else
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
#endif

INLINE floats magnitude(floats v) { return (floats)((words)v & 0x7FFFFFFF); }

// Bit i is set if a[i] > b[i].
INLINE unsigned lanes_above(floats a, floats b) {
#if LANES == 16
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif LANES == 8
    return _mm256_movemask_ps((floats)(a > b));
#else
    ints bits = (a > b) & (ints){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif
#define ZIP2(i) i, i + LANES, i + 1, i + 1 + LANES
#if LANES == 16
#define ZIP(i) ZIP2(i), ZIP2(i + 2), ZIP2(i + 4), ZIP2(i + 6)
#elif LANES == 8
#define ZIP(i) ZIP2(i), ZIP2(i + 2)
#else
#define ZIP(i) ZIP2(i)
#endif
INLINE floats zip_low(floats a, floats b) { return SHUFFLE(a, b, ZIP(0)); }
INLINE floats zip_high(floats a, floats b) { return SHUFFLE(a, b, ZIP(LANES / 2)); }

INLINE float lane_sum(floats v) {
    UNROLLED for (int n = LANES; n > 1; n /= 2) v = zip_low(v, v) + zip_high(v, v);
    return v[0];
}

INLINE float lane_max(floats v) {
    UNROLLED for (int n = LANES; n > 1; n /= 2) v = larger(zip_low(v, v), zip_high(v, v));
    return v[0];
}

INLINE void transpose(floats square[LANES]) {
    UNROLLED for (int n = LANES; n > 1; n /= 2) {
        floats next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = zip_low(square[i], square[i + LANES / 2]);
            next[2 * i + 1] = zip_high(square[i], square[i + LANES / 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}
