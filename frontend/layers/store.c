/* Writing a tree to bytes or a file. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/checksum.h"
#include "base/file.h"
#include "frontend/layers/stored.h"
#include "io/tensors/arrays.h"
#include "tegula/layer_tree.h"

const char *const tg_stored_parts[TG_LAYER_PART_COUNT] = {
    [TG_LAYER_DIM] = "dims", [TG_LAYER_PARAM] = "params", [TG_LAYER_ATTR] = "attrs", [TG_LAYER_REF] = "refs"};
const char *const tg_stored_kinds[TG_ATTRIBUTE_POINTER] = {"integer",  "real",  "text",
                                                           "integers", "reals", "array"};

static void add_bytes(tg_stored_checksum *checksum, const void *bytes, size_t size) {
    checksum->value = tg_crc32(checksum->value, bytes, (int64_t)size);
    for (int digit = 0; digit < 8; digit++)
        checksum->text[digit] = "0123456789abcdef"[checksum->value >> (28 - 4 * digit) & 15];
}

tg_stored_checksum tg_stored_checksum_begin(const char *description) {
    tg_stored_checksum checksum = {0};
    add_bytes(&checksum, description, strlen(description));
    return checksum;
}

void tg_stored_checksum_add(tg_stored_checksum *checksum, const tg_array *array) {
    const char *type = tg_dtype_name(array->type);
    add_bytes(checksum, type, strlen(type));
    add_bytes(checksum, array->shape.size, (size_t)array->shape.rank * sizeof(int64_t));
    add_bytes(checksum, array->data, (size_t)tg_shape_bytes(&array->shape, array->type));
}

typedef struct storing {
    tg_tree tree;
    tg_heap heap;
    TG_LIST(tg_array) arrays;
    json_t *layers;
    char *description;
} storing;

/* jansson does not say which it was. */
static tg_status check_json(bool succeeded) {
    return succeeded ? TG_OK : tg_fail(TG_INVALID, "a name is not UTF-8 text, or memory ran out");
}

static tg_status add_array(storing *job, const char *name, tg_array array) {
    array.name = name;
    return name ? TG_PUSH(job->arrays, array) : TG_NO_MEMORY;
}

static json_t *describe_entry(const storing *job, int32_t index, int part, const tg_entry *entry) {
    if (!entry->is_set) return json_null();
    if (part == TG_LAYER_DIM) return json_integer(entry->dim);
    if (part == TG_LAYER_PARAM) return json_true();
    if (part == TG_LAYER_ATTR) return json_string(tg_stored_kinds[entry->attribute.kind]);
    int32_t target = tg_tree_find(&job->tree, entry->target->id);
    return tg_stored_ref_is_valid(&job->tree, index, target) ? json_integer(target) : json_null();
}

static tg_status describe_part(storing *job, int32_t index, int part, json_t *description) {
    const tg_layer *layer = tg_tree_layer(&job->tree, index);
    json_t *entries = json_object();
    TG_TRY(check_json(json_object_set_new(description, tg_stored_parts[part], entries) == 0));
    for (int32_t i = 0; i < layer->parts[part].count; i++) {
        const tg_entry *entry = layer->parts[part].items[i];
        TG_TRY(check_json(
            json_object_set_new(entries, entry->name, describe_entry(job, index, part, entry)) == 0));
        if (!entry->value.data) continue;
        const char *name =
            tg_heap_format(&job->heap, TG_STORED_ARRAY_NAME, index, tg_stored_parts[part], entry->name);
        TG_TRY(add_array(job, name, entry->value));
    }
    return TG_OK;
}

static tg_status add_shim(storing *job, int32_t index, int32_t number) {
    const tg_shim *shim = tg_layer_shim(tg_tree_layer(&job->tree, index), number);
    const void *bytes = NULL;
    size_t size = 0;
    TG_TRY(TG_CALL_BACK(shim->to_bytes(shim->context.pointer, &bytes, &size)));
    tg_array array = {NULL, TG_U8, TG_SHAPE((int64_t)size), (void *)bytes};
    TG_TRY(tg_array_check_given(&array, true));
    array.data = tg_heap_copy(&job->heap, bytes, size);
    if (!array.data) return TG_NO_MEMORY;
    return add_array(job, tg_heap_format(&job->heap, TG_STORED_SHIM_NAME, index, number), array);
}

static tg_status describe_layer(storing *job, int32_t index) {
    const tg_layer *layer = tg_tree_layer(&job->tree, index);
    json_t *description =
        json_pack("{s:s, s:s, s:s?, s:[], s:i}", "kind", layer->kind->name, "name", layer->name, "label",
                  layer->label, "children", "shims", layer->shims.count);
    TG_TRY(check_json(json_array_append_new(job->layers, description) == 0));
    for (int32_t i = 0; i < layer->children.count; i++) {
        json_t *child = json_integer(tg_tree_find(&job->tree, layer->children.items[i]->id));
        TG_TRY(check_json(json_array_append_new(json_object_get(description, "children"), child) == 0));
    }
    for (int part = 0; part < TG_LAYER_PART_COUNT; part++)
        if (tg_stored_parts[part]) TG_TRY(describe_part(job, index, part, description));
    for (int32_t i = 0; i < layer->shims.count; i++)
        TG_TRY(tg_explain(add_shim(job, index, i), "shim %d", i));
    return TG_OK;
}

static tg_status write_tree(storing *job, FILE *file) {
    job->layers = json_array();
    for (int32_t i = 0; i < job->tree.nodes.count; i++)
        TG_TRY(tg_explain(describe_layer(job, i), "storing layer '%s'", tg_tree_layer(&job->tree, i)->name));
    job->description = json_dumps(job->layers, JSON_COMPACT);
    if (!job->description) return tg_fail_no_memory();
    tg_stored_checksum checksum = tg_stored_checksum_begin(job->description);
    for (int32_t i = 0; i < job->arrays.count; i++) tg_stored_checksum_add(&checksum, &job->arrays.items[i]);
    const tg_metadata metadata[] = {{"format", TG_STORED_FORMAT},
                                    {"version", TG_STORED_VERSION},
                                    {"crc32", checksum.text},
                                    {"layers", job->description}};
    return tg_safetensors_write(
        file, &(tg_array_list){job->arrays.items, job->arrays.count, metadata, TG_COUNT_OF(metadata)});
}

static tg_status write_file(FILE *file, void *root) {
    storing job = {0};
    tg_status status = tg_tree_list(root, TG_FOLLOW_CHILDREN, &job.tree);
    if (status == TG_OK) status = write_tree(&job, file);
    free(job.description);
    json_decref(job.layers);
    tg_free(job.arrays.items);
    tg_heap_release(&job.heap);
    tg_tree_release(&job.tree);
    return status;
}

tg_status tg_layer_save(tg_layer *root, const char *path) {
    TG_TRY(tg_layer_status(root));
    return path ? tg_file_replace(path, write_file, root) : tg_fail(TG_INVALID, "the path is NULL");
}

tg_status tg_layer_to_bytes(tg_layer *root, tg_array *out_bytes) {
    char *bytes = NULL;
    size_t size = 0;
    tg_status status = tg_file_write_to_memory(write_file, root, &bytes, &size);
    if (status == TG_OK)
        status = tg_array_create(&(tg_array){NULL, TG_U8, TG_SHAPE((int64_t)size), bytes}, out_bytes);
    free(bytes);
    return status;
}
