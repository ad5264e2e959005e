/* Safetensors: the length of a JSON header, the header, and the tensors' little-endian elements. */
#include "base/number.h"
#include "io/tensors/arrays.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/hash_index.h"
#include "base/shape.h"
#include "base/size.h"
#include "io/tensors/json_cursor.h"

#define METADATA_KEY "__metadata__"

/* The longest header has room for about 70,000 tensors. Parsed JSON can take 100 times its length. */
enum { LONGEST_HEADER = 8 << 20, WIDEST_ELEMENT = 8 };

static const char *const type_names[TG_DTYPE_COUNT] = {
    [TG_F32] = "F32", [TG_F16] = "F16",   [TG_BF16] = "BF16", [TG_I32] = "I32", [TG_I64] = "I64",
    [TG_U8] = "U8",   [TG_BOOL] = "BOOL", [TG_F64] = "F64",   [TG_I8] = "I8",   [TG_I16] = "I16",
    [TG_U16] = "U16", [TG_U32] = "U32",   [TG_U64] = "U64",
};

/* A member of the header. Its type is TG_DTYPE_COUNT if it is the metadata, or a tensor that is left out. */
typedef struct member {
    tg_array array;
    int64_t offsets[2];
} member;

typedef struct header {
    tg_contents *contents;
    tg_heap texts;
    tg_json_cursor cursor;
    TG_LIST(member) members;
    tg_hash_index by_name;
    int64_t data_bytes;
} header;

static void release_header(header *self) {
    tg_heap_release(&self->texts);
    tg_hash_index_release(&self->by_name);
    tg_free(self->members.items);
}

/* A tensor's, while it is read. The counts start as -1. */
typedef struct description {
    tg_json_cursor *cursor;
    member *tensor;
    const char *type_name;
    int32_t offset_count;
} description;

static tg_status read_field(void *context, const char *key) {
    description *found = context;
    tg_shape *shape = &found->tensor->array.shape;
    const bool is_type = strcmp(key, "dtype") == 0;
    const bool is_shape = strcmp(key, "shape") == 0;
    const bool is_offsets = strcmp(key, "data_offsets") == 0;
    if ((is_type && found->type_name) || (is_shape && shape->rank >= 0) ||
        (is_offsets && found->offset_count >= 0))
        return tg_fail(TG_INVALID, "it is given twice");
    if (is_type) return tg_json_next_text(found->cursor, &found->type_name);
    if (is_shape) return tg_json_next_integers(found->cursor, shape->size, TG_MAX_RANK, &shape->rank);
    if (is_offsets)
        return tg_json_next_integers(found->cursor, found->tensor->offsets, 2, &found->offset_count);
    json_auto_t *unknown = NULL;
    return tg_json_next_value(found->cursor, &unknown);
}

static tg_status read_named_field(void *context, const char *key) {
    return tg_explain(read_field(context, key), "its %s", key);
}

static tg_status read_tensor(tg_json_cursor *cursor, member *tensor) {
    tg_array *array = &tensor->array;
    description found = {cursor, tensor, .offset_count = -1};
    array->shape.rank = -1;
    TG_TRY(tg_json_next_members(cursor, read_named_field, &found));
    if (!found.type_name || array->shape.rank < 0 || found.offset_count != 2)
        return tg_fail(TG_INVALID, "the header does not give its dtype, shape and data_offsets");
    const int64_t begin = tensor->offsets[0], end = tensor->offsets[1];
    array->type = 0;
    while (array->type < TG_DTYPE_COUNT && strcmp(type_names[array->type], found.type_name) != 0)
        array->type++;
    if (array->type == TG_DTYPE_COUNT)
        return tg_fail(begin >= 0 && begin <= end && end <= TG_MAX_ELEMENTS * WIDEST_ELEMENT ? TG_UNSUPPORTED
                                                                                             : TG_INVALID,
                       "its type %s is not read; save it as F32, F16 or BF16", found.type_name);
    TG_TRY(tg_contents_check_shape(&array->shape));
    int64_t bytes = tg_shape_bytes(&array->shape, array->type);
    if (begin >= 0 && begin <= TG_MAX_ELEMENTS * WIDEST_ELEMENT && end == begin + bytes) return TG_OK;
    return tg_fail(TG_INVALID, "%s %s takes %" PRId64 " bytes, but its offsets are %" PRId64 " and %" PRId64,
                   found.type_name, tg_shape_text(&array->shape).text, bytes, begin, end);
}

static tg_status add_member(header *self, const char *name) {
    const uint64_t hash = tg_hash_text(name);
    for (int32_t cursor = 0, at; (at = tg_hash_index_next(&self->by_name, hash, &cursor)) >= 0;)
        if (strcmp(self->members.items[at].array.name, name) == 0)
            return tg_fail(TG_INVALID, "it has the name '%s' twice", name);
    TG_TRY(TG_PUSH(self->members, (member){.array = {name, TG_DTYPE_COUNT}}));
    return tg_hash_index_add(&self->by_name, hash, self->members.count - 1);
}

static tg_status read_member(void *context, const char *name) {
    header *self = context;
    TG_TRY(add_member(self, name));
    if (strcmp(name, METADATA_KEY) == 0) {
        json_auto_t *metadata = NULL;
        TG_TRY(tg_json_next_value(&self->cursor, &metadata));
        return tg_contents_take_metadata(self->contents, metadata);
    }
    member *tensor = &self->members.items[self->members.count - 1];
    tg_status status = tg_explain(read_tensor(&self->cursor, tensor), "tensor '%s'", name);
    self->data_bytes = tg_max(self->data_bytes, tensor->offsets[1]);
    return status == TG_UNSUPPORTED ? tg_contents_leave_out(self->contents, name) : status;
}

static tg_status read_members(header *self) {
    tg_status status = tg_json_next_members(&self->cursor, read_member, self);
    if (status == TG_OK && !tg_json_is_at_end(&self->cursor))
        status = tg_fail(TG_INVALID, "it goes on after its '}'");
    return status == TG_INVALID ? tg_explain(status, "its safetensors header is corrupt") : status;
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
    header found = {contents, .cursor = {(const char *)text, (const char *)text + length, &found.texts}};
    TG_TRY(read_members(&found));
    /* A stream must be told how many bytes to take before any tensor has an address. */
    const uint8_t *data = NULL;
    TG_TRY(tg_source_take(source, contents, found.data_bytes, &data));
    for (member *each = found.members.items; each != TG_END(found.members); each++) {
        if (each->array.type == TG_DTYPE_COUNT) continue;
        each->array.data = (void *)(data + each->offsets[0]);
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
