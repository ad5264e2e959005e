/* A layer's life, names, children and shims. */
#include "frontend/layers/layer.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/sized.h"
#include "frontend/layers/tree.h"
#include "tegula/layer_kinds.h"

/* A combinator's name is cut here. Otherwise it could double with every level of a tree. */
enum { LONGEST_JOINED_NAME = 1000 };
enum { MAX_DEPTH = 500, MAX_USES = 200000 };

static _Atomic int64_t last_id;
static _Atomic int64_t last_edit;

static const tg_layer failed_layers[] = {
    {.status = TG_INVALID},   {.status = TG_UNSUPPORTED}, {.status = TG_DOES_NOT_FIT},
    {.status = TG_NO_MEMORY}, {.status = TG_IO_ERROR},    {.status = TG_FAILED},
};

tg_layer *tg_layer_failed(tg_status status) {
    int i = 0;
    while (i < TG_COUNT_OF(failed_layers) - 1 && failed_layers[i].status != status) i++;
    return (tg_layer *)&failed_layers[i];
}

tg_status tg_layer_status(const tg_layer *layer) {
    return layer ? layer->status : tg_fail(TG_INVALID, "the layer is NULL");
}

tg_layer *tg_layer_unless(tg_layer *layer, tg_status status) {
    if (status == TG_OK) return layer;
    tg_layer_release(layer);
    return tg_layer_failed(status);
}

void tg_layer_touch(tg_layer *layer) {
    layer->edited = atomic_fetch_add(&last_edit, 1) + 1;
}

tg_status tg_layer_check_nesting(int32_t depth, int32_t uses) {
    if (depth > MAX_DEPTH)
        return tg_fail(TG_UNSUPPORTED, "layers are nested more than %d deep; put them in one chain",
                       MAX_DEPTH);
    if (uses > MAX_USES) return tg_fail(TG_UNSUPPORTED, "the tree uses more than %d layers", MAX_USES);
    return TG_OK;
}

tg_layer *tg_layer_new(const tg_layer_kind *kind, const char *name) {
    tg_layer *layer = TG_NEW(tg_layer, 1);
    if (!layer) return tg_layer_failed(TG_NO_MEMORY);
    atomic_init(&layer->references, 1);
    layer->id = atomic_fetch_add(&last_id, 1) + 1;
    layer->seed = (uint64_t)layer->id;
    layer->kind = kind;
    return tg_layer_unless(layer, tg_layer_set_name(layer, name));
}

tg_layer *tg_layer_retain(tg_layer *layer) {
    if (layer && layer->status == TG_OK) atomic_fetch_add(&layer->references, 1);
    return layer;
}

static void drop(tg_layer *layer, tg_layer **to_free) {
    if (!layer || layer->status != TG_OK || atomic_fetch_sub(&layer->references, 1) > 1) return;
    layer->next_to_free = *to_free;
    *to_free = layer;
}

static void free_layer(tg_layer *layer, tg_layer **to_free) {
    if (layer->executor) layer->destroy_executor(layer->executor);
    for (int i = 0; i < TG_COUNT_OF(layer->models); i++) tg_model_destroy(layer->models[i]);
    tg_context_release(&layer->context);
    for (int32_t i = 0; i < layer->children.count; i++) drop(layer->children.items[i], to_free);
    for (int part = 0; part < TG_LAYER_PART_COUNT; part++) {
        for (int32_t i = 0; i < layer->parts[part].count; i++) {
            tg_entry *entry = layer->parts[part].items[i];
            if (entry->target != layer) drop(entry->target, to_free);
            if (!entry->is_lent) tg_array_release(&entry->value);
            tg_variable_release(entry->variable);
        }
    }
    tg_heap_release(&layer->heap);
    for (int32_t i = 0; i < layer->shims.count; i++) tg_context_release(&layer->shims.items[i].context);
    tg_free(layer->shims.items);
    tg_free(layer->children.items);
    tg_free(layer->name);
    tg_free(layer->label);
    tg_free(layer);
}

/* A list takes the place of recursion, so that a tree of any depth can be freed. */
void tg_layer_release(tg_layer *layer) {
    tg_layer *to_free = NULL;
    drop(layer, &to_free);
    while (to_free) {
        tg_layer *first = to_free;
        to_free = first->next_to_free;
        free_layer(first, &to_free);
    }
}

int64_t tg_layer_id(const tg_layer *layer) {
    return layer ? layer->id : 0;
}

const char *tg_layer_name(const tg_layer *layer) {
    return layer ? layer->name : NULL;
}

const char *tg_layer_label(const tg_layer *layer) {
    return layer ? layer->label : NULL;
}

static tg_status set_text(tg_layer *layer, char **field, const char *text) {
    char *copy = text ? tg_strdup(text) : NULL;
    if (text && !copy) return TG_NO_MEMORY;
    tg_free(*field);
    *field = copy;
    tg_layer_touch(layer);
    return TG_OK;
}

tg_status tg_layer_set_name(tg_layer *layer, const char *name) {
    TG_TRY(tg_layer_status(layer));
    if (!name) return tg_fail(TG_INVALID, "a layer needs a name");
    return set_text(layer, &layer->name, name);
}

tg_layer *tg_layer_labelled(const char *label, tg_layer *layer) {
    tg_status status = tg_layer_status(layer);
    return tg_layer_unless(layer, status == TG_OK ? set_text(layer, &layer->label, label) : status);
}

tg_layer *tg_layer_named_after_children(tg_layer *layer, const char *before, const char *between,
                                        const char *after) {
    if (layer->children.count == 0) return layer;
    char name[LONGEST_JOINED_NAME];
    size_t length = 0;
    for (int32_t i = 0; i < layer->children.count && length < sizeof name; i++)
        length +=
            (size_t)snprintf(name + length, sizeof name - length, "%s%s%s", i ? between : before,
                             layer->children.items[i]->name, i + 1 < layer->children.count ? "" : after);
    if (length >= sizeof name) {
        size_t end = sizeof name - sizeof "...";
        while (end > 0 && (name[end] & 0xC0) == 0x80) end--; /* not inside a UTF-8 character */
        memcpy(name + end, "...", sizeof "...");
    }
    return tg_layer_unless(layer, tg_layer_set_name(layer, name));
}

tg_layer *tg_layer_with_dim(tg_layer *layer, const char *name, int64_t size) {
    layer = tg_layer_unless(layer, tg_layer_declare(layer, TG_LAYER_DIM, name));
    return size == TG_INFER ? layer : tg_layer_unless(layer, tg_layer_set_dim(layer, name, size, false));
}

tg_layer *tg_layer_with_param(tg_layer *layer, const char *name) {
    return tg_layer_unless(layer, tg_layer_declare(layer, TG_LAYER_PARAM, name));
}

tg_layer *tg_layer_with_attr(tg_layer *layer, tg_attribute attribute) {
    return tg_layer_unless(layer, tg_layer_set_attr(layer, &attribute));
}

tg_layer *tg_layer_with_children(tg_layer *layer, tg_layer *const *children, int32_t count) {
    if (count < 0 || (count > 0 && !children))
        return tg_layer_unless(layer,
                               tg_fail(TG_INVALID, "the list of children is NULL or of negative length"));
    tg_status status = layer->status;
    for (int32_t i = 0; i < count; i++) {
        if (status == TG_OK) status = tg_layer_status(children[i]);
        if (status == TG_OK) status = TG_PUSH(layer->children, children[i]);
        if (status != TG_OK) tg_layer_release(children[i]);
    }
    return tg_layer_unless(layer, status);
}

int32_t tg_layer_child_count(const tg_layer *layer) {
    return layer ? layer->children.count : 0;
}

tg_layer *tg_layer_child(const tg_layer *layer, int32_t index) {
    return index >= 0 && index < tg_layer_child_count(layer) ? layer->children.items[index] : NULL;
}

static tg_status check_place(const tg_layer *layer, int32_t index, int32_t last) {
    if (index >= 0 && index <= last) return TG_OK;
    return tg_fail(TG_INVALID, "layer '%s' has %" PRId32 " children, so %" PRId32 " is no place among them",
                   layer->name, layer->children.count, index);
}

tg_status tg_layer_check_no_cycle(const tg_layer *layer, tg_layer *child) {
    bool makes_cycle = false;
    TG_TRY(tg_layer_reaches(child, layer, TG_FOLLOW_REFS, &makes_cycle));
    return makes_cycle ? tg_fail(TG_INVALID, "layer '%s' would contain itself", layer->name) : TG_OK;
}

static tg_status insert_child(tg_layer *layer, int32_t index, tg_layer *child) {
    TG_TRY(tg_layer_status(layer));
    TG_TRY(check_place(layer, index, layer->children.count));
    TG_TRY(tg_layer_check_no_cycle(layer, child));
    TG_TRY(TG_PUSH(layer->children, child));
    tg_layer **children = layer->children.items;
    for (int32_t i = layer->children.count - 1; i > index; i--) children[i] = children[i - 1];
    children[index] = child;
    tg_layer_touch(layer);
    return TG_OK;
}

tg_status tg_layer_insert_child(tg_layer *layer, int32_t index, tg_layer *child) {
    tg_status status = insert_child(layer, index, child);
    if (status != TG_OK) tg_layer_release(child);
    return status;
}

tg_status tg_layer_remove_child(tg_layer *layer, int32_t index) {
    TG_TRY(tg_layer_status(layer));
    TG_TRY(check_place(layer, index, layer->children.count - 1));
    tg_layer **children = layer->children.items;
    tg_layer *child = children[index];
    layer->children.count--;
    for (int32_t i = index; i < layer->children.count; i++) children[i] = children[i + 1];
    tg_layer_touch(layer);
    tg_layer_release(child);
    return TG_OK;
}

/* A stand-in holds the new children until they have been checked, and then the old ones. */
tg_status tg_layer_set_children(tg_layer *layer, tg_layer *const *children, int32_t count) {
    tg_layer *stand_in = tg_layer_chain(children, count);
    tg_status status = tg_layer_status(layer);
    if (status == TG_OK) status = tg_layer_check_no_cycle(layer, stand_in);
    if (status == TG_OK) {
        tg_swap_bytes(&layer->children, &stand_in->children, sizeof layer->children);
        tg_layer_touch(layer);
    }
    tg_layer_release(stand_in);
    return status;
}

tg_status tg_context_copy(const tg_context *context, tg_context *out_copy) {
    tg_context copy = *context;
    if (context->copy)
        TG_TRY(TG_CALL_BACK(context->copy(context->pointer, &copy.pointer)));
    else if (context->release)
        return tg_fail(TG_INVALID, "its context has a release function, so it needs a copy function too");
    *out_copy = copy;
    return TG_OK;
}

void tg_context_release(const tg_context *context) {
    if (context->release) context->release(context->pointer);
}

int32_t tg_layer_shim_count(const tg_layer *layer) {
    return layer ? layer->shims.count : 0;
}

const tg_shim *tg_layer_shim(const tg_layer *layer, int32_t index) {
    return index >= 0 && index < tg_layer_shim_count(layer) ? &layer->shims.items[index] : NULL;
}

tg_status tg_layer_add_shim(tg_layer *layer, const tg_shim *shim) {
    tg_shim own = TG_SHIM_INIT;
    TG_TRY(tg_sized_read(shim, &own, "TG_SHIM_INIT"));
    tg_status status = tg_layer_status(layer);
    if (status == TG_OK && (!own.to_bytes || !own.from_bytes))
        status = tg_fail(TG_INVALID, "a shim needs both to_bytes and from_bytes");
    if (status == TG_OK) status = TG_PUSH(layer->shims, own);
    if (status != TG_OK) tg_context_release(&own.context);
    return status;
}
