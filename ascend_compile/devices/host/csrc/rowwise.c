/* Kernels that work on one row at a time, in fp32. */
#include "common.h"

#define EACH_ROW(r, t) _Pragma("omp for schedule(static) nowait") for (i64 r = 0; r < rows(t); r++)

void copy(Launch *l) {
    const Tensor *to = &l->t[0], *from = &l->t[1];
    EACH_ROW(r, to) memmove(row(to, r), row(from, r), width(to) * to->step[3]);
}

/* Brings each cache line in, and computes nothing: the benchmark's floor. */
void read_through(Launch *l) {
    const Tensor *x = &l->t[0];
#pragma omp for schedule(static) nowait
    for (i64 byte = 0; byte < width(x) * x->step[3]; byte += 64) {
        __builtin_prefetch(x->data + byte + 4096);
        (void)*(volatile char *)(x->data + byte);
    }
}

void rms_norm(Launch *l) {
    const Tensor *y = &l->t[0], *total = &l->t[1], *x = &l->t[2], *residual = &l->t[3], *weight = &l->t[4];
    const i64 n = width(x);
    const float eps = l->floats[0], offset = l->floats[1];
    float *v = scratch(3 * n), *other = v + n, *gain = v + 2 * n;
    if (weight->data) load(gain, weight, 0);
    for (i64 i = 0; i < n; i++) gain[i] = weight->data ? gain[i] + offset : 1;
    EACH_ROW(r, x) {
        load(v, x, r);
        if (residual->data) {
            load(other, residual, r);
            for (i64 i = 0; i < n; i++) v[i] += other[i];
            store(row(total, r), v, n, total->dtype);
        }
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (i64 i = 0; i < n; i++) squares += v[i] * v[i];
        const float scale = 1 / sqrtf(squares / n + eps);
        for (i64 i = 0; i < n; i++) v[i] = v[i] * scale * gain[i];
        store(row(y, r), v, n, y->dtype);
    }
}

/* The normal distribution's CDF, by Abramowitz and Stegun's formula 7.1.26. */
INLINE float normal_cdf(float x) {
    float z = fabsf(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    float series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    float tail = 0.5f * series * fast_exp(-z * z);
    return x < 0 ? tail : 1 - tail;
}

enum { SILU, GELU, GELU_TANH, SCALE_ADD };

void combine(Launch *l) {
    const Tensor *y = &l->t[0], *first = &l->t[1], *second = &l->t[2];
    const i64 n = width(y), how = l->ints[0];
    const float scale = l->floats[0];
    float *g = scratch(2 * n), *u = g + n;
    EACH_ROW(r, y) {
        load(g, first, r), load(u, second, r);
        if (how == SCALE_ADD)
            for (i64 i = 0; i < n; i++) u[i] += g[i] * scale;
        else if (how == SILU)
            for (i64 i = 0; i < n; i++) u[i] *= g[i] / (1 + fast_exp(-g[i]));
        else if (how == GELU)
            for (i64 i = 0; i < n; i++) u[i] *= g[i] * normal_cdf(g[i]);
        else
            for (i64 i = 0; i < n; i++) u[i] *= g[i] / (1 + fast_exp(-1.59576912f * (g[i] + 0.044715f * g[i] * g[i] * g[i])));
        store(row(y, r), u, n, y->dtype);
    }
}

/* Rotates `pairs` pairs of columns in place. The angles are given for each pair, or for each column. */
INLINE void rotate(float *x, const float *cos, const float *sin, i64 pairs, const int interleaved, const int per_pair) {
    for (i64 i = 0; i < pairs; i++) {
        const i64 a = interleaved ? 2 * i : i, b = interleaved ? a + 1 : a + pairs;
        const float first = x[a], second = x[b];
        x[a] = first * cos[per_pair ? i : a] - second * sin[per_pair ? i : a];
        x[b] = second * cos[per_pair ? i : b] + first * sin[per_pair ? i : b];
    }
}

void rope(Launch *l) {
    const Tensor *y = &l->t[0], *x = &l->t[1], *cos = &l->t[2], *sin = &l->t[3];
    const i64 n = width(x);
    float *v = scratch(3 * n), *c = v + n, *s = v + 2 * n;
    EACH_ROW(r, x) {
        load(v, x, r), load(c, cos, r), load(s, sin, r);
        rotate(v, c, s, n / 2, l->ints[0], width(cos) < n);
        store(row(y, r), v, n, y->dtype);
    }
}

/* x is [tokens, heads, size]. */
void rope_lookup(Launch *l) {
    const Tensor *y = &l->t[0], *x = &l->t[1], *positions = &l->t[2], *table = &l->t[3];
    const i64 n = width(x), pairs = width(table) / 2;
    float *v = scratch(2 * n), *angles = v + n;
    EACH_ROW(r, x) {
        const i64 token = r / x->size[2], position = token < width(positions) ? integer(positions, 0, token) : -1;
        if (position < 0 || position >= rows(table)) {
            l->bad_index = 1;
            continue;
        }
        load(v, x, r), load(angles, table, position);
        rotate(v, angles, angles + pairs, pairs, l->ints[0], 1);
        store(row(y, r), v, n, y->dtype);
    }
}

/* experts.py describes these two. */
void route(Launch *l) {
    const Tensor *weights = &l->t[0], *experts = &l->t[1], *logits = &l->t[2], *bias = &l->t[3];
    const i64 n = width(logits);
    float *scores = scratch(3 * n), *ranks = scores + n, *taken = scores + 2 * n;
    EACH_ROW(r, logits) {
        float *picked = (float *)row(weights, r), total = 0;
        load(scores, logits, r), memset(ranks, 0, 2 * n * 4);
        if (bias->data) load(ranks, bias, 0);
        if (!l->ints[0]) softmax(scores, n, 1, 0);
        for (i64 i = 0; i < n; i++) ranks[i] += scores[i] = l->ints[0] ? 1 / (1 + fast_exp(-scores[i])) : scores[i];
        for (i64 k = 0, best = -1; k < width(experts); k++, best = -1) {
            for (i64 i = 0; i < n; i++) best = !taken[i] && (best < 0 || ranks[i] > ranks[best]) ? i : best;
            taken[best] = 1, ((int32_t *)row(experts, r))[k] = best, total += picked[k] = scores[best];
        }
        for (i64 k = 0; k < width(experts); k++) picked[k] *= l->floats[0] / (l->ints[1] ? total : 1);
    }
}

void weighted_sum(Launch *l) {
    const Tensor *y = &l->t[0], *results = &l->t[1], *weights = &l->t[2];
    const i64 n = width(y), count = width(weights);
    float *sums = scratch(2 * n + count), *v = sums + n, *w = v + n;
    EACH_ROW(r, y) {
        memset(sums, 0, 4 * n), load(w, weights, r);
        for (i64 k = 0; k < count; k++) {
            load(v, results, r * count + k);
            for (i64 i = 0; i < n; i++) sums[i] += w[k] * v[i];
        }
        store(row(y, r), sums, n, y->dtype);
    }
}
