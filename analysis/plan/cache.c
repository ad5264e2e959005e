#include "analysis/plan/cache.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"
#include "tegula/data.h"

enum { CACHE_VERSION = 1, MOST_ENTRIES = 8192, LIFE_SECONDS = 24 * 60 * 60, DIGITS = 17 };

typedef struct key_text {
    char text[17];
} key_text;

static key_text text_of(uint64_t key) {
    key_text result;
    snprintf(result.text, sizeof result.text, "%016" PRIx64, key);
    return result;
}

static void choose_path(const char *cpu_model, tg_isa isa, tg_timing_cache *cache) {
    const char *folder = getenv("XDG_CACHE_HOME");
    bool is_given = folder && folder[0] == '/';
    if (!is_given) folder = getenv("HOME");
    if (!folder || folder[0] != '/') return;
    int length = snprintf(cache->path, sizeof cache->path, "%s%s/tegula/calibration-%s-%s.json", folder,
                          is_given ? "" : "/.cache", tg_isa_name(isa), text_of(tg_hash_text(cpu_model)).text);
    if (length >= (int)sizeof cache->path) cache->path[0] = '\0';
}

static bool is_current(const json_t *root) {
    const char *version = json_string_value(json_object_get(root, "tegula"));
    double age = (double)time(NULL) - json_number_value(json_object_get(root, "started"));
    const json_t *timings = json_object_get(root, "timings");
    return version && strcmp(version, tg_version()) == 0 && age >= 0 && age < LIFE_SECONDS &&
           json_is_object(timings) && json_object_size(timings) < MOST_ENTRIES;
}

/* Anything else at that path might never answer a read. */
static bool is_plain_file(const char *path) {
    struct stat about;
    return stat(path, &about) == 0 && S_ISREG(about.st_mode);
}

static json_t *read_current(const char *path) {
    json_auto_t *root = NULL;
    if (!is_plain_file(path) || tg_json_read(path, CACHE_VERSION, &root) != TG_OK) return NULL;
    return is_current(root) ? json_incref(root) : NULL;
}

tg_status tg_timing_cache_open(const char *cpu_model, tg_isa isa, bool starts_empty,
                               tg_timing_cache *out_cache) {
    tg_timing_cache *cache = out_cache;
    *cache = (tg_timing_cache){.has_changed = starts_empty};
    choose_path(cpu_model, isa, cache);
    if (!starts_empty) cache->root = read_current(cache->path);
    if (!cache->root)
        cache->root = json_pack("{s:i, s:s, s:I, s:{}}", "version", CACHE_VERSION, "tegula", tg_version(),
                                "started", (json_int_t)time(NULL), "timings");
    cache->timings = json_object_get(cache->root, "timings");
    return cache->root ? TG_OK : tg_fail_no_memory();
}

static tg_status write_root(FILE *file, void *root) {
    return json_dumpf(root, file, JSON_REAL_PRECISION(DIGITS)) == 0 ? TG_OK : tg_fail_no_memory();
}

static tg_status save(tg_timing_cache *cache) {
    char *last_slash = strrchr(cache->path, '/');
    *last_slash = '\0';
    tg_status status = tg_folder_make(cache->path);
    *last_slash = '/';
    TG_TRY(status);
    if (!is_plain_file(cache->path) && access(cache->path, F_OK) == 0)
        return tg_fail(TG_IO_ERROR, "%s is not a file", cache->path);
    return tg_file_replace(cache->path, write_root, cache->root);
}

void tg_timing_cache_close(tg_timing_cache *cache) {
    if (cache->root && cache->has_changed && cache->path[0] && save(cache) != TG_OK)
        tg_log(TG_LOG_DEBUG, "the calibration was not cached: %s", tg_last_error());
    json_decref(cache->root);
    cache->root = cache->timings = NULL;
}

static bool is_plausible(double seconds) {
    return seconds > 1e-12 && seconds < LIFE_SECONDS;
}

tg_timing tg_timing_cache_get(const tg_timing_cache *cache, uint64_t key) {
    tg_timing timing = {0};
    double when = 0;
    json_t *entry = json_object_get(cache->timings, text_of(key).text);
    if (json_unpack(entry, "[FFF]", &timing.seconds, &timing.guessed_seconds, &when) != 0 ||
        !is_plausible(timing.seconds) || !is_plausible(timing.guessed_seconds))
        return (tg_timing){0};
    timing.age = fabs((double)time(NULL) - when);
    return timing;
}

tg_status tg_timing_cache_put(tg_timing_cache *cache, uint64_t key, double seconds, double guessed_seconds) {
    json_t *entry = json_pack("[ffI]", seconds, guessed_seconds, (json_int_t)time(NULL));
    cache->has_changed = true;
    return json_object_set_new(cache->timings, text_of(key).text, entry) == 0 ? TG_OK : tg_fail_no_memory();
}
