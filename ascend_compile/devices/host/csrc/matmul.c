/* y = x @ weight.T + bias. An element's sum has the same order whatever the number of rows. */
#include "common.h"

#define BLOCK_ROWS 96 /* rows of x that stay in cache while the weight streams past */
#define PANEL (2 * LANES)
/* Tiles fill the vector registers: TALLEST x 2 sums for a panel, and half as many rows x 4 otherwise. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define TALLEST 12
#else
#define TALLEST 6
#endif

/* With AVX512-bf16, a 32-bit lane holds two neighbouring bf16 values, and one instruction multiplies both.
 * Such PAIRS are laid out, loaded and counted just as fp32 values are. */
enum { PAIRS = OTHER + 1 };
#if defined(__AVX512BF16__)
const i64 multiplies_pairs = 1;
#define PAIR_PRODUCTS(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#else
const i64 multiplies_pairs = 0;
#define PAIR_PRODUCTS(sums, a, b) (sums)
#endif
INLINE Floats add_products(Floats sums, Floats a, Floats b, const int dtype) {
    if (dtype == PAIRS) return (Floats)PAIR_PRODUCTS(sums, a, b);
    return sums + a * b;
}
INLINE int lane_bytes(const int dtype) { return dtype == F32 || dtype == PAIRS ? 4 : 2; }

/* The rows of x that meet one weight, in `n` lanes each, and where their results go. */
typedef struct { i64 expert, count, n; float *x; char *y[BLOCK_ROWS]; } Block;

/* Inlined into every tile, this would take the compiler half a minute. */
static __attribute__((noinline)) void store_sums(const Launch *l, char *to, i64 column, float *sums, i64 count) {
    const Tensor *y = &l->t[0], *bias = &l->t[3];
    count = MIN(count, width(y) - column);
    if (bias->data && bias->dtype != I32)
        for (i64 j = 0; j < count; j++) sums[j] += BY_DTYPE(bias->dtype, load_one, bias->data, column + j);
    if (count == PANEL) store(to + column * y->step[3], sums, PANEL, y->dtype); /* a constant length unrolls */
    else if (count == 4) store(to + column * y->step[3], sums, 4, y->dtype);
    else store(to + column * y->step[3], sums, count, y->dtype);
}

/* Dot products of `height` rows of x with 4 rows of the weight, as it is stored. */
INLINE void dot_tile(const Launch *l, const Block *b, i64 r, i64 column, const int height, const int dtype) {
    const Tensor *weight = &l->t[2];
    const i64 n = b->n;
    const float *x = b->x + r * n;
    const char *w[4];
    Floats sums[TALLEST / 2][4] = {0};
    UNROLLED for (int j = 0; j < 4; j++) w[j] = at(weight, 0, b->expert, MIN(column + j, weight->size[2] - 1));
    i64 k = 0;
    for (; k + LANES <= n; k += LANES) {
        for (int line = 0; line < 4 * LANES * lane_bytes(dtype); line += 64) /* the next four rows, as one stream */
            __builtin_prefetch(w[0] + 4 * weight->step[2] + 4 * k * lane_bytes(dtype) + line);
        UNROLLED for (int j = 0; j < 4; j++) {
            const Floats lanes = load_lanes(w[j], k, dtype == PAIRS ? F32 : dtype);
            UNROLLED for (int m = 0; m < height; m++)
                sums[m][j] = add_products(sums[m][j], *(const Floats *)(x + m * n + k), lanes, dtype);
        }
    }
    float totals[TALLEST / 2][4];
    UNROLLED for (int m = 0; m < height; m++) sum_lanes_of_four(totals[m], sums[m]);
    const int x_type = dtype == PAIRS ? BF16 : F32, w_type = dtype == PAIRS ? BF16 : dtype;
    for (int m = 0; m < height; m++) {
        for (i64 i = dtype == PAIRS ? 2 * k : k; i < width(weight); i++)
            for (int j = 0; j < 4; j++) totals[m][j] += load_one((const char *)(x + m * n), i, x_type) * load_one(w[j], i, w_type);
        store_sums(l, b->y[r + m], column, totals[m], 4);
    }
}

/* `height` rows of x times one panel, which is [k][PANEL] and so is read as a single stream.
 * In 16-bit panels, columns j and j + LANES share a 32-bit lane: one load gives two vectors. */
INLINE void panel_tile(const Launch *l, const Block *b, i64 r, i64 column, const int height, const int dtype) {
    const i64 n = b->n;
    const float *x = b->x + r * n;
    const char *w = at(&l->t[2], 0, column / PANEL, 0);
    const int whole = lane_bytes(dtype) == 4;
    Floats sums[TALLEST][2] = {0};
    UNROLLED for (int m = 0; m < height; m++) __builtin_prefetch(b->y[r + m] + column * l->t[0].step[3], 1);
    for (i64 k = 0; k < n; k++, w += PANEL * lane_bytes(dtype)) {
        for (int line = 0; line < PANEL * lane_bytes(dtype); line += 64) __builtin_prefetch(w + 4096 + line);
        const Words lanes = *(const Words *)w;
        const Floats left = whole ? (Floats)lanes : widen(lanes << 16, dtype);
        const Floats right = whole ? load_lanes(w, LANES, F32) : widen(lanes & 0xffff0000, dtype);
        UNROLLED for (int m = 0; m < height; m++) {
            const Floats value = (Floats)((Words){0} + as_bits(x[m * n + k]));
            sums[m][0] = add_products(sums[m][0], value, left, dtype);
            sums[m][1] = add_products(sums[m][1], value, right, dtype);
        }
    }
    UNROLLED for (int m = 0; m < height; m++) {
        float totals[PANEL];
        *(Floats *)totals = sums[m][0], *(Floats *)(totals + LANES) = sums[m][1];
        store_sums(l, b->y[r + m], column, totals, PANEL);
    }
}

INLINE void multiply_block(const Launch *l, const Block *b, const int packed, const int dtype) {
#pragma omp for schedule(static) nowait
    for (i64 column = 0; column < width(&l->t[0]); column += packed ? PANEL : 4) {
        i64 r = 0;
#define TILES(tile, height) for (; r + (height) <= b->count; r += (height)) tile(l, b, r, column, (height), dtype)
        if (packed) {
            TILES(panel_tile, TALLEST); TILES(panel_tile, 2 * TALLEST / 3); TILES(panel_tile, 4);
            TILES(panel_tile, 3); TILES(panel_tile, 2); TILES(panel_tile, 1);
        } else {
            TILES(dot_tile, TALLEST / 2); TILES(dot_tile, 2); TILES(dot_tile, 1);
        }
    }
}

INLINE void multiply(Launch *l, const int packed, const int dtype) {
    const Tensor *y = &l->t[0], *x = &l->t[1], *experts = &l->t[3];
    const int32_t *routes = experts->dtype == I32 ? (const int32_t *)experts->data : NULL;
    Block b = {.n = dtype == PAIRS ? width(x) / 2 : width(x)};
    b.x = scratch(BLOCK_ROWS * b.n);
    for (; b.expert < (routes ? l->t[2].size[1] : 1); b.expert++)
        for (i64 r = 0; r < rows(x);) {
            for (b.count = 0; r < rows(x) && b.count < BLOCK_ROWS; r++) {
                if (routes && routes[r] < 0 && !b.expert && !omp_get_thread_num()) memset(row(y, r), 0, width(y) * y->step[3]);
                if (routes && routes[r] != b.expert) continue;
                if (dtype == PAIRS) memcpy(b.x + b.count * b.n, row(x, r), 4 * b.n);
                else load_as(b.x + b.count * b.n, row(x, r), b.n, dtype);
                b.y[b.count++] = row(y, r);
            }
            if (b.count) multiply_block(l, &b, packed, dtype);
        }
}

INLINE void multiply_any(Launch *l, const int packed) {
    const Tensor *x = &l->t[1];
    if (multiplies_pairs && x->dtype == BF16 && width(x) % 2 == 0) multiply(l, packed, PAIRS);
    else BY_DTYPE(x->dtype, multiply, l, packed);
}

/* The tensors are y, x, the weight, and either the bias or each row's expert. */
void linear(Launch *l) { multiply_any(l, 0); }
void routed_linear(Launch *l) { linear(l); }
void packed_linear(Launch *l) { multiply_any(l, 1); }
