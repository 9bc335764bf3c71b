/* What every kernel shares: its arguments, vectors, and rows converted to and from fp32.
 * Vectors are the compiler's own, so one source serves AVX-512, AVX2, NEON and the rest. */
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

/* EXTEND gives each 16-bit value a lane. On x86, GCC would spend four shuffles on the portable spelling. */
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define EXTEND(shorts) _mm512_cvtepu16_epi32((__m256i)(shorts))
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define EXTEND(shorts) _mm256_cvtepu16_epi32((__m128i)(shorts))
#else
#define LANES 4
#define EXTEND(shorts) __builtin_convertvector(shorts, Words)
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t i64;
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

/* native.py fills these. A tensor has four dimensions, the last contiguous; an absent one has no data. */
enum { F32, BF16, F16, I32, I64, OTHER };
typedef struct { char *data; i64 dtype, size[4], step[4]; /* in bytes */ } Tensor;
typedef struct Launch {
    void (*kernel)(struct Launch *);
    i64 bad_index, ints[2];
    double floats[2];
    Tensor t[8];
} Launch;

/* This thread's working memory, valid until its next call. */
float *scratch(i64 count);

INLINE i64 rows(const Tensor *t) { return t->size[0] * t->size[1] * t->size[2]; }
INLINE i64 width(const Tensor *t) { return t->size[3]; }
INLINE char *at(const Tensor *t, i64 a, i64 b, i64 c) { return t->data + a * t->step[0] + b * t->step[1] + c * t->step[2]; }
INLINE char *row(const Tensor *t, i64 r) {
    if (r < t->size[2]) return at(t, 0, 0, r); /* most tensors are matrices, and division is slow */
    return at(t, r / t->size[2] / t->size[1], r / t->size[2] % t->size[1], r % t->size[2]);
}
INLINE i64 integer(const Tensor *t, i64 r, i64 i) { return t->dtype == I32 ? ((int32_t *)row(t, r))[i] : ((i64 *)row(t, r))[i]; }

INLINE float as_float(uint32_t bits) { float f; memcpy(&f, &bits, 4); return f; }
INLINE uint32_t as_bits(float f) { uint32_t bits; memcpy(&bits, &f, 4); return bits; }

/* Each lane holds a 16-bit float in its upper half. fp16 is rebiased by a multiply, which also handles subnormals. */
INLINE Floats widen(Words upper, const int dtype) {
    if (dtype == BF16) return (Floats)upper;
    Words magnitude = (upper & 0x7fff0000) >> 3, special = (Words)(magnitude >= 0x0f800000) & 0x7f800000;
    return (Floats)((Words)((Floats)magnitude * 0x1p112f) | special | (upper & 0x80000000));
}
INLINE Floats load_lanes(const char *from, i64 i, const int dtype) {
    if (dtype == F32) return *(const Floats *)(from + 4 * i);
    return widen((Words)EXTEND(*(const Shorts *)(from + 2 * i)) << 16, dtype);
}
INLINE float load_one(const char *from, i64 i, const int dtype) {
    if (dtype == F32) return ((const float *)from)[i];
    return widen((Words){(uint32_t)((const uint16_t *)from)[i] << 16}, dtype)[0];
}
/* Four sums share their shuffles, which are most of a short dot product's cost. */
INLINE void sum_lanes_of_four(float *totals, const Floats *vectors) {
    Four v[4];
    for (int j = 0; j < 4; j++) {
        union { Floats whole; Four part[LANES / 4]; } u = {vectors[j]};
        v[j] = u.part[0];
        for (int i = 1; i < LANES / 4; i++) v[j] += u.part[i];
    }
#define PAIR_SUMS(a, b) ((Four){a[0], a[2], b[0], b[2]} + (Four){a[1], a[3], b[1], b[3]})
    const Four low = PAIR_SUMS(v[0], v[1]), high = PAIR_SUMS(v[2], v[3]);
    *(Four *)totals = PAIR_SUMS(low, high);
}

/* Both round to nearest even. */
INLINE uint16_t to_bf16(float f) {
    uint32_t bits = as_bits(f);
    return f != f ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE uint16_t to_f16(float f) {
    uint32_t bits = as_bits(f), magnitude = bits & 0x7fffffff;
    uint32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
    uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
    return (bits >> 16 & 0x8000) | (f != f ? 0x7e00 : magnitude >= 0x47800000 ? 0x7c00 : finite);
}

/* Calls `body(..., dtype)` with a constant dtype, so that each type gets its own loop. */
#define BY_DTYPE(dtype, body, ...) \
    ((dtype) == BF16 ? body(__VA_ARGS__, BF16) : (dtype) == F32 ? body(__VA_ARGS__, F32) : body(__VA_ARGS__, F16))

INLINE void load_as(float *to, const char *from, i64 n, const int dtype) {
    i64 i = 0;
    for (; i + LANES <= n; i += LANES) *(Floats *)(to + i) = load_lanes(from, i, dtype);
    for (; i < n; i++) to[i] = load_one(from, i, dtype);
}
INLINE void load(float *to, const Tensor *t, i64 r) { BY_DTYPE(t->dtype, load_as, to, row(t, r), width(t)); }
INLINE void store(char *to, const float *from, i64 n, i64 dtype) {
    if (dtype == F32) memcpy(to, from, 4 * n);
    else if (dtype == BF16) for (i64 i = 0; i < n; i++) ((uint16_t *)to)[i] = to_bf16(from[i]);
    else for (i64 i = 0; i < n; i++) ((uint16_t *)to)[i] = to_f16(from[i]);
}

/* exp(x) to about 2 units in the last place, in a form that loops can vectorise. */
INLINE float fast_exp(float x) {
    float clamped = x < -87.f ? -87.f : x > 88.f ? 88.f : x;
    float shifted = clamped * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    float r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -87.f ? 0 : x > 88.f ? INFINITY : series * as_float((as_bits(shifted) << 23) + 0x3f800000);
}

INLINE void softmax(float *scores, i64 length, float scale, float cap) {
    float largest = -INFINITY, total = 0;
    if (cap)
        for (i64 i = 0; i < length; i++) scores[i] = cap / scale * tanhf(scores[i] * scale / cap);
#pragma omp simd reduction(max : largest)
    for (i64 i = 0; i < length; i++) largest = scores[i] > largest ? scores[i] : largest;
#pragma omp simd reduction(+ : total)
    for (i64 i = 0; i < length; i++) total += scores[i] = fast_exp((scores[i] - largest) * scale);
    for (i64 i = 0; i < length; i++) scores[i] *= 1 / total;
}
