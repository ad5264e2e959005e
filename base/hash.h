/* Quick hashes. They are no defence against an adversary. */
#ifndef TG_BASE_HASH_H
#define TG_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* For keys of what is remembered. It goes on from `hash`, which may start as anything. */
static inline uint64_t tg_hash_mix(uint64_t hash, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes; done += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + done, bytes - done < sizeof word ? bytes - done : sizeof word);
        hash = (hash ^ word) * UINT64_C(0x9E3779B97F4A7C15);
        hash ^= hash >> 29;
    }
    return hash;
}

/* FNV-1a. It also turns a name into a stream of random numbers, so results depend on it. */
static inline uint64_t tg_hash_text(const char *text) {
    uint64_t hash = 0xcbf29ce484222325U;
    for (; *text; text++) hash = (hash ^ (unsigned char)*text) * 0x100000001b3U;
    return hash;
}

#endif
