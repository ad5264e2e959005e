/* Mutations of plain bytes, and of bytes inside gzip and ZIP. */
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "tests/fuzz/mutate.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

size_t pick(size_t count) {
    return (size_t)random() % count;
}

int64_t pick_integer(int64_t old) {
    uint64_t nudge = pick(3) - 1;
    uint64_t power = (1ULL << pick(64)) + nudge;
    const uint64_t choices[] = {pick(4), pick(12) - 3, (uint64_t)old + nudge, power, -power, INT64_MAX};
    return (int64_t)choices[pick(sizeof choices / sizeof *choices)];
}

bool replace_bytes(input *file, size_t at, size_t removed, const void *bytes, size_t added) {
    if (file->size - removed + added > file->capacity) return false;
    memmove(file->bytes + at + added, file->bytes + at + removed, file->size - at - removed);
    if (added) memmove(file->bytes + at, bytes, added);
    file->size = file->size - removed + added;
    return true;
}

void mutate_bytes(input *file) {
    if (file->capacity > 0) file->size = LLVMFuzzerMutate(file->bytes, file->size, file->capacity);
}

static void run_gzip(input *file, bool packs) {
    enum { GZIP_WINDOW = 16 + MAX_WBITS };
    uint8_t *result = malloc(file->capacity);
    z_stream stream = {.next_in = file->bytes,
                       .avail_in = (uInt)file->size,
                       .next_out = result,
                       .avail_out = (uInt)file->capacity};
    if ((packs ? deflateInit2(&stream, 1, Z_DEFLATED, GZIP_WINDOW, 1, Z_DEFAULT_STRATEGY)
               : inflateInit2(&stream, GZIP_WINDOW)) != Z_OK)
        abort();
    if ((packs ? deflate : inflate)(&stream, Z_FINISH) == Z_STREAM_END)
        replace_bytes(file, 0, file->size, result, stream.total_out);
    (packs ? deflateEnd : inflateEnd)(&stream);
    free(result);
}

void mutate_gzipped(input *file) {
    if (file->size > 0 && file->bytes[0] == 0x1f && pick(4)) run_gzip(file, false);
    mutate_bytes(file);
    if (pick(8) == 0) run_gzip(file, true);
}

static size_t number_at(const uint8_t *bytes, size_t width) {
    size_t number = 0;
    memcpy(&number, bytes, width);
    return number;
}

/* Only a stored member is summed before it is parsed. The offsets are those of ZIP's two kinds of header. */
static void repair_member(input *file, uint8_t *entry) {
    enum { METHOD = 10, CRC = 16, SIZE = 24, OFFSET = 42, NAME = 26, EXTRA = 28, LOCAL_BYTES = 30 };
    size_t local = number_at(entry + OFFSET, 4);
    size_t size = number_at(entry + SIZE, 4);
    if (number_at(entry + METHOD, 2) != 0 || local + LOCAL_BYTES > file->size) return;
    const uint8_t *header = file->bytes + local;
    size_t start = local + LOCAL_BYTES + number_at(header + NAME, 2) + number_at(header + EXTRA, 2);
    if (start + size > file->size) return;
    uint32_t checksum = (uint32_t)crc32_z(0, file->bytes + start, size);
    memcpy(entry + CRC, &checksum, sizeof checksum);
}

void mutate_zip(input *file) {
    enum { ENTRY_BYTES = 46 };
    if (pick(2)) file->capacity = file->size; /* growing would move every member */
    mutate_bytes(file);
    if (pick(16) == 0) return;
    for (size_t at = 0; at + ENTRY_BYTES <= file->size; at++)
        if (memcmp(file->bytes + at, "PK\x01\x02", 4) == 0) repair_member(file, file->bytes + at);
}
