#include "compiler/layout.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/message.h"
#include "base/size.h"
#include "base/sized.h"
#include "base/text.h"

tg_layout tg_layout_of(const tg_options *options) {
    return (tg_layout){.replicas = options->replicas,
                       .devices = options->devices,
                       .tensor_parallel = options->tensor_parallel,
                       .chunks = options->chunks,
                       .accumulate = options->accumulate,
                       .micro_batch = options->micro_batch,
                       .schedule = options->schedule,
                       .split = options->split && options->split[0] ? options->split : NULL,
                       .recompute_layers = options->recompute_layers,
                       .recompute = options->recompute,
                       .shard = options->shard,
                       .offload = options->offload,
                       .precision = options->precision,
                       .weight_precision = options->weight_precision};
}

void tg_layout_write(const tg_layout *layout, tg_options *options) {
    options->replicas = layout->replicas;
    options->devices = layout->devices;
    options->tensor_parallel = layout->tensor_parallel;
    options->chunks = layout->chunks;
    options->accumulate = layout->accumulate;
    options->micro_batch = layout->micro_batch;
    options->schedule = layout->schedule;
    options->split = layout->split;
    options->recompute_layers = layout->recompute_layers;
    options->recompute = layout->recompute;
    options->shard = layout->shard;
    options->offload = layout->offload;
    options->precision = layout->precision;
    options->weight_precision = layout->weight_precision;
}

tg_status tg_layout_apply(const tg_layout *layout, tg_options *options) {
    TG_REQUIRE(layout);
    TG_REQUIRE(options);
    tg_options own;
    tg_options_init(&own);
    TG_TRY(tg_sized_read(options, &own, "tg_options_init"));
    tg_layout_write(layout, &own);
    tg_sized_write(&own, options, options->size);
    return TG_OK;
}

bool tg_layout_equal(const tg_layout *a, const tg_layout *b) {
    return a->replicas == b->replicas && a->devices == b->devices &&
           a->tensor_parallel == b->tensor_parallel && a->chunks == b->chunks &&
           a->accumulate == b->accumulate && a->micro_batch == b->micro_batch &&
           a->recompute == b->recompute && a->shard == b->shard && a->offload == b->offload &&
           a->precision == b->precision && a->weight_precision == b->weight_precision &&
           tg_texts_equal(a->schedule, b->schedule) && tg_texts_equal(a->split, b->split) &&
           tg_texts_equal(a->recompute_layers, b->recompute_layers);
}

tg_status tg_layout_keep(tg_layout *layout, tg_heap *heap) {
    TG_TRY(tg_heap_keep_text(heap, &layout->schedule));
    TG_TRY(tg_heap_keep_text(heap, &layout->split));
    return tg_heap_keep_text(heap, &layout->recompute_layers);
}

/* A path need not be UTF-8, as JSON must. */
static json_t *describe_text(const char *text) {
    if (!text) return json_null();
    json_t *valid = json_string(text);
    return valid ? valid : json_string("?");
}

static json_t *describe_offload(int32_t offload) {
    static const char *const names[] = {"optimizer", "weights", "activations"};
    tg_message list = {""};
    for (int bit = 0; bit < TG_COUNT_OF(names); bit++)
        if (offload >> bit & 1) tg_message_add(&list, ",", "%s", names[bit]);
    return describe_text(offload ? list.text : NULL);
}

/* In the order in which flags are printed. */
static json_t *describe_all(const tg_layout *layout) {
    return json_pack("{s:i, s:i, s:I, s:i, s:i, s:s, s:s, s:b, s:o, s:s, s:o, s:o, s:i, s:o}", "devices",
                     layout->devices, "tensor_parallel", layout->tensor_parallel, "micro_batch",
                     (json_int_t)layout->micro_batch, "accumulate", layout->accumulate, "replicas",
                     layout->replicas, "precision", tg_dtype_name(layout->precision), "weight_precision",
                     tg_dtype_name(layout->weight_precision), "recompute", layout->recompute,
                     "recompute_layers", describe_text(layout->recompute_layers), "shard",
                     layout->shard == TG_SHARD_WEIGHTS ? "weights" : "optimizer", "offload",
                     describe_offload(layout->offload), "schedule", describe_text(layout->schedule), "chunks",
                     layout->chunks, "split", describe_text(layout->split));
}

json_t *tg_layout_describe(const tg_layout *layout, const tg_layout *before) {
    if (!before) return describe_all(layout);
    json_auto_t *now = describe_all(layout);
    json_auto_t *earlier = describe_all(before);
    if (!now || !earlier) return NULL;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(earlier, key, value) {
        if (json_equal(value, json_object_get(now, key))) json_object_del(now, key);
    }
    return json_incref(now);
}

/* As a shell takes it. */
static void print_word(FILE *file, const char *text) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.,/:+=@%";
    const char *quote = text[strspn(text, plain)] ? "'" : "";
    fputs(quote, file);
    for (; *text; text++) {
        if (*text == '\'') fputs("'\\'", file);
        fputc(*text, file);
    }
    fputs(quote, file);
}

/* No flag takes another back, so what is to be left out is said in words. */
static void print_flag(FILE *file, const char *key, const json_t *value) {
    fputs(json_is_false(value) || json_is_null(value) ? " without --" : " --", file);
    for (; *key; key++) fputc(*key == '_' ? '-' : *key, file);
    if (json_is_integer(value)) fprintf(file, " %" JSON_INTEGER_FORMAT, json_integer_value(value));
    if (!json_is_string(value)) return;
    fputc(' ', file);
    print_word(file, json_string_value(value));
}

static tg_status print_flags(FILE *file, void *changes) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach((json_t *)changes, key, value) print_flag(file, key, value);
    return changes ? TG_OK : tg_fail_no_memory();
}

const char *tg_layout_flags(const tg_layout *layout, const tg_layout *before, tg_heap *heap) {
    json_auto_t *changes = tg_layout_describe(layout, before);
    char *text = NULL;
    size_t length = 0;
    const tg_status status = tg_file_write_to_memory(print_flags, changes, &text, &length);
    const char *flags = status == TG_OK ? tg_heap_format(heap, "%s", text + (length > 0)) : NULL;
    free(text);
    return flags;
}
