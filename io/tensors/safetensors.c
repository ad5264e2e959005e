/* Safetensors: the length of a JSON header, the header, and the tensors' little-endian elements. */
#include "base/number.h"
#include "io/tensors/arrays.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/shape.h"
#include "base/size.h"

#define METADATA_KEY "__metadata__"

/* The longest header has room for about 70,000 tensors. Parsed JSON can take 100 times its length. */
enum { LONGEST_HEADER = 8 << 20, WIDEST_ELEMENT = 8 };

static const char *const type_names[TG_DTYPE_COUNT] = {
    [TG_F32] = "F32", [TG_F16] = "F16",   [TG_BF16] = "BF16", [TG_I32] = "I32", [TG_I64] = "I64",
    [TG_U8] = "U8",   [TG_BOOL] = "BOOL", [TG_F64] = "F64",   [TG_I8] = "I8",   [TG_I16] = "I16",
    [TG_U16] = "U16", [TG_U32] = "U32",   [TG_U64] = "U64",
};

typedef struct tensor {
    tg_array array;
    int64_t begin, end;
} tensor;

static tg_status parse_shape(const json_t *sizes, tg_shape *out_shape) {
    if (!json_is_array(sizes)) return tg_fail(TG_INVALID, "its shape is not a list");
    out_shape->rank = (int32_t)json_array_size(sizes);
    for (int d = 0; d < out_shape->rank && d < TG_MAX_RANK; d++) {
        const json_t *size = json_array_get(sizes, (size_t)d);
        if (!json_is_integer(size))
            return tg_fail(TG_INVALID, "its shape holds something other than integers");
        out_shape->size[d] = json_integer_value(size);
    }
    return tg_contents_check_shape(out_shape);
}

static tg_status parse_tensor(json_t *description, tensor *out_tensor) {
    const char *type_name = NULL;
    json_t *sizes = NULL;
    json_int_t begin = 0;
    json_int_t end = 0;
    if (json_unpack(description, "{s:s, s:o, s:[II!]}", "dtype", &type_name, "shape", &sizes, "data_offsets",
                    &begin, &end) != 0)
        return tg_fail(TG_INVALID, "the header does not give its dtype, shape and data_offsets");
    *out_tensor = (tensor){.begin = begin, .end = end};
    tg_array *array = &out_tensor->array;
    while (array->type < TG_DTYPE_COUNT && strcmp(type_names[array->type], type_name) != 0) array->type++;
    if (array->type == TG_DTYPE_COUNT)
        return tg_fail(begin >= 0 && begin <= end && end <= TG_MAX_ELEMENTS * WIDEST_ELEMENT ? TG_UNSUPPORTED
                                                                                             : TG_INVALID,
                       "its type %s is not read; save it as F32, F16 or BF16", type_name);
    TG_TRY(parse_shape(sizes, &array->shape));
    int64_t bytes = tg_shape_bytes(&array->shape, array->type);
    if (begin >= 0 && begin <= TG_MAX_ELEMENTS * WIDEST_ELEMENT && end == begin + bytes) return TG_OK;
    return tg_fail(TG_INVALID,
                   "%s %s takes %" PRId64 " bytes, but its offsets are %lld and %lld; the file is corrupt",
                   type_name, tg_shape_text(&array->shape).text, bytes, begin, end);
}

/* jansson reads the header's members one at a time. A tree of them all outgrows the caches, and leaves the
 * allocator's free lists in pieces. */
typedef struct header {
    const char *rest, *end;
    json_t *names; /* the set of those so far, which owns the tensors' names */
    TG_LIST(tensor) tensors;
    int64_t data_bytes;
} header;

static void release_header(header *self) {
    json_decref(self->names);
    tg_free(self->tensors.items);
}

static tg_status refuse_header(const char *why) {
    return tg_fail(TG_INVALID, "its safetensors header is corrupt: %s", why);
}

static void skip_spaces(header *self) {
    while (self->rest < self->end && *self->rest && strchr(" \t\n\r", *self->rest)) self->rest++;
}

static bool accept_mark(header *self, char mark) {
    skip_spaces(self);
    bool is_there = self->rest < self->end && *self->rest == mark;
    self->rest += is_there;
    return is_there;
}

static tg_status read_value(header *self, json_t **out_value) {
    json_error_t error;
    *out_value = json_loadb(self->rest, (size_t)(self->end - self->rest),
                            JSON_REJECT_DUPLICATES | JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error);
    if (!*out_value) return refuse_header(error.text);
    self->rest += error.position;
    return TG_OK;
}

static tg_status read_member(header *self, tg_contents *contents) {
    json_auto_t *key = NULL;
    json_auto_t *value = NULL;
    TG_TRY(read_value(self, &key));
    const char *name = json_string_value(key);
    if (!name || !accept_mark(self, ':')) return refuse_header("a name and a colon are expected");
    if (json_object_get(self->names, name))
        return tg_explain(refuse_header("it has a duplicate name"), "tensor '%s'", name);
    if (json_object_set_nocheck(self->names, name, key) != 0) return tg_fail_no_memory();
    TG_TRY(read_value(self, &value));
    if (strcmp(name, METADATA_KEY) == 0) return tg_contents_take_metadata(contents, value);
    tensor found = {0};
    tg_status status = tg_explain(parse_tensor(value, &found), "tensor '%s'", name);
    self->data_bytes = tg_max(self->data_bytes, found.end);
    if (status == TG_UNSUPPORTED) return tg_contents_leave_out(contents, name);
    found.array.name = name;
    return status == TG_OK ? TG_PUSH(self->tensors, found) : status;
}

static tg_status read_members(header *self, tg_contents *contents) {
    if (!accept_mark(self, '{')) return refuse_header("'{' is expected");
    if (!accept_mark(self, '}')) {
        do TG_TRY(read_member(self, contents));
        while (accept_mark(self, ','));
        if (!accept_mark(self, '}')) return refuse_header("',' or '}' is expected");
    }
    skip_spaces(self);
    return self->rest == self->end ? TG_OK : refuse_header("it goes on after its '}'");
}

bool tg_safetensors_matches(const tg_source *source) {
    return memcmp(source->head + 4, "\0\0\0\0{", 5) == 0;
}

tg_status tg_safetensors_read(tg_source *source, tg_contents *contents) {
    int64_t length = 0;
    TG_TRY(tg_source_read(source, &length, sizeof length));
    if (length > LONGEST_HEADER)
        return tg_fail(TG_INVALID, "its header of %" PRId64 " bytes is past the limit of %d", length,
                       LONGEST_HEADER);
    const uint8_t *text = NULL;
    TG_TRY(tg_source_take(source, contents, length, &text));
    TG_SCOPED(release_header)
    header found = {(const char *)text, (const char *)text + length, .names = json_object()};
    TG_TRY(read_members(&found, contents));
    /* A stream must be told how many bytes to take before any tensor has an address. */
    const uint8_t *data = NULL;
    TG_TRY(tg_source_take(source, contents, found.data_bytes, &data));
    for (tensor *each = found.tensors.items; each != TG_END(found.tensors); each++) {
        each->array.data = (void *)(data + each->begin);
        TG_TRY(tg_contents_add(contents, &each->array));
    }
    return tg_source_expect_end(source);
}

/* Only texts go through jansson, since a tree of values for each tensor takes longer than writing a small
 * one. `names` is the set of those so far. */
static tg_status print_tensor(const tg_array *array, int64_t begin, int64_t end, json_t *names, FILE *text) {
    if (json_object_get(names, array->name))
        return tg_fail(TG_INVALID, "two arrays are called '%s'", array->name);
    if (strcmp(array->name, METADATA_KEY) == 0)
        return tg_fail(TG_INVALID, "the name " METADATA_KEY " is reserved");
    json_auto_t *name = json_string(array->name);
    if (!name) return tg_fail(TG_INVALID, "the name '%s' is not UTF-8 text", array->name);
    if (json_object_set_new_nocheck(names, array->name, json_true()) != 0 ||
        json_dumpf(name, text, JSON_ENCODE_ANY) != 0)
        return tg_fail_no_memory();
    fprintf(text, ":{\"dtype\":\"%s\",\"shape\":[", type_names[array->type]);
    for (int d = 0; d < array->shape.rank; d++)
        fprintf(text, "%s%" PRId64, d ? "," : "", array->shape.size[d]);
    fprintf(text, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", begin, end);
    return TG_OK;
}

static tg_status print_metadata(const tg_array_list *list, FILE *text) {
    json_auto_t *root = json_object();
    TG_TRY(tg_array_list_describe_metadata(list, METADATA_KEY, root));
    return json_dumpf(root, text, JSON_COMPACT | JSON_EMBED) == 0 ? TG_OK : tg_fail_no_memory();
}

/* The format allows no gaps, so wider elements are stored first, which leaves every tensor aligned. */
static tg_status print_header(FILE *text, void *context) {
    const tg_array_list *list = context;
    int64_t next[WIDEST_ELEMENT + 1] = {0}; /* the offset of the next tensor of each width */
    for (int32_t i = 0; i < list->array_count; i++)
        for (size_t narrower = 1; narrower < tg_dtype_bytes(list->arrays[i].type); narrower++)
            next[narrower] += tg_shape_bytes(&list->arrays[i].shape, list->arrays[i].type);
    fputc('{', text);
    TG_TRY(print_metadata(list, text));
    json_auto_t *names = json_object();
    for (int32_t i = 0; i < list->array_count; i++) {
        const tg_array *array = &list->arrays[i];
        int64_t *offset = &next[tg_dtype_bytes(array->type)];
        int64_t begin = *offset;
        *offset += tg_shape_bytes(&array->shape, array->type);
        if (i > 0 || list->metadata_count) fputc(',', text);
        TG_TRY(print_tensor(array, begin, *offset, names, text));
    }
    fputc('}', text);
    return TG_OK;
}

/* Puts the length before the text, and spaces after it. */
static tg_status frame_header(const char *text, size_t text_bytes, char **out_bytes, int64_t *out_size) {
    int64_t length = tg_round_up((int64_t)text_bytes, WIDEST_ELEMENT);
    if (length > LONGEST_HEADER)
        return tg_fail(TG_INVALID, "the names and metadata take %" PRId64 " bytes, past the limit of %d",
                       length, LONGEST_HEADER);
    *out_size = (int64_t)sizeof length + length;
    char *bytes = tg_alloc((size_t)*out_size, 1);
    if (!bytes) return TG_NO_MEMORY;
    memset(bytes, ' ', (size_t)*out_size);
    memcpy(bytes, &length, sizeof length);
    memcpy(bytes + sizeof length, text, text_bytes);
    *out_bytes = bytes;
    return TG_OK;
}

tg_status tg_safetensors_make_header(const tg_array_list *list, char **out_bytes, int64_t *out_size) {
    char *text = NULL;
    size_t text_bytes = 0;
    tg_status status = tg_file_write_to_memory(print_header, (void *)list, &text, &text_bytes);
    if (status == TG_OK) status = frame_header(text, text_bytes, out_bytes, out_size);
    free(text);
    return status;
}

tg_status tg_safetensors_visit(const tg_array_list *list, tg_status (*visit)(void *context, int32_t index),
                               void *context) {
    for (size_t width = WIDEST_ELEMENT; width > 0; width /= 2)
        for (int32_t i = 0; i < list->array_count; i++)
            if (tg_dtype_bytes(list->arrays[i].type) == width) TG_TRY(visit(context, i));
    return TG_OK;
}

typedef struct list_writer {
    const tg_array_list *list;
    FILE *file;
} list_writer;

static tg_status write_elements(void *context, int32_t index) {
    const list_writer *writer = context;
    const tg_array *array = &writer->list->arrays[index];
    size_t bytes = (size_t)tg_shape_bytes(&array->shape, array->type);
    if (bytes) fwrite(array->data, 1, bytes, writer->file);
    return TG_OK;
}

tg_status tg_safetensors_write(FILE *file, void *list) {
    char *header = NULL;
    int64_t header_bytes = 0;
    TG_TRY(tg_safetensors_make_header(list, &header, &header_bytes));
    fwrite(header, 1, (size_t)header_bytes, file);
    tg_free(header);
    return tg_safetensors_visit(list, write_elements, &(list_writer){list, file});
}

typedef struct list_copier {
    const tg_array_list *list;
    char *end;
} list_copier;

static tg_status copy_elements(void *context, int32_t index) {
    list_copier *copier = context;
    const tg_array *array = &copier->list->arrays[index];
    size_t bytes = (size_t)tg_shape_bytes(&array->shape, array->type);
    if (bytes) copier->end = mempcpy(copier->end, array->data, bytes);
    return TG_OK;
}

tg_status tg_safetensors_to_bytes(const tg_array_list *list, tg_array *out_bytes) {
    TG_TEMPORARY char *header = NULL;
    int64_t header_bytes = 0;
    TG_TRY(tg_safetensors_make_header(list, &header, &header_bytes));
    int64_t size = header_bytes;
    for (int32_t i = 0; i < list->array_count; i++)
        size += tg_shape_bytes(&list->arrays[i].shape, list->arrays[i].type);
    char *bytes = tg_alloc((size_t)size, 1);
    if (!bytes) return TG_NO_MEMORY;
    *out_bytes = (tg_array){NULL, TG_U8, TG_SHAPE(size), bytes};
    return tg_safetensors_visit(list, copy_elements,
                                &(list_copier){list, mempcpy(bytes, header, (size_t)header_bytes)});
}
