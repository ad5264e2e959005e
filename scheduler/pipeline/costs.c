/* Files of costs, and cutting costs for each layer into costs for each stage. */
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/size.h"
#include "scheduler/pipeline/partition.h"
#include "scheduler/pipeline/schedule.h"

struct tg_costs {
    tg_heap heap;
    const char *path;
    bool per_layer;
    bool first_defers_all; /* the first stage does its input gradient's work in its weight gradient */
    int32_t count;
    tg_stage_cost *entries;
    const char **names;
    bool *joined; /* whether a cut after the layer is forbidden */
};

/* Destroy them on failure too. */
static tg_status new_costs(const char *path, int32_t count, bool per_layer, tg_costs **out_costs) {
    tg_costs *costs = *out_costs = TG_NEW(tg_costs, 1);
    if (!costs) return TG_NO_MEMORY;
    *costs = (tg_costs){.per_layer = per_layer, .count = count};
    costs->path = tg_heap_format(&costs->heap, "%s", path);
    costs->entries = TG_HEAP_NEW(&costs->heap, tg_stage_cost, count);
    costs->names = TG_HEAP_NEW(&costs->heap, const char *, count);
    costs->joined = TG_HEAP_NEW(&costs->heap, bool, count);
    return costs->path && costs->entries && costs->names && costs->joined ? TG_OK : TG_NO_MEMORY;
}

static tg_status set_name(tg_costs *costs, int32_t index, const char *name) {
    costs->names[index] = name;
    return tg_heap_keep_text(&costs->heap, &costs->names[index]);
}

#define ENTRY_KEYS                                                                                           \
    "give the numbers forward, input_gradient and weight_gradient, and optionally link, activation, kept, "  \
    "name and cut"

/* Unknown keys are refused, since a misspelt one would silently leave a default. */
static tg_status check_keys(json_t *entry) {
    static const struct {
        const char *key, *format, *kind;
    } known[] = {{"forward", "F", "a number"},
                 {"input_gradient", "F", "a number"},
                 {"weight_gradient", "F", "a number"},
                 {"link", "F", "a number"},
                 {"activation", "F", "a number"},
                 {"kept", "F", "a number"},
                 {"name", "s", "a string"},
                 {"cut", "b", "true or false"}};
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(entry, key, value) {
        int k = 0;
        while (k < TG_COUNT_OF(known) && strcmp(known[k].key, key) != 0) k++;
        if (k == TG_COUNT_OF(known))
            return tg_fail(TG_INVALID, "\"%s\" is not a key of an entry; " ENTRY_KEYS, key);
        if (json_unpack_ex(value, NULL, JSON_VALIDATE_ONLY, known[k].format) != 0)
            return tg_fail(TG_INVALID, "\"%s\" must be %s", key, known[k].kind);
    }
    return TG_OK;
}

static tg_status read_entry(tg_costs *costs, int32_t index, json_t *entry, double default_kept) {
    tg_stage_cost *cost = &costs->entries[index];
    *cost = (tg_stage_cost){.activation = 1, .kept = default_kept};
    const char *name = NULL;
    int cut = 1;
    TG_TRY(check_keys(entry));
    json_error_t error;
    if (json_unpack_ex(entry, &error, 0, "{s:F, s:F, s:F, s?F, s?F, s?F, s?s, s?b}", "forward",
                       &cost->forward, "input_gradient", &cost->input_gradient, "weight_gradient",
                       &cost->weight_gradient, "link", &cost->link, "activation", &cost->activation, "kept",
                       &cost->kept, "name", &name, "cut", &cut) != 0)
        return tg_fail(TG_INVALID, "%s; " ENTRY_KEYS, error.text);
    if (costs->per_layer && (!name || !name[0]))
        return tg_fail(TG_INVALID, "it has no name; give it one, since cuts are reported by name");
    costs->joined[index] = !cut;
    TG_TRY(tg_stage_cost_check(cost));
    return set_name(costs, index, name);
}

static tg_status read_document(const char *path, const json_t *root, double default_kept,
                               tg_costs **out_costs) {
    const json_t *stages = json_object_get(root, "stages");
    const json_t *layers = json_object_get(root, "layers");
    const json_t *list = layers ? layers : stages;
    size_t count = json_array_size(list);
    if ((stages && layers) || count == 0 || count > TG_SCHEDULE_MAX_CELLS)
        return tg_fail(TG_INVALID, "give either \"stages\" or \"layers\", as a list of 1 to %d entries",
                       TG_SCHEDULE_MAX_CELLS);
    TG_TRY(new_costs(path, (int32_t)count, layers != NULL, out_costs));
    for (int32_t i = 0; i < (int32_t)count; i++)
        TG_TRY(tg_explain(read_entry(*out_costs, i, json_array_get(list, (size_t)i), default_kept), "%s[%d]",
                          layers ? "layers" : "stages", i));
    return TG_OK;
}

tg_status tg_costs_read(const char *path, double default_kept, tg_costs **out_costs) {
    if (out_costs) *out_costs = NULL;
    TG_REQUIRE(path);
    TG_REQUIRE(out_costs);
    json_auto_t *root = NULL;
    TG_TRY(tg_explain(tg_json_read(path, TG_COSTS_VERSION, &root), "%s", path));
    TG_OWNED(tg_costs) costs = NULL;
    TG_TRY(tg_explain(read_document(path, root, default_kept, &costs), "%s", path));
    return TG_HAND_OVER(costs, out_costs);
}

static tg_status copy_entries(const char *path, const char *const *names, const tg_stage_cost *entries,
                              int32_t count, tg_costs **out_costs) {
    TG_OWNED(tg_costs) costs = NULL;
    TG_TRY(new_costs(path, count, names != NULL, &costs));
    for (int32_t i = 0; i < count; i++) {
        if (names && !names[i]) return tg_fail(TG_INVALID, "layer %d has no name; give it one", i);
        tg_status status = tg_stage_cost_check(&entries[i]);
        TG_TRY(names ? tg_explain(status, "layer %s", names[i]) : status);
        if (names) TG_TRY(set_name(costs, i, names[i]));
        costs->entries[i] = entries[i];
    }
    return TG_HAND_OVER(costs, out_costs);
}

tg_status tg_costs_from_layers(const char *const *names, const tg_stage_cost *entries, int32_t count,
                               tg_costs **out_costs) {
    if (out_costs) *out_costs = NULL;
    TG_REQUIRE(names);
    TG_REQUIRE(entries);
    TG_REQUIRE(out_costs);
    if (count < 1) return tg_fail(TG_INVALID, "%s was given no layers", __func__);
    return copy_entries("the layers' costs", names, entries, count, out_costs);
}

tg_status tg_costs_for_pytorch(const char *path, const char *const *names, const tg_stage_cost *entries,
                               int32_t count, tg_costs **out_costs) {
    TG_TRY(copy_entries(path, names, entries, count, out_costs));
    (*out_costs)->first_defers_all = true;
    return TG_OK;
}

void tg_costs_destroy(tg_costs *costs) {
    if (!costs) return;
    tg_heap_release(&costs->heap);
    tg_free(costs);
}

bool tg_costs_are_per_layer(const tg_costs *costs) {
    return costs && costs->per_layer;
}

const tg_stage_cost *tg_costs_entries(const tg_costs *costs, int32_t *out_count) {
    if (out_count) *out_count = costs ? costs->count : 0;
    return costs ? costs->entries : NULL;
}

const char *tg_costs_name(const tg_costs *costs, int32_t index) {
    return costs && index >= 0 && index < costs->count ? costs->names[index] : NULL;
}

bool tg_costs_allow_cut(const tg_costs *costs, int32_t index) {
    return costs && index >= 0 && index < costs->count && !costs->joined[index];
}

static tg_status choose_cuts(const tg_costs *layers, int32_t stage_count, tg_heap *heap, int32_t *out_first) {
    double *time = TG_HEAP_NEW(heap, double, layers->count);
    double *cut_time = TG_HEAP_NEW(heap, double, layers->count);
    if (!time || !cut_time) return TG_NO_MEMORY;
    for (int32_t i = 0; i < layers->count; i++) {
        time[i] = layers->entries[i].forward + tg_action_time(&layers->entries[i], TG_ACTION_BACKWARD);
        cut_time[i] = layers->joined[i] ? INFINITY : layers->entries[i].link;
    }
    tg_delays_to_cut_times(layers->count, cut_time);
    return tg_chain_partition(&(tg_chain){layers->count, time, .cut_time = cut_time}, stage_count, out_first);
}

static tg_stage_cost merge(const tg_stage_cost *layers, int32_t count) {
    if (count == 1) return layers[0];
    tg_stage_cost stage = {.link = layers[count - 1].link};
    double kept_size = 0;
    for (int32_t i = 0; i < count; i++) {
        stage.forward += layers[i].forward;
        stage.input_gradient += layers[i].input_gradient;
        stage.weight_gradient += layers[i].weight_gradient;
        stage.activation += layers[i].activation;
        kept_size += layers[i].activation * layers[i].kept;
    }
    stage.kept = stage.activation > 0 ? kept_size / stage.activation : 1;
    return stage;
}

static tg_status cut(const tg_costs *costs, int32_t stage_count, tg_costs **out_stages) {
    if (!costs->per_layer && stage_count != costs->count)
        return tg_fail(TG_INVALID,
                       "it has costs for %d stages, but the schedule has %d; make devices times chunks "
                       "%d, or %s",
                       costs->count, stage_count, costs->count,
                       costs->first_defers_all ? "cut anew from every rank's trace, made with with_stack=True"
                                               : "give costs for each layer");
    if (stage_count < 1 || stage_count > costs->count)
        return tg_fail(TG_INVALID, "its %d layers cannot make %d stages; use fewer devices or chunks",
                       costs->count, stage_count);
    TG_SCRATCH_HEAP(heap);
    int32_t *first = TG_HEAP_NEW(&heap, int32_t, stage_count + 1);
    if (!first) return TG_NO_MEMORY;
    for (int32_t s = 0; s <= stage_count; s++) first[s] = s;
    if (costs->per_layer) TG_TRY(choose_cuts(costs, stage_count, &heap, first));
    TG_OWNED(tg_costs) stages = NULL;
    TG_TRY(new_costs(costs->path, stage_count, false, &stages));
    for (int32_t s = 0; s < stage_count; s++) {
        stages->entries[s] = merge(costs->entries + first[s], first[s + 1] - first[s]);
        TG_TRY(set_name(stages, s, costs->names[first[s]]));
    }
    if (costs->first_defers_all) {
        stages->entries->weight_gradient += stages->entries->input_gradient;
        stages->entries->input_gradient = 0;
        stages->entries->kept = 1;
    }
    return TG_HAND_OVER(stages, out_stages);
}

tg_status tg_costs_cut(const tg_costs *costs, int32_t stage_count, tg_costs **out_stages) {
    if (out_stages) *out_stages = NULL;
    TG_REQUIRE(costs);
    TG_REQUIRE(out_stages);
    return tg_explain(cut(costs, stage_count, out_stages), "%s", costs->path);
}
