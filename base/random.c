#include "base/random.h"

#include <math.h>

tg_philox_block tg_philox(uint64_t key, uint64_t stream, uint64_t position) {
    tg_philox_block x = {
        {(uint32_t)position, (uint32_t)(position >> 32), (uint32_t)stream, (uint32_t)(stream >> 32)}};
    uint32_t key_0 = (uint32_t)key;
    uint32_t key_1 = (uint32_t)(key >> 32);
    for (int round = 0; round < TG_PHILOX_ROUNDS; round++) {
        uint64_t product_0 = (uint64_t)TG_PHILOX_MULTIPLIER_0 * x.word[0];
        uint64_t product_1 = (uint64_t)TG_PHILOX_MULTIPLIER_1 * x.word[2];
        x = (tg_philox_block){{(uint32_t)(product_1 >> 32) ^ x.word[1] ^ key_0, (uint32_t)product_1,
                               (uint32_t)(product_0 >> 32) ^ x.word[3] ^ key_1, (uint32_t)product_0}};
        key_0 += TG_PHILOX_KEY_STEP_0;
        key_1 += TG_PHILOX_KEY_STEP_1;
    }
    return x;
}

uint32_t tg_random_bits(tg_random *random) {
    if (random->drawn % 4 == 0) random->block = tg_philox(random->key, random->stream, random->drawn / 4);
    return random->block.word[random->drawn++ % 4];
}

int64_t tg_random_below(tg_random *random, int64_t bound) {
    uint64_t high = tg_random_bits(random);
    /* With 64 bits the bias of the remainder is below 2^-20 for any count of rows that fits a tensor. */
    return (int64_t)((high << 32 | tg_random_bits(random)) % (uint64_t)bound);
}

float tg_random_uniform(tg_random *random) {
    return (float)(tg_random_bits(random) >> 8) * 0x1p-24F;
}

float tg_random_normal(tg_random *random) {
    float radius = sqrtf(-2.0F * logf(1.0F - tg_random_uniform(random)));
    return radius * cosf(2.0F * (float)M_PI * tg_random_uniform(random));
}
