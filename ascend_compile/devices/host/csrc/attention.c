/* Causal attention over a paged cache of [blocks, tokens in a block, heads, key and value]. */
#include "common.h"

void write_kv(Launch *l) {
    const Tensor *cache = &l->t[0], *key = &l->t[1], *value = &l->t[2], *slots = &l->t[3];
    const i64 block = cache->size[1], bytes = width(key) * key->step[3];
#pragma omp for schedule(static) nowait
    for (i64 token = 0; token < MIN(width(slots), key->size[1]); token++) {
        const i64 slot = integer(slots, 0, token);
        if (slot >= cache->size[0] * block) l->bad_index = 1;
        else if (slot >= 0) /* -1 marks padding */
            for (i64 head = 0; head < key->size[2]; head++) {
                char *to = at(cache, slot / block, slot % block, head);
                memcpy(to, at(key, 0, token, head), bytes), memcpy(to + bytes, at(value, 0, token, head), bytes);
            }
    }
}

/* One token's query heads that share a KV head, over positions `first` to `last`. */
INLINE void attend(Launch *l, i64 token, i64 head, i64 request, i64 first, i64 last, const int dtype) {
    const Tensor *out = &l->t[0], *query = &l->t[1], *cache = &l->t[2];
    const int32_t *blocks = (const int32_t *)row(&l->t[3], request);
    const i64 n = width(query), group = query->size[2] / cache->size[2], length = last - first + 1;
    const uint32_t block = cache->size[1];
    const float scale = l->floats[0], cap = l->floats[1];
    float *q = scratch(n + group * (n + length)), *entry = q + group * n, *scores = entry + n;

    for (i64 g = 0; g < group; g++) load_as(q + g * n, at(query, 0, token, head * group + g), n, dtype);
    for (uint32_t p = first; p <= last; p++) {
        load_as(entry, at(cache, blocks[p / block], p % block, head), n, dtype);
        for (i64 g = 0; g < group; g++) {
            Floats lanes = {0};
            i64 i = 0;
            for (; i + LANES <= n; i += LANES) lanes += *(Floats *)(q + g * n + i) * *(Floats *)(entry + i);
            float dot = sum_lanes(lanes);
            for (; i < n; i++) dot += q[g * n + i] * entry[i];
            scores[g * length + p - first] = cap ? cap * tanhf(dot * scale / cap) : dot * scale;
        }
    }
    for (i64 g = 0; g < group; g++) {
        float *s = scores + g * length, largest = -INFINITY, total = 0;
        for (i64 i = 0; i < length; i++) largest = s[i] > largest ? s[i] : largest;
#pragma omp simd reduction(+ : total)
        for (i64 i = 0; i < length; i++) total += s[i] = fast_exp(s[i] - largest);
        for (i64 i = 0; i < length; i++) s[i] /= total;
    }
    float *sums = memset(q, 0, group * n * 4);
    for (uint32_t p = first; p <= last; p++) {
        load_as(entry, at(cache, blocks[p / block], p % block, head) + n * cache->step[3], n, dtype);
        for (i64 g = 0; g < group; g++) {
            const float weight = scores[g * length + p - first];
#pragma omp simd
            for (i64 i = 0; i < n; i++) sums[g * n + i] += weight * entry[i];
        }
    }
    for (i64 g = 0; g < group; g++) store(at(out, 0, token, head * group + g), sums + g * n, n, dtype);
}

void attention(Launch *l) {
    const Tensor *out = &l->t[0], *cache = &l->t[2], *table = &l->t[3], *lengths = &l->t[4], *starts = &l->t[5];
    const i64 heads = cache->size[2], group = out->size[2] / heads, window = l->ints[0], requests = width(lengths);
    i64 request = 0;
#pragma omp for schedule(monotonic : dynamic) nowait
    for (i64 item = 0; item < out->size[1] * heads; item++) {
        const i64 token = item / heads, head = item % heads;
        while (request < requests && integer(starts, 0, request + 1) <= token) request++;
        const i64 last = request == requests ? -1 : integer(lengths, 0, request) - integer(starts, 0, request + 1) + token;
        if (last >= width(table) * cache->size[1]) l->bad_index = 1;
        else if (last >= 0) BY_DTYPE(out->dtype, attend, l, token, head, request, window && last >= window ? last - window + 1 : 0, last);
        else /* padding */
            for (i64 g = 0; g < group; g++) memset(at(out, 0, token, head * group + g), 0, width(out) * out->step[3]);
    }
}
