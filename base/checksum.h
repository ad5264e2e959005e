/* The CRC-32 of gzip and ZIP. */
#ifndef TG_BASE_CHECKSUM_H
#define TG_BASE_CHECKSUM_H

#include <libdeflate.h>
#include <stdint.h>

/* Goes on from `checksum`, which starts as 0. libdeflate multiplies without carries, which is several times
 * as fast as zlib's tables. It would start afresh at the NULL of an empty array. */
static inline uint32_t tg_crc32(uint32_t checksum, const void *bytes, int64_t count) {
    return count > 0 ? libdeflate_crc32(checksum, bytes, (size_t)count) : checksum;
}

#endif
