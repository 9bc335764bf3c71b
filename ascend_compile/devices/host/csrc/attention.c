/* Attention over paged keys and values, each [blocks, tokens in a block, heads, size]. */
#include "common.h"

enum { OUT, QUERY, KEYS, VALUES, TABLE, LENGTHS, STARTS, SPANS };
#define CHUNK 16   /* positions that are converted to fp32 together, for all the queries that share them */
#define AHEAD 32   /* how many positions later the rows are that get prefetched */
#define QUERIES 48 /* how many to gather for that, from the heads of a request's neighbouring tokens */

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
                memcpy(to, at(key, 0, token, head), bytes);
                memcpy(to + bytes, at(value, 0, token, head), width(value) * value->step[3]);
            }
    }
}

INLINE i64 whole_tiles(i64 n) { return (n + 4 * LANES - 1) / (4 * LANES) * 4 * LANES; }

/* CHUNK rows of `to` from position `first` on. Zeros fill each row's last tile, and the rows after `last`.
 * One head's rows lie too far apart for the processor to see what comes next, so it is told. */
INLINE void load_chunk(float *to, const Tensor *t, const int32_t *blocks, i64 head, i64 first, i64 last, const int dtype) {
    const i64 n = width(t), stride = whole_tiles(n), size = t->size[1], step = t->step[1];
    if (stride != n || last - first + 1 < CHUNK) memset(to, 0, CHUNK * stride * 4);
    for (i64 p = first, end = MIN(last + 1, first + CHUNK), run; p < end; p += run) {
        const char *from = at(t, blocks ? blocks[p / size] : 0, p % size, head);
        const char *later = blocks && p + AHEAD <= last ? at(t, blocks[(p + AHEAD) / size], (p + AHEAD) % size, head) : from;
        run = MIN(end - p, size - p % size);
        for (i64 r = 0; r < run; r++, to += stride) {
            for (i64 line = 0; line < n * t->step[3]; line += 64) __builtin_prefetch(later + r * step + line);
            load_as(to, from + r * step, n, dtype);
        }
    }
}

/* The query heads that share a KV head, of `count` tokens. Token t sees `first` to `lasts[t]`, which never fall.
 * Its result is the same, bit for bit, whichever tokens are beside it. */
INLINE void attend_together(Launch *l, i64 token, i64 count, i64 head, const int32_t *blocks, i64 first, const i64 *lasts, const int dtype) {
    const Tensor *out = &l->t[OUT], *query = &l->t[QUERY], *keys = &l->t[KEYS], *values = &l->t[VALUES];
    const i64 n = whole_tiles(width(keys)), m = whole_tiles(width(values)), widest = MAX(n, m);
    const i64 group = query->size[2] / keys->size[2], queries = count * group;
    const i64 last = lasts[count - 1], room = (last - first + CHUNK) / CHUNK * CHUNK;
    float *q = scratch((queries + CHUNK) * widest + queries * room), *chunk = q + queries * widest, *scores = chunk + CHUNK * widest;

    memset(q, 0, queries * n * 4);
    for (i64 g = 0; g < queries; g++) load_as(q + g * n, at(query, 0, token + g / group, head * group + g % group), width(query), dtype);
    for (i64 p = 0; p < room; p += CHUNK) {
        load_chunk(chunk, keys, blocks, head, first + p, last, dtype);
        for (i64 g = 0; g < queries; g++)
            for (i64 half = 0; half < CHUNK; half += 8) { /* eight sums fit any processor's registers */
                Floats dots[8] = {0};
                for (i64 i = 0; i < n; i += LANES)
                    for (int j = 0; j < 8; j++) dots[j] += *(Floats *)(q + g * n + i) * *(Floats *)(chunk + (half + j) * n + i);
                for (int j = 0; j < 8; j += 4) sum_lanes_of_four(scores + g * room + p + half + j, dots + j);
            }
    }
    for (i64 g = 0; g < queries; g++) {
        const i64 length = lasts[g / group] - first + 1;
        softmax(scores + g * room, length, l->floats[0], l->floats[1]);
        memset(scores + g * room + length, 0, (room - length) * 4);
    }
    float *sums = memset(q, 0, queries * m * 4);
    for (i64 p = 0; p < room; p += CHUNK) {
        load_chunk(chunk, values, blocks, head, first + p, last, dtype);
        for (i64 t = count - 1, seen; t >= 0 && (seen = lasts[t] - first - p + 1) > 0; t--) {
            if (seen < CHUNK) memset(chunk + seen * m, 0, (CHUNK - seen) * m * 4); /* a weight of 0 would not stop a NaN */
            for (i64 g = t * group; g < (t + 1) * group; g++)
                for (i64 i = 0; i < m; i += 4 * LANES) {
                    Floats parts[2][4] = {0}, *total = (Floats *)(sums + g * m + i);
                    UNROLLED for (int j = 0; j < CHUNK; j++)
                        UNROLLED for (int v = 0; v < 4; v++) parts[j % 2][v] += scores[g * room + p + j] * ((Floats *)(chunk + j * m + i))[v];
                    UNROLLED for (int v = 0; v < 4; v++) total[v] += parts[0][v] + parts[1][v];
                }
        }
    }
    for (i64 g = 0; g < queries; g++) store(at(out, 0, token + g / group, head * group + g % group), sums + g * m, width(out), dtype);
}

/* attention.py says which positions a token sees. Padding sees none. */
INLINE void find_positions(const Launch *l, i64 request, i64 token, i64 *first, i64 *last) {
    const Tensor *starts = &l->t[STARTS], *spans = &l->t[SPANS], *lengths = &l->t[LENGTHS];
    const i64 window = l->ints[0];
    *first = 0, *last = -1;
    if (request < width(lengths) && l->t[TABLE].data) {
        const i64 length = integer(lengths, 0, request);
        *last = length - integer(starts, 0, request + 1) + token;
        if (window) *first = MAX(0, *last - window + 1);
        if (spans->data && integer(spans, token, 0) >= 0)
            *first = MIN(*first, integer(spans, token, 0)), *last = MIN(integer(spans, token, 1), length - 1);
    } else if (request < width(lengths)) {
        *first = integer(starts, 0, request), *last = integer(starts, 0, request + 1) - 1;
        if (window) *first = MAX(*first, token - window + 1), *last = MIN(*last, token + window - 1);
    }
}

/* Takes `count` tokens of one request in runs that `attend_together` can take. */
static void attend_in_runs(Launch *l, i64 request, i64 token, i64 count, i64 head) {
    const Tensor *out = &l->t[OUT], *keys = &l->t[KEYS], *table = &l->t[TABLE];
    const i64 group = out->size[2] / keys->size[2];
    i64 firsts[QUERIES], lasts[QUERIES];
    for (i64 t = 0; t < count; t++) find_positions(l, request, token + t, &firsts[t], &lasts[t]);
    for (i64 t = 0, end = 1; t < count; t = end++) {
        if (lasts[t] < firsts[t]) {
            for (i64 g = 0; g < group; g++) memset(at(out, 0, token + t, head * group + g), 0, width(out) * out->step[3]);
            continue;
        }
        while (end < count && firsts[end] == firsts[t] && lasts[end] >= lasts[end - 1]) end++;
        const int32_t *blocks = table->data ? (const int32_t *)row(table, request) : NULL;
        if (lasts[end - 1] >= (blocks ? width(table) : 1) * keys->size[1]) l->bad_index = 1;
        else BY_DTYPE(out->dtype, attend_together, l, token + t, end - t, head, blocks, firsts[t], lasts + t);
    }
}

void attend(Launch *l) {
    const Tensor *out = &l->t[OUT], *starts = &l->t[STARTS];
    const i64 tokens = out->size[1], heads = l->t[KEYS].size[2], requests = width(&l->t[LENGTHS]);
    const i64 together = MAX(1, QUERIES * heads / out->size[2]);
    i64 request = 0;
#pragma omp for schedule(monotonic : dynamic) nowait
    for (i64 item = 0; item < tokens * heads; item++) {
        const i64 token = item / heads, head = item % heads;
        while (request < requests && integer(starts, 0, request + 1) <= token) request++;
        if (request == requests) attend_in_runs(l, request, token, 1, head);
        else if ((token - integer(starts, 0, request)) % together == 0)
            attend_in_runs(l, request, token, MIN(together, MIN(tokens, integer(starts, 0, request + 1)) - token), head);
    }
}
