/* Philox 4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", SC 2011). It is
 * counter-based: a number depends on its key and its place alone, never on who draws it or when. */
#ifndef TG_BASE_RANDOM_H
#define TG_BASE_RANDOM_H

#include <stdint.h>

#define TG_PHILOX_MULTIPLIER_0 0xD2511F53U
#define TG_PHILOX_MULTIPLIER_1 0xCD9E8D57U
#define TG_PHILOX_KEY_STEP_0 0x9E3779B9U
#define TG_PHILOX_KEY_STEP_1 0xBB67AE85U
enum { TG_PHILOX_ROUNDS = 10 };

typedef struct tg_philox_block {
    uint32_t word[4];
} tg_philox_block;

/* The counter's words are `position` then `stream`, low halves first. */
tg_philox_block tg_philox(uint64_t key, uint64_t stream, uint64_t position);

/* Draws one stream in order: `tg_random random = {.key = seed, .stream = purpose};`. */
typedef struct tg_random {
    uint64_t key, stream;
    uint64_t drawn;
    tg_philox_block block;
} tg_random;

uint32_t tg_random_bits(tg_random *random);
/* In [0, bound), for a positive bound. */
int64_t tg_random_below(tg_random *random, int64_t bound);
/* In [0, 1). */
float tg_random_uniform(tg_random *random);
float tg_random_normal(tg_random *random);

#endif
