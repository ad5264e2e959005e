/* Mutations that know the formats. Changing bytes alone seldom gets past a length, a checksum or a parser
 * that libFuzzer cannot see into. These leave whole files, so a finding can be given to the product as it is.
 */
#ifndef TESTS_FUZZ_MUTATE_H
#define TESTS_FUZZ_MUTATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct input {
    uint8_t *bytes;
    size_t size, capacity;
} input;

/* From 0 to count - 1. */
size_t pick(size_t count);
/* A small integer, or one near `old` or near a power of two. */
int64_t pick_integer(int64_t old);
/* Replaces `removed` bytes at `at`. Does nothing, and gives false, if the result would not fit. */
bool replace_bytes(input *file, size_t at, size_t removed, const void *bytes, size_t added);

void mutate_bytes(input *file);
void mutate_gzipped(input *file);
void mutate_zip(input *file);
void mutate_json(input *file);
void mutate_safetensors(input *file);
void mutate_checkpoint(input *file);
void mutate_tree(input *file);
void mutate_onnx(input *file);

#endif
