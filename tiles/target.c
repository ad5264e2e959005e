#include "tiles/target.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/message.h"
#include "base/number.h"
#include "base/size.h"
#include "tiles/constants.h"
#include "tiles/presets.h"

enum { TARGET_VERSION = 2, HOST_TILES_PER_CORE = 4, NARROWEST_PANEL = 16, NARROWEST_VECTOR = 4 };

/* Small enough that the bytes of all the tiles of a device can be added up. */
#define MAX_TILE_BYTES (INT64_C(1) << 42)
#define MAX_LARGE_BYTES (INT64_C(1) << 52)

/* A file on a solid-state disk, of any size, and a network of 100 Gb/s. A host that was recorded without them
 * has them too. */
static void complete_host(tg_target *target) {
    if (target->large_memory_bytes == 0) {
        target->large_memory_bytes = MAX_LARGE_BYTES;
        target->large_memory_bandwidth = 2e9;
        target->large_memory_latency = 1e-4;
    }
    if (target->level_count == 0) target->network[target->level_count++] = (tg_level){0, 12.5e9, 2e-6};
    if (target->numa_nodes == 0) target->numa_nodes = 1;
    if (target->numa_bandwidth == 0) target->numa_bandwidth = 32e9;
}

/* Nominal, and never measured: plans follow from these figures, and results follow from plans. */
void tg_target_from_host(const tg_host *host, tg_target *out_target) {
    const double clock_hz = 3e9;
    const double memory_bytes = 16;
    const double sync_cycles = 2000;
    const double vector_width = fmax(host->vector_width, NARROWEST_VECTOR);
    const double flops = 2 * 2 * vector_width; /* two multiply-adds in each cycle */
    int32_t tile_count = (int32_t)tg_clamp((int64_t)host->core_count * HOST_TILES_PER_CORE, 1, TG_MAX_TILES);
    *out_target = (tg_target){
        .name = "host",
        .is_host = true,
        .tile_count = tile_count,
        .lane_count = (int32_t)tg_clamp(host->core_count, 1, tile_count),
        .tile_bytes = tg_clamp(host->memory_bytes / tile_count, 1, MAX_TILE_BYTES),
        .cache_bytes = host->cache_bytes,
        .alignment = TG_CACHE_LINE,
        .panel_width = host->panel_width,
        .clock_hz = clock_hz,
        .f32_flops = flops,
        .f16_flops = flops,
        .vector_operations = vector_width,
        .memory_bytes = memory_bytes,
        .exchange_bytes = memory_bytes,
        .sync_cycles = sync_cycles,
        .vertex_cycles = 300,
        /* A link is a copy in memory, which reads each byte and writes it. */
        .link_bandwidth = clock_hz * memory_bytes / 2,
        .link_latency = sync_cycles / clock_hz,
        .host_bandwidth = clock_hz * memory_bytes / 2,
        .host_latency = sync_cycles / clock_hz,
        .numa_nodes = host->numa_node_count,
        .numa_latency = 0.3e-6,
    };
    complete_host(out_target);
    tg_constants_reset(out_target->constants);
}

enum {
    OPTIONAL = 1,
    DECIDES_NO_BIT = 2,
    OF_TILE_MEMORY = 4,  /* it is derived where tensors live in the large memory */
    OF_LARGE_MEMORY = 8, /* it decides bits only there */
    RATE = 16            /* it decides bits only where the passes go by a target's own rates */
};

/* A number in a target file, under the name of its field. */
typedef struct figure {
    const char *key;
    size_t offset;
    tg_dtype type;
    double lowest, highest;
    unsigned traits;
} figure;

#define FIELD(name) #name, offsetof(tg_target, name)
static const figure figures[] = {
    {FIELD(tile_count), TG_I32, 1, TG_MAX_TILES, 0},
    {FIELD(tile_bytes), TG_I64, 1, MAX_TILE_BYTES, OF_TILE_MEMORY},
    {FIELD(code_bytes), TG_I64, 0, MAX_TILE_BYTES, OPTIONAL},
    {FIELD(alignment), TG_I32, 8, 4096, OPTIONAL},
    {FIELD(panel_width), TG_I32, NARROWEST_PANEL, 64, OPTIONAL},
    {FIELD(clock_hz), TG_F64, 1e3, 1e12, RATE},
    {FIELD(f32_flops), TG_F64, 1e-3, 1e9, RATE},
    {FIELD(f16_flops), TG_F64, 1e-3, 1e9, RATE},
    {FIELD(vector_operations), TG_F64, 1e-3, 1e9, RATE},
    {FIELD(memory_bytes), TG_F64, 1e-3, 1e9, OF_TILE_MEMORY | RATE},
    {FIELD(exchange_bytes), TG_F64, 1e-3, 1e9, OF_TILE_MEMORY | RATE},
    {FIELD(sync_cycles), TG_F64, 0, 1e9, RATE},
    {FIELD(vertex_cycles), TG_F64, 0, 1e9, OPTIONAL | RATE},
    {FIELD(link_bandwidth), TG_F64, 1e3, 1e18, RATE},
    {FIELD(link_latency), TG_F64, 0, 10, RATE},
    {FIELD(host_bandwidth), TG_F64, 1e3, 1e18, DECIDES_NO_BIT},
    {FIELD(host_latency), TG_F64, 0, 10, DECIDES_NO_BIT},
    {FIELD(large_memory_bytes), TG_I64, 0, MAX_LARGE_BYTES, OPTIONAL | OF_LARGE_MEMORY},
    {FIELD(large_memory_bandwidth), TG_F64, 1e3, 1e18, OPTIONAL | OF_LARGE_MEMORY | RATE},
    {FIELD(large_memory_latency), TG_F64, 0, 10, OPTIONAL | DECIDES_NO_BIT},
    {FIELD(tensors_in_large_memory), TG_BOOL, 0, 1, OPTIONAL | OF_LARGE_MEMORY},
    /* The rates that it brings in decide them. */
    {FIELD(compiles_by_rates), TG_BOOL, 0, 1, OPTIONAL | DECIDES_NO_BIT},
    {FIELD(numa_nodes), TG_I32, 1, 4096, OPTIONAL | DECIDES_NO_BIT},
    {FIELD(numa_bandwidth), TG_F64, 1e3, 1e18, OPTIONAL | DECIDES_NO_BIT},
    {FIELD(numa_latency), TG_F64, 0, 10, OPTIONAL | DECIDES_NO_BIT},
    /* What a checkpoint needs to record a host. */
    {FIELD(is_host), TG_BOOL, 0, 1, OPTIONAL},
    {FIELD(lane_count), TG_I32, 1, TG_MAX_TILES, OPTIONAL},
    {FIELD(cache_bytes), TG_I64, 0, MAX_TILE_BYTES, OPTIONAL},
    {FIELD(int16_flops), TG_F64, 1e-3, 1e9, OPTIONAL},
    {FIELD(bf16_flops), TG_F64, 1e-3, 1e9, OPTIONAL},
    {FIELD(amx_flops), TG_F64, 1e-3, 1e9, OPTIONAL},
    {FIELD(paired_flops), TG_F64, 1e-3, 1e9, OPTIONAL},
};

#define LEVEL_FIELD(name) #name, offsetof(tg_level, name)
static const figure level_figures[] = {
    {LEVEL_FIELD(size), TG_I32, 1, 1 << 20, 0},
    {LEVEL_FIELD(bandwidth), TG_F64, 1e3, 1e18, 0},
    {LEVEL_FIELD(latency), TG_F64, 0, 10, 0},
};

static figure constant_figure(int constant) {
    const tg_constant_info *info = &tg_constant_infos[constant];
    return (figure){info->key, (size_t)constant * sizeof(double), TG_F64, info->lowest, info->highest,
                    OPTIONAL};
}

static tg_message preset_names(void) {
    tg_message names = {""};
    for (const tg_preset *preset = tg_presets; preset->name; preset++) tg_message_list(&names, preset->name);
    return names;
}

static const tg_preset *find_preset(const char *name) {
    for (const tg_preset *preset = tg_presets; name && preset->name; preset++)
        if (strcmp(preset->name, name) == 0) return preset;
    return NULL;
}

/* A misspelt key would silently leave a default. `others` ends with NULL. */
static tg_status check_keys(json_t *object, const char *what, const char *const *others, const figure *table,
                            int count) {
    if (!json_is_object(object)) return tg_fail(TG_INVALID, "%s must be an object", what);
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *key = json_object_iter_key(at);
        tg_message known = {""};
        bool is_known = false;
        for (const char *const *other = others; other && *other; other++) {
            is_known |= strcmp(key, *other) == 0;
            tg_message_add(&known, ", ", "%s", *other);
        }
        for (int i = 0; i < count; i++) {
            is_known |= strcmp(key, table[i].key) == 0;
            tg_message_add(&known, ", ", "%s", table[i].key);
        }
        if (!is_known)
            return tg_fail(TG_INVALID, "\"%.60s\" is not a key of %s; the keys are %s", key, what,
                           known.text);
    }
    return TG_OK;
}

static tg_status read_figure(const json_t *object, const figure *wanted, void *fields) {
    const json_t *stated = json_object_get(object, wanted->key);
    if (!stated && wanted->traits & OPTIONAL) return TG_OK;
    if (!stated)
        return tg_fail(TG_INVALID, "it has no \"%s\"; add it, or start from a preset with \"base\"",
                       wanted->key);
    bool is_truth = wanted->type == TG_BOOL && json_is_boolean(stated);
    double value = is_truth ? json_is_true(stated) : json_number_value(stated);
    bool whole = wanted->type != TG_F64;
    if (!(is_truth || json_is_number(stated)) || value < wanted->lowest || value > wanted->highest ||
        (whole && value != floor(value)))
        return tg_fail(TG_INVALID, "\"%s\" must be a %snumber from %.13g to %.13g, without quotes",
                       wanted->key, whole ? "whole " : "", wanted->lowest, wanted->highest);
    tg_store_real((char *)fields + wanted->offset, wanted->type, 0, value);
    return TG_OK;
}

static tg_status read_level(json_t *stated, bool has_size, tg_level *level) {
    const figure *first = level_figures + !has_size;
    int count = TG_COUNT_OF(level_figures) - !has_size;
    TG_TRY(check_keys(stated, has_size ? "a level" : "the host's first level", NULL, first, count));
    for (int i = 0; i < count; i++) TG_TRY(read_figure(stated, &first[i], level));
    return TG_OK;
}

static tg_status read_network(const json_t *levels, tg_target *target) {
    if (!levels) return TG_OK;
    if (!json_is_array(levels) || json_array_size(levels) > TG_MAX_LEVELS)
        return tg_fail(TG_INVALID, "\"network\" must be a list of at most %d levels", TG_MAX_LEVELS);
    target->level_count = (int32_t)json_array_size(levels);
    for (int32_t l = 0; l < target->level_count; l++)
        TG_TRY(tg_explain(
            read_level(json_array_get(levels, (size_t)l), l > 0 || !target->is_host, &target->network[l]),
            "level %d of \"network\"", l + 1));
    return TG_OK;
}

static tg_status read_constants(json_t *stated, tg_target *target) {
    tg_constants_reset(target->constants);
    if (!stated) return TG_OK;
    figure table[TG_CONSTANT_COUNT];
    for (int c = 0; c < TG_CONSTANT_COUNT; c++) table[c] = constant_figure(c);
    TG_TRY(check_keys(stated, "\"constants\"", NULL, table, TG_CONSTANT_COUNT));
    for (int c = 0; c < TG_CONSTANT_COUNT; c++) TG_TRY(read_figure(stated, &table[c], target->constants));
    return TG_OK;
}

static void share_large_memory(tg_target *target) {
    target->tile_bytes = tg_clamp(target->large_memory_bytes / target->tile_count, 1, MAX_TILE_BYTES);
    target->memory_bytes = target->large_memory_bandwidth / target->tile_count / target->clock_hz;
    target->exchange_bytes = target->memory_bytes;
}

static tg_status read_figures(const json_t *root, tg_target *target) {
    for (const figure *one = figures; one < figures + TG_COUNT_OF(figures); one++)
        if (!(one->traits & OF_TILE_MEMORY)) TG_TRY(read_figure(root, one, target));
    for (const figure *one = figures; one < figures + TG_COUNT_OF(figures); one++) {
        if (!(one->traits & OF_TILE_MEMORY)) continue;
        if (!target->tensors_in_large_memory)
            TG_TRY(read_figure(root, one, target));
        else if (json_object_get(root, one->key))
            return tg_fail(TG_INVALID,
                           "its tensors live in the large memory, from which \"%s\" follows; set "
                           "\"large_memory_bytes\" or \"large_memory_bandwidth\" instead",
                           one->key);
    }
    if (target->large_memory_bytes > 0 && target->large_memory_bandwidth == 0)
        return tg_fail(TG_INVALID, "it has a large memory, but no \"large_memory_bandwidth\"; add it");
    if (!target->tensors_in_large_memory) return TG_OK;
    if (target->large_memory_bytes == 0 || target->is_host)
        return tg_fail(TG_INVALID, "\"tensors_in_large_memory\" is for a device with \"large_memory_bytes\", "
                                   "and not for the host; add that, or leave it out");
    share_large_memory(target);
    return TG_OK;
}

static tg_status check_together(const tg_target *target) {
    if (target->code_bytes >= target->tile_bytes)
        return tg_fail(TG_INVALID,
                       "\"code_bytes\" is %" PRId64 ", which leaves nothing of a tile's %" PRId64
                       " bytes; lower it",
                       target->code_bytes, target->tile_bytes);
    if (target->alignment & (target->alignment - 1))
        return tg_fail(TG_INVALID, "\"alignment\" is %d; make it a power of two", target->alignment);
    if (target->panel_width % NARROWEST_PANEL)
        return tg_fail(TG_INVALID, "\"panel_width\" is %d; make it a multiple of %d", target->panel_width,
                       NARROWEST_PANEL);
    return TG_OK;
}

static bool says(const json_t *description, const char *key) {
    return json_number_value(json_object_get(description, key)) != 0;
}

/* Gives `root` the figures and constants of its base that it lacks. A network is taken whole. */
static tg_status inherit(const tg_target *host, json_t *root) {
    const json_t *base = json_object_get(root, "base");
    if (!base) return TG_OK;
    const tg_preset *preset = find_preset(json_string_value(base));
    json_auto_t *inherited = NULL;
    if (preset)
        TG_TRY(tg_json_parse(preset->json, TARGET_VERSION, &inherited));
    else if (host && json_is_string(base) && strcmp(json_string_value(base), "host") == 0)
        inherited = tg_target_describe(host);
    else
        return tg_fail(TG_INVALID, "\"base\" must be one of host, %s", preset_names().text);
    if (!inherited) return tg_fail_no_memory();
    json_object_del(inherited, "name");
    /* A host's network and constants are of other kinds than an accelerator's. */
    if (preset && says(root, "is_host")) {
        json_object_del(inherited, "network");
        json_object_del(inherited, "constants");
    }
    if (json_object_update_recursive(inherited, root) != 0 || json_object_update(root, inherited) != 0)
        return tg_fail_no_memory();
    return TG_OK;
}

static tg_status read_target(const tg_target *host, json_t *root, tg_target *out_target) {
    static const char *const others[] = {"version", "name", "base", "comment", "network", "constants", NULL};
    TG_TRY(check_keys(root, "a target", others, figures, TG_COUNT_OF(figures)));
    TG_TRY(inherit(host, root));
    tg_target target = {.name = "custom", .alignment = 8, .panel_width = NARROWEST_PANEL};
    const json_t *name = json_object_get(root, "name");
    if (name && (json_string_length(name) == 0 || json_string_length(name) >= sizeof target.name))
        return tg_fail(TG_INVALID, "\"name\" must be a string of 1 to %zu bytes", sizeof target.name - 1);
    if (name) memcpy(target.name, json_string_value(name), json_string_length(name) + 1);
    TG_TRY(read_figures(root, &target));
    TG_TRY(read_network(json_object_get(root, "network"), &target));
    TG_TRY(read_constants(json_object_get(root, "constants"), &target));
    TG_TRY(check_together(&target));
    if (target.lane_count == 0 || target.lane_count > target.tile_count)
        target.lane_count = target.tile_count;
    if (target.is_host) complete_host(&target);
    *out_target = target;
    return TG_OK;
}

tg_status tg_target_load(const tg_target *host, const char *name, tg_target *out_target) {
    const tg_preset *preset = find_preset(name);
    const char *text = name[0] == '{' ? name : NULL;
    if (preset) text = preset->json;
    if (!text && !strpbrk(name, "./") && access(name, F_OK) != 0)
        return tg_fail(TG_INVALID, "there is no target '%s'; use host, %s or a JSON file", name,
                       preset_names().text);
    json_t *root = NULL;
    tg_status status =
        text ? tg_json_parse(text, TARGET_VERSION, &root) : tg_json_read(name, TARGET_VERSION, &root);
    if (status == TG_OK) status = read_target(host, root, out_target);
    json_decref(root);
    return tg_explain(status, "target %s", name);
}

tg_status tg_target_source(const char *name, json_t **out_root) {
    if (find_preset(name) || strcmp(name, "host") == 0) {
        *out_root = json_pack("{s:i, s:s, s:s}", "version", TARGET_VERSION, "name", name, "base", name);
    } else {
        TG_TRY((name[0] == '{' ? tg_json_parse : tg_json_read)(name, TARGET_VERSION, out_root));
        *out_root = tg_json_with(*out_root, "version", json_integer(TARGET_VERSION));
    }
    return *out_root ? TG_OK : tg_fail_no_memory();
}

static json_t *with_figure(json_t *object, const figure *one, const void *fields) {
    double value = tg_load_real((const char *)fields + one->offset, one->type, 0);
    if (value < one->lowest) return object; /* it was left out */
    return tg_json_with(object, one->key,
                        one->type == TG_F64 ? json_real(value) : json_integer((json_int_t)value));
}

json_t *tg_target_describe(const tg_target *target) {
    json_t *root = json_pack("{s:i, s:s}", "version", TARGET_VERSION, "name", target->name);
    for (const figure *one = figures; one < figures + TG_COUNT_OF(figures); one++)
        if (!(one->traits & OF_TILE_MEMORY && target->tensors_in_large_memory))
            root = with_figure(root, one, target);
    json_t *levels = json_array();
    for (int32_t l = 0; l < target->level_count; l++) {
        json_t *level = json_object();
        for (int i = 0; i < TG_COUNT_OF(level_figures); i++)
            level = with_figure(level, &level_figures[i], &target->network[l]);
        levels = tg_json_append(levels, level);
    }
    json_t *constants = json_object();
    for (int c = 0; c < TG_CONSTANT_COUNT; c++)
        if (tg_constant_applies(target, (tg_constant)c))
            constants = tg_json_with(constants, tg_constant_infos[c].key, json_real(target->constants[c]));
    return tg_json_with(tg_json_with(root, "network", levels), "constants", constants);
}

void tg_target_keep_decisive(json_t *description) {
    unsigned dropped = DECIDES_NO_BIT;
    if (!says(description, "tensors_in_large_memory")) dropped |= OF_LARGE_MEMORY;
    if (!says(description, "is_host") && !says(description, "compiles_by_rates")) dropped |= RATE;
    for (const figure *one = figures; one < figures + TG_COUNT_OF(figures); one++)
        if (one->traits & dropped) json_object_del(description, one->key);
    json_object_del(description, "version");
    json_object_del(description, "network");
    json_object_del(description, "constants");
}

tg_status tg_target_override(tg_target *target, int64_t tile_count, int64_t tile_bytes) {
    if (tile_count < 0 || tile_count > TG_MAX_TILES)
        return tg_fail(TG_INVALID, "a device cannot have %" PRId64 " tiles; use 1 to %d", tile_count,
                       TG_MAX_TILES);
    if (tile_bytes < 0 || tile_bytes > MAX_TILE_BYTES)
        return tg_fail(TG_INVALID, "a tile cannot have %" PRId64 " bytes; use 1 to %" PRId64, tile_bytes,
                       MAX_TILE_BYTES);
    if (tile_count) {
        if (target->is_host)
            target->tile_bytes =
                tg_clamp(target->tile_bytes * target->tile_count / tile_count, 1, MAX_TILE_BYTES);
        else
            target->lane_count = (int32_t)tile_count;
        target->tile_count = (int32_t)tile_count;
        if (target->tensors_in_large_memory) share_large_memory(target);
    }
    if (tile_bytes && tile_bytes < target->tile_bytes)
        target->code_bytes = tg_min(target->code_bytes, tile_bytes / 2);
    if (tile_bytes) target->tile_bytes = tile_bytes;
    if (tile_bytes && target->tensors_in_large_memory)
        target->large_memory_bytes = tg_min(tile_bytes * target->tile_count, MAX_LARGE_BYTES);
    return TG_OK;
}
