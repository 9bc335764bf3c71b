/* y = x @ weight.T + bias. An element's sum has the same order whatever the number of rows. */
#include "common.h"

#define BLOCK_ROWS 48 /* rows of x that are kept in fp32 while the weight streams past */
#define PANEL (2 * LANES)
#define UNROLLED _Pragma("GCC unroll 8")

static float *load_block(const Tensor *x, i64 first, i64 count) {
    float *block = scratch(count * width(x));
    for (i64 r = 0; r < count; r++) load(block + r * width(x), x, first + r);
    return block;
}

/* Inlined into every tile, this would take the compiler half a minute. */
static __attribute__((noinline)) void store_sums(const Tensor *y, const Tensor *bias, i64 r, i64 column, float *sums, i64 count) {
    count = MIN(count, width(y) - column);
    if (bias->data)
        for (i64 j = 0; j < count; j++) sums[j] += BY_DTYPE(bias->dtype, load_one, bias->data, column + j);
    store(y->data + r * y->step[2] + column * y->step[3], sums, count, y->dtype);
}

/* Dot products of `height` rows of x with 4 rows of the weight, as it is stored. */
INLINE void dot_tile(const Launch *l, const float *x, i64 r, i64 column, const int height, const int dtype) {
    const Tensor *weight = &l->t[2];
    const i64 n = width(weight);
    const char *w[4];
    Floats sums[3][4] = {0};
    UNROLLED for (int j = 0; j < 4; j++) w[j] = at(weight, 0, 0, MIN(column + j, weight->size[2] - 1));
    i64 k = 0;
    for (; k + LANES <= n; k += LANES) {
        UNROLLED for (int j = 0; j < 4; j++) {
            if (height == 1) __builtin_prefetch(w[j] + 4 * weight->step[2] + k * weight->step[3]);
            const Floats lanes = load_lanes(w[j], k, dtype);
            UNROLLED for (int m = 0; m < height; m++) sums[m][j] += *(const Floats *)(x + m * n + k) * lanes;
        }
    }
    UNROLLED for (int m = 0; m < height; m++) {
        float totals[4];
        UNROLLED for (int j = 0; j < 4; j++) {
            totals[j] = sum_lanes(sums[m][j]);
            for (i64 i = k; i < n; i++) totals[j] += x[m * n + i] * load_one(w[j], i, dtype);
        }
        store_sums(&l->t[0], &l->t[3], r + m, column, totals, 4);
    }
}

/* `height` rows of x times one panel, which is [k][PANEL] and so is read as a single stream.
 * In 16-bit panels, columns j and j + LANES share a 32-bit lane: one load gives two vectors. */
INLINE void panel_tile(const Launch *l, const float *x, i64 r, i64 column, const int height, const int dtype) {
    const i64 n = width(&l->t[1]);
    const char *w = at(&l->t[2], 0, column / PANEL, 0);
    Floats sums[6][2] = {0};
    for (i64 k = 0; k < n; k++, w += PANEL * (dtype == F32 ? 4 : 2)) {
        __builtin_prefetch(w + 2048);
        const Words lanes = *(const Words *)w;
        const Floats left = dtype == F32 ? (Floats)lanes : widen(lanes << 16, dtype);
        const Floats right = dtype == F32 ? load_lanes(w, LANES, F32) : widen(lanes & 0xffff0000, dtype);
        UNROLLED for (int m = 0; m < height; m++) sums[m][0] += x[m * n + k] * left, sums[m][1] += x[m * n + k] * right;
    }
    UNROLLED for (int m = 0; m < height; m++) {
        float totals[PANEL];
        *(Floats *)totals = sums[m][0], *(Floats *)(totals + LANES) = sums[m][1];
        store_sums(&l->t[0], &l->t[3], r + m, column, totals, PANEL);
    }
}

/* Tiles fill the 16 vector registers of AVX2: 3 x 4 sums, or 6 x 2. */
INLINE void multiply(Launch *l, const int packed, const int dtype) {
    const Tensor *x = &l->t[1];
    const i64 columns = packed ? PANEL : 4, tallest = packed ? 6 : 3;
    for (i64 first = 0; first < rows(x); first += BLOCK_ROWS) {
        const i64 count = MIN(BLOCK_ROWS, rows(x) - first);
        const float *block = load_block(x, first, count);
#pragma omp for schedule(static) nowait
        for (i64 column = 0; column < width(&l->t[0]); column += columns)
            for (i64 r = 0; r < count; r += tallest) {
#define TILE(tile, height) case height: tile(l, block + r * width(x), first + r, column, height, dtype); break
                if (packed) switch (MIN(tallest, count - r)) {
                    TILE(panel_tile, 1); TILE(panel_tile, 2); TILE(panel_tile, 3);
                    TILE(panel_tile, 4); TILE(panel_tile, 5); TILE(panel_tile, 6);
                } else switch (MIN(tallest, count - r)) {
                    TILE(dot_tile, 1); TILE(dot_tile, 2); TILE(dot_tile, 3);
                }
            }
    }
}

/* The tensors are y, x, the weight and the bias. */
void linear(Launch *l) { BY_DTYPE(l->t[1].dtype, multiply, l, 0); }
void packed_linear(Launch *l) { BY_DTYPE(l->t[1].dtype, multiply, l, 1); }
