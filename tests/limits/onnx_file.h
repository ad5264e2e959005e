/* ONNX files spelled out field by field, so that they can hold what no exporter would write. */
#ifndef TG_TESTS_LIMITS_ONNX_FILE_H
#define TG_TESTS_LIMITS_ONNX_FILE_H

#include "tests/formats/samples.h"

enum { ONNX_FLOAT = 1, ONNX_INT64 = 7, GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, LENGTH_BYTES = 5 };

static inline sample varint(uint64_t value) {
    sample bytes = {.size = 0};
    for (; value > 0x7F; value >>= 7) append(&bytes, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    append(&bytes, &(uint8_t){(uint8_t)value}, 1);
    return bytes;
}

static inline sample joined(const sample *parts, size_t count) {
    sample whole = {.size = 0};
    for (size_t i = 0; i < count; i++) append(&whole, parts[i].bytes, parts[i].size);
    return whole;
}
#define JOIN(...) joined((sample[]){__VA_ARGS__}, sizeof((sample[]){__VA_ARGS__}) / sizeof(sample))

static inline sample integer(unsigned field, int64_t value) {
    return JOIN(varint(field << 3), varint((uint64_t)value));
}

static inline sample nested(unsigned field, sample contents) {
    return JOIN(varint(field << 3 | 2), varint(contents.size), contents);
}

static inline sample text(unsigned field, const char *value) {
    return nested(field, raw(value, strlen(value)));
}

/* The fields of a graph. */
#define NODE(type, output, ...) nested(GRAPH_NODE, JOIN(text(4, type), text(2, output), __VA_ARGS__))
#define OPERAND(name) text(1, name)

static inline sample window_setting(const char *name, int64_t value) {
    return nested(5, JOIN(text(1, name), integer(20, 7), integer(8, value), integer(8, value)));
}

static inline sample integers(const char *name, const int64_t *values, size_t count) {
    return nested(GRAPH_INITIALIZER, JOIN(text(8, name), integer(2, ONNX_INT64), integer(1, (int64_t)count),
                                          nested(9, raw(values, count * sizeof *values))));
}
#define INTEGERS(name, ...)                                                                                  \
    integers(name, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

/* Of one element. */
static inline sample input_x(int rank) {
    sample shape = {.size = 0};
    for (int d = 0; d < rank; d++) shape = JOIN(shape, nested(1, integer(1, 1)));
    return nested(11,
                  JOIN(text(1, "x"), nested(2, nested(1, JOIN(integer(1, ONNX_FLOAT), nested(2, shape))))));
}

static inline void put_field(FILE *file, sample field) {
    assert_int_equal(fwrite(field.bytes, 1, field.size, file), field.size);
}

/* A field too long for a sample. Its length is filled in by end_field, which takes what this gives. */
static inline long begin_field(FILE *file, unsigned field) {
    put_field(file, JOIN(varint(field << 3 | 2), raw("\0\0\0\0\0", LENGTH_BYTES)));
    return ftell(file);
}

static inline void end_field(FILE *file, long start) {
    long length = ftell(file) - start;
    fseek(file, start - LENGTH_BYTES, SEEK_SET);
    for (int i = 0; i < LENGTH_BYTES; i++)
        fputc((int)(length >> 7 * i & 0x7F) | (i + 1 < LENGTH_BYTES ? 0x80 : 0), file);
    fseek(file, 0, SEEK_END);
}

typedef struct model_file {
    FILE *file;
    long graph;
} model_file;

/* Writes m.onnx, whose output is "y". */
static inline model_file begin_model(sample fields) {
    model_file model = {.file = fopen("m.onnx", "wb")};
    assert_non_null(model.file);
    put_field(model.file, JOIN(integer(1, 8), nested(8, integer(2, 18))));
    model.graph = begin_field(model.file, 7);
    put_field(model.file, JOIN(fields, nested(12, text(1, "y"))));
    return model;
}

static inline void end_model(model_file model) {
    end_field(model.file, model.graph);
    assert_int_equal(fclose(model.file), 0);
}
#define PUT_MODEL(...) end_model(begin_model(JOIN(__VA_ARGS__)))

/* Each copy has its own number, in six digits, in place of every "######". */
static inline void put_copies(FILE *file, sample fields, int count) {
    uint8_t *places[8];
    int place_count = 0;
    uint8_t *end = fields.bytes + fields.size;
    for (uint8_t *at = fields.bytes; (at = memmem(at, (size_t)(end - at), "######", 6)); at += 6)
        places[place_count++] = at;
    for (int i = 0; i < count; i++) {
        char digits[16];
        if (place_count) snprintf(digits, sizeof digits, "%06x", i);
        for (int p = 0; p < place_count; p++) memcpy(places[p], digits, 6);
        fwrite(fields.bytes, 1, fields.size, file);
    }
}

#endif
