/* Runs a list of launches in one parallel region. Every thread enters every kernel. */
#include <stdlib.h>

#include "common.h"

const i64 panel_width = 2 * LANES; /* how many of a packed weight's rows are interleaved */

float *scratch(i64 count) {
    static __thread float *memory;
    static __thread i64 capacity;
    if (count > capacity) {
        free(memory);
        if (!(memory = aligned_alloc(64, (capacity = (count + 15) / 16 * 16) * 4))) abort();
    }
    return memory;
}

/* Returns the number of launches that met an index out of range. */
i64 run(Launch *launches, i64 count, i64 threads) {
#pragma omp parallel num_threads(threads)
    for (i64 i = 0; i < count; i++) {
        launches[i].kernel(&launches[i]);
#pragma omp barrier
    }
    i64 failed = 0;
    for (i64 i = 0; i < count; i++) failed += launches[i].bad_index, launches[i].bad_index = 0;
    return failed;
}
