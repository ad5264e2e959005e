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
    char *description;
    json_t *first_layers; /* by their descriptions' texts */
    tg_stored_checksum checksum;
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

static tg_status print_description(storing *job, int32_t index, const json_t *description, FILE *text) {
    char *own = json_dumps(description, JSON_COMPACT);
    const json_t *first = own ? json_object_get(job->first_layers, own) : NULL;
    bool is_kept =
        first || (own && json_object_set_new_nocheck(job->first_layers, own, json_integer(index)) == 0);
    if (first)
        fprintf(text, "%lld", json_integer_value(first));
    else if (is_kept)
        fputs(own, text);
    free(own);
    return is_kept ? TG_OK : tg_fail_no_memory();
}

static tg_status describe_layer(storing *job, int32_t index, FILE *text) {
    const tg_layer *layer = tg_tree_layer(&job->tree, index);
    json_auto_t *description =
        json_pack("{s:s, s:s, s:s?, s:[], s:i}", "kind", layer->kind->name, "name", layer->name, "label",
                  layer->label, "children", "shims", layer->shims.count);
    TG_TRY(check_json(description != NULL));
    for (int32_t i = 0; i < layer->children.count; i++) {
        json_t *child = json_integer(tg_tree_find(&job->tree, layer->children.items[i]->id));
        TG_TRY(check_json(json_array_append_new(json_object_get(description, "children"), child) == 0));
    }
    for (int part = 0; part < TG_LAYER_PART_COUNT; part++)
        if (tg_stored_parts[part]) TG_TRY(describe_part(job, index, part, description));
    for (int32_t i = 0; i < layer->shims.count; i++)
        TG_TRY(tg_explain(add_shim(job, index, i), "shim %d", i));
    return print_description(job, index, description, text);
}

static tg_status describe_layers(FILE *text, void *context) {
    storing *job = context;
    for (int32_t i = 0; i < job->tree.nodes.count; i++) {
        fputc(i ? ',' : '[', text);
        TG_TRY(tg_explain(describe_layer(job, i, text), "storing layer '%s'",
                          tg_tree_layer(&job->tree, i)->name));
    }
    fputc(']', text);
    return TG_OK;
}

/* The list lasts as long as the job. */
static tg_status list_arrays(storing *job, tg_layer *root, tg_array_list *out_list) {
    TG_TRY(tg_tree_list(root, TG_FOLLOW_CHILDREN, &job->tree));
    job->first_layers = json_object();
    TG_TRY(tg_file_write_to_memory(describe_layers, job, &job->description, &(size_t){0}));
    job->checksum = tg_stored_checksum_begin(job->description);
    for (int32_t i = 0; i < job->arrays.count; i++)
        tg_stored_checksum_add(&job->checksum, &job->arrays.items[i]);
    bool repeats = json_object_size(job->first_layers) < (size_t)job->tree.nodes.count;
    const tg_metadata metadata[] = {{"format", TG_STORED_FORMAT},
                                    {"version", repeats ? TG_STORED_VERSION : TG_STORED_FIRST_VERSION},
                                    {"crc32", job->checksum.text},
                                    {"layers", job->description}};
    *out_list = (tg_array_list){job->arrays.items, job->arrays.count,
                                tg_heap_copy(&job->heap, metadata, sizeof metadata), TG_COUNT_OF(metadata)};
    return out_list->metadata ? TG_OK : TG_NO_MEMORY;
}

static void end_storing(storing *job) {
    free(job->description);
    json_decref(job->first_layers);
    tg_free(job->arrays.items);
    tg_heap_release(&job->heap);
    tg_tree_release(&job->tree);
}

tg_status tg_layer_save(tg_layer *root, const char *path) {
    TG_TRY(tg_layer_status(root));
    if (!path) return tg_fail(TG_INVALID, "the path is NULL");
    TG_SCOPED(end_storing) storing job = {0};
    tg_array_list list;
    TG_TRY(list_arrays(&job, root, &list));
    return tg_file_replace(path, tg_safetensors_write, &list);
}

tg_status tg_layer_to_bytes(tg_layer *root, tg_array *out_bytes) {
    TG_TRY(tg_layer_status(root));
    TG_REQUIRE(out_bytes);
    TG_SCOPED(end_storing) storing job = {0};
    tg_array_list list;
    TG_TRY(list_arrays(&job, root, &list));
    return tg_safetensors_to_bytes(&list, out_bytes);
}
