/* Data files spelled out byte by byte from their formats' descriptions, in a scratch folder. */
#ifndef TG_TESTS_FORMATS_SAMPLES_H
#define TG_TESTS_FORMATS_SAMPLES_H

#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "tests/support/check.h"
#include "tests/support/scratch.h"

typedef struct sample {
    uint8_t bytes[4096];
    size_t size;
} sample;

static inline void append(sample *file, const void *bytes, size_t size) {
    assert_true(file->size + size <= sizeof file->bytes);
    memcpy(file->bytes + file->size, bytes, size);
    file->size += size;
}

/* A string literal, which may hold zeros. */
#define BYTES(literal) literal, sizeof(literal) - 1

static inline sample raw(const void *bytes, size_t size) {
    sample file = {.size = 0};
    append(&file, bytes, size);
    return file;
}

static inline sample npy(int version, const char *header, const void *data, size_t size) {
    sample file = raw(BYTES("\x93NUMPY"));
    uint32_t length = (uint32_t)strlen(header);
    append(&file, (uint8_t[]){(uint8_t)version, 0}, 2);
    append(&file, &length, version == 1 ? 2 : 4);
    append(&file, header, length);
    append(&file, data, size);
    return file;
}

static inline sample safetensors(const char *header, const void *data, size_t size) {
    uint64_t length = strlen(header);
    sample file = raw(&length, sizeof length);
    append(&file, header, length);
    append(&file, data, size);
    return file;
}

/* Each returns `path`. */
static inline const char *put(const char *path, sample file) {
    unlink(path);
    FILE *stream = fopen(path, "wb");
    assert_non_null(stream);
    assert_int_equal(fwrite(file.bytes, 1, file.size, stream), file.size);
    assert_int_equal(fclose(stream), 0);
    return path;
}

static inline const char *put_gzipped(const char *path, sample file) {
    unlink(path);
    gzFile stream = gzopen(path, "wb");
    assert_non_null(stream);
    assert_int_equal(gzwrite(stream, file.bytes, (unsigned)file.size), file.size);
    assert_int_equal(gzclose(stream), Z_OK);
    return path;
}

static inline sample get(const char *path) {
    sample file;
    FILE *stream = fopen(path, "rb");
    assert_non_null(stream);
    file.size = fread(file.bytes, 1, sizeof file.bytes, stream);
    fclose(stream);
    return file;
}

#endif
