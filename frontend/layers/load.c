/* Reading a tree's state back. Everything is read into stand-in layers first, so that bad input changes
 * nothing, and then each layer trades its state with its stand-in. */
#include <inttypes.h>
#include <jansson.h>
#include <string.h>

#include "frontend/layers/stored.h"
#include "io/datasets/data_file.h"
#include "tegula/layer_tree.h"

typedef struct stand_in {
    tg_layer *layer;
    json_t *refs;
    int32_t first_shim; /* among the arrays */
} stand_in;

typedef struct loading {
    tg_contents contents;
    tg_tree tree;
    json_t *layers;
    stand_in *stand_ins;
    int32_t arrays_read;
} loading;

static tg_status corrupt(const char *what) {
    return tg_fail(TG_INVALID, "the stored tree is corrupt: %s", what);
}

static const char *metadata(const loading *job, const char *key) {
    for (int32_t i = 0; i < job->contents.metadata.count; i++)
        if (strcmp(job->contents.metadata.items[i].key, key) == 0)
            return job->contents.metadata.items[i].value;
    return "";
}

static tg_status read_description(loading *job) {
    if (strcmp(metadata(job, "format"), TG_STORED_FORMAT) != 0)
        return tg_fail(TG_INVALID, "these are plain arrays and not a tree of layers; load them into a model");
    const char *version = metadata(job, "version");
    if (strcmp(version, TG_STORED_FIRST_VERSION) != 0 && strcmp(version, TG_STORED_VERSION) != 0)
        return tg_fail(
            TG_UNSUPPORTED,
            "the tree is stored in version '%.20s' of the format, and this Tegula reads versions up to %s",
            version, TG_STORED_VERSION);
    tg_stored_checksum checksum = tg_stored_checksum_begin(metadata(job, "layers"));
    for (int32_t i = 0; i < job->contents.entries.count; i++)
        tg_stored_checksum_add(&checksum, &job->contents.entries.items[i].array);
    if (strcmp(metadata(job, "crc32"), checksum.text) != 0) return corrupt("its checksum is wrong");
    json_error_t error;
    job->layers = json_loads(metadata(job, "layers"), JSON_REJECT_DUPLICATES, &error);
    if (!job->layers) return corrupt(error.text);
    if (json_array_size(job->layers) == (size_t)job->tree.nodes.count) return TG_OK;
    return tg_fail(TG_INVALID,
                   "the stored tree has %zu layers and this one %" PRId32 "; build it the same way",
                   json_array_size(job->layers), job->tree.nodes.count);
}

static tg_status next_array(loading *job, const char *name, const tg_array **out_array) {
    if (!name) return TG_NO_MEMORY;
    if (job->arrays_read == job->contents.entries.count) return corrupt("an array is missing");
    *out_array = &job->contents.entries.items[job->arrays_read++].array;
    return strcmp((*out_array)->name, name) == 0 ? TG_OK : corrupt("an array has the wrong name");
}

static tg_status read_dim(const tg_layer *layer, tg_layer *copy, const char *name, const json_t *value) {
    if (!json_is_integer(value)) return corrupt("a dimension is not an integer");
    int64_t own = tg_layer_maybe_dim(layer, name);
    int64_t stored = json_integer_value(value);
    if (own < 0 || own == stored) return tg_layer_set_dim(copy, name, stored, false);
    return tg_fail(TG_INVALID, "its dimension '%s' is %" PRId64 ", but the stored one is %" PRId64, name, own,
                   stored);
}

static tg_status read_param(const tg_layer *layer, tg_layer *copy, const char *name, const tg_array *value) {
    const tg_array *own = tg_layer_maybe_param(layer, name);
    if (!own || tg_shape_equal(&own->shape, &value->shape)) return tg_layer_set_param(copy, name, value);
    return tg_fail(TG_INVALID, "its parameter '%s' is %s, but the stored one is %s", name,
                   tg_shape_text(&own->shape).text, tg_shape_text(&value->shape).text);
}

static tg_status read_attr(tg_layer *copy, const char *name, const char *word, const tg_array *value) {
    for (int kind = 0; word && kind < TG_COUNT_OF(tg_stored_kinds); kind++) {
        if (strcmp(word, tg_stored_kinds[kind]) != 0) continue;
        tg_attribute attribute;
        TG_TRY(tg_attribute_from_array(name, (tg_attribute_kind)kind, value, &attribute));
        return tg_layer_set_attr(copy, &attribute);
    }
    return corrupt("an attribute is of no known kind");
}

static tg_status read_entry(loading *job, int32_t index, int part, const char *name, const json_t *value) {
    const tg_layer *layer = tg_tree_layer(&job->tree, index);
    tg_layer *copy = job->stand_ins[index].layer;
    TG_TRY(tg_layer_declare(copy, (tg_layer_part)part, name));
    if (json_is_null(value)) return TG_OK;
    if (part == TG_LAYER_DIM) return read_dim(layer, copy, name, value);
    if (part == TG_LAYER_REF)
        return json_is_integer(value) && tg_stored_ref_is_valid(&job->tree, index, json_integer_value(value))
                   ? TG_OK
                   : corrupt("a reference leads out of its tree");
    const tg_array *array = NULL;
    TG_TRY(next_array(
        job, tg_heap_format(&job->contents.heap, TG_STORED_ARRAY_NAME, index, tg_stored_parts[part], name),
        &array));
    return part == TG_LAYER_PARAM ? read_param(layer, copy, name, array)
                                  : read_attr(copy, name, json_string_value(value), array);
}

static tg_status check_children(const loading *job, const tg_layer *layer, const json_t *children) {
    bool is_same = json_array_size(children) == (size_t)layer->children.count;
    for (int32_t i = 0; is_same && i < layer->children.count; i++)
        is_same = json_integer_value(json_array_get(children, (size_t)i)) ==
                  tg_tree_find(&job->tree, layer->children.items[i]->id);
    return is_same ? TG_OK
                   : tg_fail(TG_INVALID, "the stored layer has other children; build the tree the same way");
}

static tg_status read_layer(loading *job, int32_t index) {
    const tg_layer *layer = tg_tree_layer(&job->tree, index);
    json_t *description = json_array_get(job->layers, (size_t)index);
    if (json_is_integer(description))
        description = json_array_get(job->layers, (size_t)json_integer_value(description));
    const char *kind = NULL;
    const char *name = NULL;
    json_t *label = NULL;
    json_t *children = NULL;
    json_int_t shim_count = 0;
    if (json_unpack(description, "{s:s, s:s, s:o, s:o, s:I}", "kind", &kind, "name", &name, "label", &label,
                    "children", &children, "shims", &shim_count) != 0)
        return corrupt("a layer's description is incomplete");
    /* A combinator's name tells only what its children were when it was made. */
    if (strcmp(kind, layer->kind->name) != 0 ||
        (layer->children.count == 0 && !layer->kind->only_combines && strcmp(name, layer->name) != 0))
        return tg_fail(TG_INVALID, "the stored layer is '%s', of the kind %s; build the tree the same way",
                       name, kind);
    TG_TRY(check_children(job, layer, children));
    if (shim_count != layer->shims.count)
        return tg_fail(TG_INVALID, "it has %" PRId32 " shims, but the stored layer has %lld",
                       layer->shims.count, shim_count);

    stand_in *copy = &job->stand_ins[index];
    copy->layer = tg_layer_labelled(json_string_value(label), tg_layer_new(layer->kind, name));
    TG_TRY(copy->layer->status);
    for (int part = 0; part < TG_LAYER_PART_COUNT; part++) {
        json_t *entries = tg_stored_parts[part] ? json_object_get(description, tg_stored_parts[part]) : NULL;
        const char *key = NULL;
        json_t *value = NULL;
        json_object_foreach(entries, key, value) TG_TRY(read_entry(job, index, part, key, value));
    }
    copy->refs = json_object_get(description, tg_stored_parts[TG_LAYER_REF]);
    copy->first_shim = job->arrays_read;
    const tg_array *bytes = NULL;
    for (int32_t i = 0; i < layer->shims.count; i++)
        TG_TRY(next_array(job, tg_heap_format(&job->contents.heap, TG_STORED_SHIM_NAME, index, i), &bytes));
    return TG_OK;
}

static tg_status read_shims(const loading *job, int32_t index) {
    const tg_layer *layer = tg_tree_layer(&job->tree, index);
    for (int32_t i = 0; i < layer->shims.count; i++) {
        const tg_shim *shim = &layer->shims.items[i];
        const tg_array *bytes = &job->contents.entries.items[job->stand_ins[index].first_shim + i].array;
        size_t size = (size_t)tg_shape_bytes(&bytes->shape, bytes->type);
        TG_TRY(tg_explain(TG_CALL_BACK(shim->from_bytes(shim->context.pointer, bytes->data, size)),
                          "shim %d of layer '%s'", i, layer->name));
    }
    return TG_OK;
}

static void trade_state(const loading *job, int32_t index) {
    tg_layer *layer = tg_tree_layer(&job->tree, index);
    const stand_in *copy = &job->stand_ins[index];
    for (int32_t i = 0; i < layer->parts[TG_LAYER_REF].count; i++)
        tg_entry_clear(layer, layer->parts[TG_LAYER_REF].items[i]);
    for (int32_t i = 0; i < layer->parts[TG_LAYER_PARAM].count; i++) {
        tg_entry *own = layer->parts[TG_LAYER_PARAM].items[i];
        tg_entry *loaded = tg_layer_find(copy->layer, TG_LAYER_PARAM, own->name);
        if (loaded) loaded->variable = tg_variable_retain(own->variable); /* an updater's state goes on */
    }
    tg_swap_bytes(&layer->name, &copy->layer->name, sizeof layer->name);
    tg_swap_bytes(&layer->label, &copy->layer->label, sizeof layer->label);
    tg_swap_bytes(layer->parts, copy->layer->parts, sizeof layer->parts);
    tg_swap_bytes(&layer->heap, &copy->layer->heap, sizeof layer->heap);
    for (int32_t i = 0; i < layer->parts[TG_LAYER_REF].count; i++) {
        tg_entry *entry = layer->parts[TG_LAYER_REF].items[i];
        const json_t *target = json_object_get(copy->refs, entry->name);
        if (json_is_integer(target))
            tg_entry_point_at(layer, entry, tg_tree_layer(&job->tree, (int32_t)json_integer_value(target)));
    }
    tg_layer_touch(layer);
}

static tg_status read_tree(loading *job, tg_layer *root, bool only_checks) {
    TG_TRY(tg_tree_list(root, TG_FOLLOW_CHILDREN, &job->tree));
    TG_TRY(read_description(job));
    int32_t count = job->tree.nodes.count;
    job->stand_ins = TG_HEAP_NEW(&job->contents.heap, stand_in, count);
    if (!job->stand_ins) return TG_NO_MEMORY;
    for (int32_t i = 0; i < count; i++)
        TG_TRY(tg_explain(read_layer(job, i), "layer '%s'", tg_tree_layer(&job->tree, i)->name));
    if (only_checks) return TG_OK;
    for (int32_t i = 0; i < count; i++) TG_TRY(read_shims(job, i));
    for (int32_t i = 0; i < count; i++) trade_state(job, i);
    return TG_OK;
}

static void end_loading(loading *job) {
    for (int32_t i = 0; job->stand_ins && i < job->tree.nodes.count; i++)
        tg_layer_release(job->stand_ins[i].layer);
    json_decref(job->layers);
    tg_tree_release(&job->tree);
    tg_contents_release(&job->contents);
}

static tg_status read_bytes(tg_layer *root, const void *bytes, size_t size, bool only_checks) {
    TG_TRY(tg_layer_status(root));
    if (!bytes || size > INT64_MAX) return tg_fail(TG_INVALID, "the bytes are NULL or too many");
    tg_source source = tg_source_from_memory(bytes, (int64_t)size);
    if (!tg_safetensors_matches(&source)) return tg_fail(TG_INVALID, "these bytes are not a tree of layers");
    TG_SCOPED(end_loading) loading job = {.contents.origin = "bytes"};
    TG_TRY(tg_safetensors_read(&source, &job.contents));
    return read_tree(&job, root, only_checks);
}

tg_status tg_layer_from_bytes(tg_layer *root, const void *bytes, size_t size) {
    return read_bytes(root, bytes, size, false);
}

tg_status tg_layer_check_bytes(tg_layer *root, const void *bytes, size_t size) {
    return read_bytes(root, bytes, size, true);
}

tg_status tg_layer_load(tg_layer *root, const char *path) {
    TG_TRY(tg_layer_status(root));
    TG_REQUIRE(path);
    TG_SCOPED(end_loading) loading job = {0};
    TG_TRY(tg_arrays_read(path, NULL, &job.contents));
    return tg_explain(read_tree(&job, root, false), "%s", path);
}
