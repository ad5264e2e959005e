#include "runtime/streams/shuffle.h"

#include <inttypes.h>

#include "base/alloc.h"
#include "base/hash.h"

tg_status tg_shuffle_init(tg_shuffle *shuffle, int64_t row_count, uint64_t seed) {
    if (row_count > UINT32_MAX)
        return tg_fail(TG_UNSUPPORTED, "cannot shuffle %" PRId64 " rows: the limit is %" PRIu32, row_count,
                       UINT32_MAX);
    *shuffle = (tg_shuffle){
        .rows = TG_NEW(uint32_t, row_count), .row_count = row_count, .epoch = -1, .random.key = seed};
    return shuffle->rows ? TG_OK : TG_NO_MEMORY;
}

void tg_shuffle_release(tg_shuffle *shuffle) {
    tg_free(shuffle->rows);
}

/* Lemire's method ("Fast Random Integer Generation in an Interval", 2019). It takes half the bits of
 * tg_random_below and almost never divides, which counts when a whole step lasts a microsecond. */
static uint32_t draw_below(tg_random *random, uint32_t bound) {
    for (;;) {
        uint64_t product = (uint64_t)tg_random_bits(random) * bound;
        uint32_t low = (uint32_t)product;
        if (low >= bound || low >= (0U - bound) % bound) return (uint32_t)(product >> 32);
    }
}

const uint32_t *tg_shuffle_rows(tg_shuffle *shuffle, int64_t epoch, int64_t first, int64_t count) {
    uint32_t *rows = shuffle->rows;
    if (epoch != shuffle->epoch) {
        for (int64_t i = 0; i < shuffle->row_count; i++) rows[i] = (uint32_t)i;
        shuffle->epoch = epoch;
        shuffle->settled = 0;
        shuffle->random =
            (tg_random){.key = shuffle->random.key, .stream = tg_hash_text("shuffle") + (uint64_t)epoch};
    }
    /* Fisher and Yates, from the front. */
    for (; shuffle->settled < first + count; shuffle->settled++) {
        int64_t place = shuffle->settled;
        int64_t other = place + draw_below(&shuffle->random, (uint32_t)(shuffle->row_count - place));
        uint32_t row = rows[other];
        rows[other] = rows[place];
        rows[place] = row;
    }
    return rows + first;
}
