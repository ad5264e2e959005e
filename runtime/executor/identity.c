#include "runtime/executor/identity.h"

#include <string.h>

#include "base/checksum.h"
#include "frontend/network/attributes.h"
#include "frontend/network/network.h"
#include "runtime/executor/fields.h"
#include "runtime/streams/column.h"

/* Of a larger array, evenly spaced pieces are read, so that a mapped file need not be read whole. */
enum { MOST_READ_BYTES = 256 << 20, PIECE_BYTES = 64 << 10, PIECES_PER_PAGE_OUT = 64 };

static void mix(uint32_t *checksum, const void *bytes, int64_t count) {
    *checksum = tg_crc32(*checksum, bytes, count);
}

static void mix_text(uint32_t *checksum, const char *text) {
    mix(checksum, text, (int64_t)strlen(text) + 1);
}

static void mix_array(uint32_t *checksum, const tg_array *array) {
    mix(checksum, array->shape.size, array->shape.rank * (int64_t)sizeof(int64_t));
    mix(checksum, array->data, tg_shape_bytes(&array->shape, array->type));
}

static void mix_attribute(uint32_t *checksum, const tg_attribute *attribute) {
    mix_text(checksum, attribute->name);
    tg_attribute_kind kind = attribute->kind;
    if (kind == TG_ATTRIBUTE_INTEGER) mix(checksum, &attribute->integer, sizeof attribute->integer);
    if (kind == TG_ATTRIBUTE_REAL) mix(checksum, &attribute->real, sizeof attribute->real);
    if (kind == TG_ATTRIBUTE_TEXT) mix_text(checksum, attribute->text);
    if (kind == TG_ATTRIBUTE_INTEGERS)
        mix(checksum, attribute->integers, attribute->count * (int64_t)sizeof(int64_t));
    if (kind == TG_ATTRIBUTE_REALS)
        mix(checksum, attribute->reals, attribute->count * (int64_t)sizeof(float));
    if (kind == TG_ATTRIBUTE_ARRAY) mix_array(checksum, attribute->array);
}

/* Only inputs and weights count by name, since exporters number the other values as they like. */
static void mix_input(uint32_t *checksum, const tg_network *network, int32_t index) {
    const tg_network_value *value = index == TG_ABSENT ? NULL : &network->values.items[index];
    if (!value)
        mix_text(checksum, "");
    else if (value->origin == TG_FROM_NODE)
        mix(checksum, &value->producer, sizeof value->producer);
    else if (value->origin == TG_FROM_CONSTANT)
        mix_array(checksum, value->array);
    else
        mix_text(checksum, value->name);
}

static json_t *checksum_text(uint32_t checksum) {
    return json_sprintf("%08x", checksum);
}

static json_t *describe_network(const tg_network *network) {
    json_t *counts = json_object();
    uint32_t checksum = 0;
    for (int32_t n = 0; n < network->nodes.count; n++) {
        const tg_network_node *node = &network->nodes.items[n];
        json_int_t count = json_integer_value(json_object_get(counts, node->op_type));
        counts = tg_json_with(counts, node->op_type, json_integer(count + 1));
        mix_text(&checksum, node->op_type);
        for (int32_t i = 0; i < node->input_count; i++) mix_input(&checksum, network, node->inputs[i]);
        for (int32_t i = 0; i < node->attribute_count; i++)
            if (!tg_attribute_only_saves_memory(node->attributes[i].name))
                mix_attribute(&checksum, &node->attributes[i]);
    }
    return tg_json_with(tg_json_with(json_object(), TG_IDENTITY_COUNTS, counts), TG_IDENTITY_CHECKSUM,
                        checksum_text(checksum));
}

/* Of the rows as the device gets them, so the file's format and element type do not matter. */
static tg_status sum_rows(const tg_column *column, uint32_t *out_checksum) {
    int64_t row_bytes = tg_max(tg_column_row_bytes(column), 1);
    int64_t piece_rows = tg_max(PIECE_BYTES / row_bytes, 1);
    int64_t spacing = tg_max(tg_ceil_div(column->row_count * row_bytes, MOST_READ_BYTES), 1) * piece_rows;
    void *piece = tg_alloc((size_t)piece_rows, (size_t)row_bytes);
    tg_status status = piece ? TG_OK : TG_NO_MEMORY;
    bool is_paged = tg_column_most_resident_bytes(column) > 0;
    for (int64_t first = 0; first < column->row_count && status == TG_OK; first += spacing) {
        int64_t rows = tg_min(piece_rows, column->row_count - first);
        if (tg_column_needs_check(column)) status = tg_column_check(column, first, rows);
        if (status != TG_OK) break;
        tg_column_copy(column, first, rows, piece);
        mix(out_checksum, piece, rows * tg_column_row_bytes(column));
        if (is_paged && first / spacing % PIECES_PER_PAGE_OUT == 0) tg_column_page_out(column);
    }
    tg_free(piece);
    return status;
}

/* Synthetic data follows from the layout, and so has no identity but that. */
static tg_status describe_data(const tg_executor *executor, const tg_executable *trainer,
                               json_t **description) {
    for (int32_t f = 0; f < trainer->feed_count; f++) {
        const tg_feed *feed = &trainer->feeds[f];
        tg_column column;
        TG_TRY(tg_column_bind(executor->data, feed, trainer->compiled->micro_batch == 0, &column));
        if (strcmp(column.entry->origin, TG_SYNTHETIC_ORIGIN) == 0) {
            *description = tg_json_with(*description, "synthetic", json_true());
            continue;
        }
        uint32_t checksum = 0;
        TG_TRY(sum_rows(&column, &checksum));
        char key[256];
        snprintf(key, sizeof key, "checksum of '%.200s'", feed->name);
        *description = tg_json_with(*description, "rows", json_integer(column.row_count));
        *description = tg_json_with(*description, key, checksum_text(checksum));
    }
    return TG_OK;
}

tg_status tg_executable_identify(tg_executable *executable) {
    if (!executable->model_identity)
        executable->model_identity = tg_json_finish(describe_network(executable->settings.model->network));
    return executable->model_identity ? TG_OK : TG_NO_MEMORY;
}

/* Only a program that trains has all the feeds of the training data. */
static const tg_executable *find_trainer(const tg_executor *executor) {
    if (executor->selected->compiled->mode == TG_MODE_TRAINING) return executor->selected;
    for (int32_t e = 0; e < executor->cache.count; e++) {
        const tg_executable *each = executor->cache.items[e];
        if (each->compiled->mode == TG_MODE_TRAINING && each->compiled->entry_point == TG_ENTRY_STEP &&
            each->settings.model == executor->selected->settings.model)
            return each;
    }
    return NULL;
}

tg_status tg_executor_identify(tg_executor *executor) {
    TG_TRY(tg_executable_identify(executor->selected));
    const tg_executable *trainer = find_trainer(executor);
    if (executor->data_identity || !executor->data || !trainer) return TG_OK;
    json_t *description = json_object();
    tg_status status = describe_data(executor, trainer, &description);
    /* What the run was trained on is gone, and it stays unknown. */
    bool has_changed = tg_dataset_check_files(executor->data) != TG_OK;
    if (status != TG_OK || has_changed) {
        json_decref(description);
        return has_changed ? TG_OK : status;
    }
    executor->data_identity = tg_json_finish(description);
    return executor->data_identity ? TG_OK : TG_NO_MEMORY;
}
