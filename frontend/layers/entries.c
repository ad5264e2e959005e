/* A layer's dimensions, parameters, gradients, attributes and references. */
#include <inttypes.h>
#include <string.h>

#include "base/number.h"
#include "frontend/layers/layer.h"
#include "frontend/layers/tree.h"

/* Of one part of one layer. Names are found by a linear search. */
enum { MAX_ENTRIES = 4096 };

static const char *const part_words[TG_LAYER_PART_COUNT] = {"dimension", "parameter", "gradient", "attribute",
                                                            "reference"};

int32_t tg_layer_part_count(const tg_layer *layer, tg_layer_part part) {
    return layer && (unsigned)part < TG_LAYER_PART_COUNT ? layer->parts[part].count : 0;
}

const char *tg_layer_part_name(const tg_layer *layer, tg_layer_part part, int32_t index) {
    return index >= 0 && index < tg_layer_part_count(layer, part) ? layer->parts[part].items[index]->name
                                                                  : NULL;
}

tg_entry *tg_layer_find(const tg_layer *layer, tg_layer_part part, const char *name) {
    for (int32_t i = 0; name && i < tg_layer_part_count(layer, part); i++)
        if (strcmp(layer->parts[part].items[i]->name, name) == 0) return layer->parts[part].items[i];
    return NULL;
}

static tg_entry *find_set(const tg_layer *layer, tg_layer_part part, const char *name) {
    tg_entry *entry = tg_layer_find(layer, part, name);
    return entry && entry->is_set ? entry : NULL;
}

tg_presence tg_layer_has(const tg_layer *layer, tg_layer_part part, const char *name) {
    const tg_entry *entry = tg_layer_find(layer, part, name);
    if (!entry) return TG_PRESENCE_UNKNOWN;
    return entry->is_set ? TG_PRESENCE_SET : TG_PRESENCE_UNSET;
}

static tg_status check_request(const tg_layer *layer, tg_layer_part part, const char *name) {
    TG_TRY(tg_layer_status(layer));
    if ((unsigned)part >= TG_LAYER_PART_COUNT) return tg_fail(TG_INVALID, "%d is no part of a layer", part);
    return name ? TG_OK : tg_fail(TG_INVALID, "the name of the %s is NULL", part_words[part]);
}

static tg_status get_declared(const tg_layer *layer, tg_layer_part part, const char *name,
                              tg_entry **out_entry) {
    TG_TRY(check_request(layer, part, name));
    *out_entry = tg_layer_find(layer, part, name);
    if (*out_entry) return TG_OK;
    return tg_fail(TG_INVALID, "layer '%s' has no %s '%s'", layer->name, part_words[part], name);
}

/* `result` is where the caller will put what it finds. */
static tg_status get_set(const tg_layer *layer, tg_layer_part part, const char *name, const void *result,
                         tg_entry **out_entry) {
    TG_TRY(get_declared(layer, part, name, out_entry));
    if (!result) return tg_fail(TG_INVALID, "the place for the %s is NULL", part_words[part]);
    if ((*out_entry)->is_set) return TG_OK;
    return tg_fail(TG_INVALID, "the %s '%s' of layer '%s' is unset%s", part_words[part], name, layer->name,
                   part == TG_LAYER_DIM     ? "; give it, or initialise the tree with samples"
                   : part == TG_LAYER_PARAM ? "; initialise the tree first"
                                            : "");
}

static tg_status append_entry(tg_layer *layer, tg_layer_part part, const char *name) {
    if (layer->parts[part].count == MAX_ENTRIES)
        return tg_fail(TG_UNSUPPORTED, "layer '%s' cannot have more than %d %ss", layer->name, MAX_ENTRIES,
                       part_words[part]);
    const int32_t count = layer->parts[part].count;
    if (count == layer->parts[part].capacity) {
        int32_t capacity = count ? 2 * count : 4;
        tg_entry **items = TG_HEAP_NEW(&layer->heap, tg_entry *, capacity);
        if (!items) return TG_NO_MEMORY;
        for (int32_t i = 0; i < count; i++) items[i] = layer->parts[part].items[i];
        layer->parts[part].items = items;
        layer->parts[part].capacity = capacity;
    }
    size_t bytes = strlen(name) + 1;
    tg_entry *entry = tg_heap_alloc(&layer->heap, sizeof *entry + bytes, 1);
    if (!entry) return TG_NO_MEMORY;
    memcpy(entry->name, name, bytes);
    layer->parts[part].items[layer->parts[part].count++] = entry;
    return TG_OK;
}

tg_status tg_layer_declare(tg_layer *layer, tg_layer_part part, const char *name) {
    TG_TRY(check_request(layer, part, name));
    if (tg_layer_find(layer, part, name)) return TG_OK;
    if (part == TG_LAYER_GRAD)
        return tg_fail(TG_INVALID, "layer '%s' has no parameter '%s' to have a gradient", layer->name, name);
    TG_TRY(append_entry(layer, part, name));
    tg_layer_touch(layer);
    tg_status status = part == TG_LAYER_PARAM ? append_entry(layer, TG_LAYER_GRAD, name) : TG_OK;
    if (status != TG_OK) layer->parts[part].count--;
    return status;
}

static void give(tg_entry *entry, tg_array value, bool is_lent) {
    if (!entry->is_lent) tg_array_release(&entry->value);
    entry->is_lent = is_lent;
    entry->value = value;
    entry->value.name = entry->name;
    entry->is_set = true;
}

void tg_entry_clear(const tg_layer *layer, tg_entry *entry) {
    give(entry, (tg_array){0}, false);
    tg_entry_point_at(layer, entry, NULL);
}

void tg_entry_point_at(const tg_layer *layer, tg_entry *entry, tg_layer *target) {
    tg_layer *previous = entry->target;
    entry->target = target == layer ? target : tg_layer_retain(target);
    entry->is_set = target != NULL;
    if (previous != layer) tg_layer_release(previous);
}

static tg_status check_dim_may_change(const tg_layer *layer, const char *name) {
    for (int32_t i = 0; i < layer->parts[TG_LAYER_PARAM].count; i++)
        if (layer->parts[TG_LAYER_PARAM].items[i]->is_set)
            return tg_fail(TG_INVALID,
                           "the dimension '%s' of layer '%s' cannot change: its parameter '%s' is set", name,
                           layer->name, layer->parts[TG_LAYER_PARAM].items[i]->name);
    return TG_OK;
}

tg_status tg_layer_unset(tg_layer *layer, tg_layer_part part, const char *name) {
    tg_entry *entry = NULL;
    TG_TRY(get_declared(layer, part, name, &entry));
    if (!entry->is_set) return TG_OK;
    if (part == TG_LAYER_DIM) TG_TRY(check_dim_may_change(layer, name));
    if (part == TG_LAYER_PARAM) tg_entry_clear(layer, tg_layer_find(layer, TG_LAYER_GRAD, name));
    if (part != TG_LAYER_GRAD) tg_layer_touch(layer);
    tg_entry_clear(layer, entry);
    return TG_OK;
}

/* Dimensions. */

tg_status tg_layer_get_dim(const tg_layer *layer, const char *name, int64_t *out_size) {
    tg_entry *entry = NULL;
    TG_TRY(get_set(layer, TG_LAYER_DIM, name, out_size, &entry));
    *out_size = entry->dim;
    return TG_OK;
}

int64_t tg_layer_maybe_dim(const tg_layer *layer, const char *name) {
    const tg_entry *entry = find_set(layer, TG_LAYER_DIM, name);
    return entry ? entry->dim : -1;
}

tg_status tg_layer_need_dim(const tg_layer *layer, const char *name, int64_t *out_size) {
    TG_TRY(tg_layer_get_dim(layer, name, out_size));
    if (*out_size > 0) return TG_OK;
    return tg_fail(TG_INVALID, "the dimension '%s' of layer '%s' must not be 0", name, layer->name);
}

tg_status tg_layer_set_dim(tg_layer *layer, const char *name, int64_t size, bool force) {
    tg_entry *entry = NULL;
    TG_TRY(get_declared(layer, TG_LAYER_DIM, name, &entry));
    if (size < 0 || size > TG_MAX_ELEMENTS)
        return tg_fail(TG_INVALID, "%" PRId64 " is out of range for the dimension '%s' of layer '%s'", size,
                       name, layer->name);
    if (entry->is_set && entry->dim == size) return TG_OK;
    if (entry->is_set && !force)
        return tg_fail(TG_INVALID,
                       "the dimension '%s' of layer '%s' is %" PRId64 ", and changes to %" PRId64
                       " only by force",
                       name, layer->name, entry->dim, size);
    if (entry->is_set) TG_TRY(check_dim_may_change(layer, name));
    entry->dim = size;
    entry->is_set = true;
    tg_layer_touch(layer);
    return TG_OK;
}

/* Parameters and gradients. */

static tg_status get_array(const tg_layer *layer, tg_layer_part part, const char *name, tg_array *out_value) {
    tg_entry *entry = NULL;
    TG_TRY(get_set(layer, part, name, out_value, &entry));
    *out_value = entry->value;
    return TG_OK;
}

static const tg_array *maybe_array(const tg_layer *layer, tg_layer_part part, const char *name) {
    const tg_entry *entry = find_set(layer, part, name);
    return entry ? &entry->value : NULL;
}

tg_status tg_layer_get_param(const tg_layer *layer, const char *name, tg_array *out_value) {
    return get_array(layer, TG_LAYER_PARAM, name, out_value);
}

tg_status tg_layer_get_grad(const tg_layer *layer, const char *name, tg_array *out_value) {
    return get_array(layer, TG_LAYER_GRAD, name, out_value);
}

const tg_array *tg_layer_maybe_param(const tg_layer *layer, const char *name) {
    return maybe_array(layer, TG_LAYER_PARAM, name);
}

const tg_array *tg_layer_maybe_grad(const tg_layer *layer, const char *name) {
    return maybe_array(layer, TG_LAYER_GRAD, name);
}

tg_status tg_layer_give(tg_layer *layer, tg_layer_part part, const char *name, tg_array value, bool is_lent) {
    tg_status status = tg_layer_declare(layer, part, name);
    if (status != TG_OK && !is_lent) tg_array_release(&value);
    TG_TRY(status);
    tg_entry *entry = tg_layer_find(layer, part, name);
    bool is_new =
        part == TG_LAYER_PARAM && !(entry->is_set && tg_shape_equal(&entry->value.shape, &value.shape));
    if (is_new) tg_entry_clear(layer, tg_layer_find(layer, TG_LAYER_GRAD, name));
    if (is_new || part == TG_LAYER_ATTR) tg_layer_touch(layer);
    give(entry, value, is_lent);
    return TG_OK;
}

tg_status tg_layer_put(tg_layer *layer, tg_layer_part part, const char *name, const tg_array *value,
                       tg_dtype type) {
    tg_array copy = {0};
    TG_TRY(tg_array_create_as(value, type, &copy));
    return tg_layer_give(layer, part, name, copy, false);
}

static tg_status check_array(const tg_layer *layer, tg_layer_part part, const char *name,
                             const tg_array *value) {
    TG_TRY(check_request(layer, part, name));
    TG_TRY(tg_explain(tg_array_check_given(value, true), "the %s '%s' of layer '%s'", part_words[part], name,
                      layer->name));
    if (part == TG_LAYER_PARAM) return TG_OK;
    tg_array param = {0};
    TG_TRY(tg_layer_get_param(layer, name, &param));
    if (tg_shape_equal(&param.shape, &value->shape)) return TG_OK;
    return tg_fail(TG_INVALID, "the parameter '%s' of layer '%s' is %s, but the gradient is %s", name,
                   layer->name, tg_shape_text(&param.shape).text, tg_shape_text(&value->shape).text);
}

/* The array that is there to be written, or NULL. A gradient becomes set if it has elements, since a backward
 * pass may be adding to those. */
static const tg_array *claim_array(tg_layer *layer, tg_layer_part part, const char *name) {
    tg_entry *entry = tg_layer_find(layer, part, name);
    if (entry && part == TG_LAYER_GRAD && entry->value.data &&
        entry->value.type == tg_layer_maybe_param(layer, name)->type)
        entry->is_set = true;
    return maybe_array(layer, part, name);
}

static tg_status set_array(tg_layer *layer, tg_layer_part part, const char *name, const tg_array *value) {
    TG_TRY(check_array(layer, part, name, value));
    const tg_array *current = claim_array(layer, part, name);
    if (!current || !tg_shape_equal(&current->shape, &value->shape))
        return tg_layer_put(layer, part, name, value, TG_F32);
    tg_array_convert(value, current);
    return TG_OK;
}

tg_status tg_layer_set_param(tg_layer *layer, const char *name, const tg_array *value) {
    return set_array(layer, TG_LAYER_PARAM, name, value);
}

tg_status tg_layer_set_grad(tg_layer *layer, const char *name, const tg_array *value) {
    return set_array(layer, TG_LAYER_GRAD, name, value);
}

tg_status tg_layer_lend(tg_layer *layer, tg_layer_part part, const char *name, const tg_array *value) {
    if (part != TG_LAYER_PARAM && part != TG_LAYER_GRAD)
        return tg_fail(TG_INVALID, "only a parameter or a gradient can be lent");
    TG_TRY(check_array(layer, part, name, value));
    const tg_entry *entry = find_set(layer, part, name);
    if (entry && !entry->is_lent && entry->value.data == value->data)
        return tg_fail(TG_INVALID, "that array is the layer's own, so it cannot be lent to it");
    return tg_layer_give(layer, part, name, *value, true);
}

tg_status tg_layer_add_grad(tg_layer *layer, const char *name, const tg_array *value) {
    TG_TRY(check_array(layer, TG_LAYER_GRAD, name, value));
    const tg_array *sum = claim_array(layer, TG_LAYER_GRAD, name);
    bool is_double = tg_layer_maybe_param(layer, name)->type == TG_F64;
    if (!sum) return tg_layer_put(layer, TG_LAYER_GRAD, name, value, is_double ? TG_F64 : TG_F32);
    int64_t count = tg_shape_count(&value->shape);
    if (value->type == TG_F32 && sum->type == TG_F32)
        for (int64_t i = 0; i < count; i++) ((float *)sum->data)[i] += ((const float *)value->data)[i];
    else
        for (int64_t i = 0; i < count; i++)
            tg_store_real(sum->data, sum->type, i,
                          tg_load_real(sum->data, sum->type, i) + tg_load_real(value->data, value->type, i));
    return TG_OK;
}

/* Attributes are kept as arrays, so that copying, comparing and storing need no case for each kind. */

static tg_status attribute_as_array(const tg_attribute *attribute, tg_array *out_value) {
    switch (attribute->kind) {
    case TG_ATTRIBUTE_INTEGER:
        *out_value = (tg_array){.type = TG_I64, .data = (void *)&attribute->integer};
        break;
    case TG_ATTRIBUTE_REAL:
        *out_value = (tg_array){.type = TG_F32, .data = (void *)&attribute->real};
        break;
    case TG_ATTRIBUTE_TEXT:
        if (!attribute->text) return tg_fail(TG_INVALID, "its text is NULL");
        *out_value =
            (tg_array){NULL, TG_U8, TG_SHAPE((int64_t)strlen(attribute->text) + 1), (void *)attribute->text};
        break;
    case TG_ATTRIBUTE_INTEGERS:
        *out_value = (tg_array){NULL, TG_I64, TG_SHAPE(attribute->count), (void *)attribute->integers};
        break;
    case TG_ATTRIBUTE_REALS:
        *out_value = (tg_array){NULL, TG_F32, TG_SHAPE(attribute->count), (void *)attribute->reals};
        break;
    case TG_ATTRIBUTE_ARRAY:
        TG_TRY(tg_array_check_given(attribute->array, true));
        *out_value = *attribute->array;
        break;
    default:
        return tg_fail(TG_INVALID, "a layer cannot hold its kind; keep a pointer in a shim");
    }
    return tg_array_check_given(out_value, true);
}

tg_status tg_attribute_from_array(const char *name, tg_attribute_kind kind, const tg_array *value,
                                  tg_attribute *out_attribute) {
    int64_t count = tg_shape_count(&value->shape);
    bool is_list = value->shape.rank == 1 && count <= INT32_MAX;
    tg_attribute made = {.name = name, .kind = kind};
    if (kind == TG_ATTRIBUTE_INTEGER && value->type == TG_I64 && count == 1) {
        memcpy(&made.integer, value->data, sizeof made.integer);
    } else if (kind == TG_ATTRIBUTE_REAL && value->type == TG_F32 && count == 1) {
        memcpy(&made.real, value->data, sizeof made.real);
    } else if (kind == TG_ATTRIBUTE_TEXT && value->type == TG_U8 && count > 0 &&
               memchr(value->data, 0, (size_t)count)) {
        made.text = value->data;
    } else if (kind == TG_ATTRIBUTE_INTEGERS && value->type == TG_I64 && is_list) {
        made.count = (int32_t)count;
        made.integers = value->data;
    } else if (kind == TG_ATTRIBUTE_REALS && value->type == TG_F32 && is_list) {
        made.count = (int32_t)count;
        made.reals = value->data;
    } else if (kind == TG_ATTRIBUTE_ARRAY) {
        made.array = value;
    } else {
        return tg_fail(TG_INVALID, "the value of the attribute '%s' is not of its kind", name);
    }
    *out_attribute = made;
    return TG_OK;
}

tg_status tg_layer_set_attr(tg_layer *layer, const tg_attribute *attribute) {
    TG_TRY(check_request(layer, TG_LAYER_ATTR, attribute ? attribute->name : NULL));
    const char *name = attribute->name;
    tg_array value = {0};
    TG_TRY(tg_explain(attribute_as_array(attribute, &value), "the attribute '%s' of layer '%s'", name,
                      layer->name));
    /* Training loops set the same dropout rate at every step, which should not cost a compilation. */
    tg_entry *entry = find_set(layer, TG_LAYER_ATTR, name);
    if (entry && entry->attribute.kind == attribute->kind && tg_arrays_equal(&entry->value, &value))
        return TG_OK;
    TG_TRY(tg_layer_put(layer, TG_LAYER_ATTR, name, &value, value.type));
    entry = tg_layer_find(layer, TG_LAYER_ATTR, name);
    return tg_attribute_from_array(entry->name, attribute->kind, &entry->value, &entry->attribute);
}

tg_status tg_layer_get_attr(const tg_layer *layer, const char *name, tg_attribute *out_attribute) {
    tg_entry *entry = NULL;
    TG_TRY(get_set(layer, TG_LAYER_ATTR, name, out_attribute, &entry));
    *out_attribute = entry->attribute;
    return TG_OK;
}

const tg_attribute *tg_layer_maybe_attr(const tg_layer *layer, const char *name) {
    const tg_entry *entry = find_set(layer, TG_LAYER_ATTR, name);
    return entry ? &entry->attribute : NULL;
}

tg_status tg_layer_need_attr(const tg_layer *layer, const char *name, tg_attribute_kind kind,
                             tg_attribute *out_attribute) {
    static const char *const kind_words[] = {"an integer",         "a real",          "text",
                                             "a list of integers", "a list of reals", "an array"};
    TG_TRY(tg_layer_get_attr(layer, name, out_attribute));
    if (out_attribute->kind == kind) return TG_OK;
    return tg_fail(TG_INVALID, "the attribute '%s' of layer '%s' must be %s", name, layer->name,
                   kind_words[kind]);
}

/* References. */

tg_status tg_layer_get_ref(const tg_layer *layer, const char *name, tg_layer **out_target) {
    tg_entry *entry = NULL;
    TG_TRY(get_set(layer, TG_LAYER_REF, name, out_target, &entry));
    *out_target = entry->target;
    return TG_OK;
}

tg_layer *tg_layer_maybe_ref(const tg_layer *layer, const char *name) {
    const tg_entry *entry = tg_layer_find(layer, TG_LAYER_REF, name);
    return entry ? entry->target : NULL;
}

tg_status tg_layer_set_any_ref(tg_layer *layer, const char *name, tg_layer *target) {
    TG_TRY(check_request(layer, TG_LAYER_REF, name));
    if (target != layer) TG_TRY(tg_layer_check_no_cycle(layer, target));
    TG_TRY(tg_layer_declare(layer, TG_LAYER_REF, name));
    tg_entry_point_at(layer, tg_layer_find(layer, TG_LAYER_REF, name), target);
    return TG_OK;
}

tg_status tg_layer_set_ref(tg_layer *layer, const char *name, tg_layer *target) {
    TG_TRY(check_request(layer, TG_LAYER_REF, name));
    TG_TRY(tg_layer_status(target));
    bool is_inside = false;
    TG_TRY(tg_layer_reaches(layer, target, TG_FOLLOW_CHILDREN, &is_inside));
    if (is_inside) return tg_layer_set_any_ref(layer, name, target);
    return tg_fail(TG_INVALID, "the reference '%s' of layer '%s' would lead out of its tree, to '%s'", name,
                   layer->name, target->name);
}
