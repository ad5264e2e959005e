/* A profile in a few lines of text. */
#include <math.h>

#include "analysis/profile/scenario.h"

enum { LISTED_FINDINGS = 3, LISTED_LAYERS = 3 };

tg_figure tg_time_text(double seconds) {
    tg_figure figure;
    double scale = seconds >= 0.9995 ? 1 : seconds >= 1e-4 ? 1e3 : 1e6;
    snprintf(figure.text, sizeof figure.text, "%.3g %s", seconds * scale,
             scale == 1     ? "s"
             : scale == 1e3 ? "ms"
                            : "us");
    return figure;
}

tg_figure tg_bytes_text(int64_t bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)bytes;
    int unit = 0;
    for (; value >= 1024 && unit + 1 < TG_COUNT_OF(units); unit++) value /= 1024;
    tg_figure figure;
    snprintf(figure.text, sizeof figure.text, "%.4g %s", value, units[unit]);
    return figure;
}

tg_step_parts tg_profile_mean_parts(const tg_profile *profile) {
    tg_step_parts mean = {0};
    for (int32_t t = 0; t < profile->track_count; t++)
        for (int part = 0; part < TG_PART_COUNT; part++)
            mean.seconds[part] += profile->parts[t].seconds[part] / profile->track_count;
    return mean;
}

double tg_profile_idle_share(const tg_profile *profile) {
    double seconds = profile->step_seconds - profile->data_seconds - profile->host_seconds;
    return seconds > 0 ? fmin(tg_profile_mean_parts(profile).seconds[TG_PART_WAITING] / seconds, 1) : 0;
}

/* Adds to the summary, which becomes NULL if memory runs out. */
#define ADD(profile, format, ...)                                                                            \
    ((profile)->summary =                                                                                    \
         (profile)->summary ? tg_heap_format(&(profile)->heap, "%s" format, (profile)->summary, __VA_ARGS__) \
                            : NULL)

static void tell_parts(tg_profile *profile) {
    static const char *const names[TG_PART_COUNT] = {"compute",          "exchange", "transfer",
                                                     "waiting for data", "host",     "waiting"};
    tg_step_parts mean = tg_profile_mean_parts(profile);
    const char *separator = ":";
    ADD(profile, "a step takes %s, %s", tg_time_text(profile->step_seconds).text,
        tg_profile_is_measured(profile) ? "measured" : "modelled");
    for (int part = 0; part < TG_PART_COUNT; part++) {
        double share = mean.seconds[part] / profile->step_seconds;
        if (!(share >= 0.005)) continue;
        ADD(profile, "%s %s %.0f%%", separator, names[part], 100 * share);
        separator = ",";
    }
    if (tg_profile_is_measured(profile) && profile->track_count > 1)
        ADD(profile, "\nsimulated on the measured costs, with no core shared: %s, %.0f%% idle",
            tg_time_text(profile->simulated.seconds).text, 100 * profile->simulated.idle_share);
}

static void tell_layers(tg_profile *profile) {
    const tg_profile_layer *layers = profile->layers;
    double total = 0;
    for (int32_t l = 0; l < profile->layer_count; l++) total += layers[l].core_seconds;
    double ceiling = INFINITY;
    for (int place = 0; place < LISTED_LAYERS; place++) {
        const tg_profile_layer *next = NULL;
        for (const tg_profile_layer *layer = layers; layer < layers + profile->layer_count; layer++)
            if (layer->core_seconds < ceiling && layer->core_seconds > (next ? next->core_seconds : 0))
                next = layer;
        if (!next) return;
        ADD(profile, "%s%s (%.0f%%)", place ? ", " : "\nslowest layers: ", next->name,
            100 * next->core_seconds / total);
        ceiling = next->core_seconds;
    }
}

static void tell_findings(tg_profile *profile) {
    if (profile->is_advised && profile->findings.count == 0)
        ADD(profile, "\n%s", "no change is predicted to save 3% of the step");
    for (int32_t i = 0; i < tg_min(profile->findings.count, LISTED_FINDINGS); i++) {
        const tg_finding *finding = &profile->findings.items[i];
        ADD(profile, "\n%d. %s", i + 1, finding->title);
        if (finding->cost_ms > 0) ADD(profile, " (%s a step)", tg_time_text(finding->cost_ms / 1e3).text);
        if (finding->flags[0]) ADD(profile, "\n   try %s", finding->flags);
        if (finding->saving > 0) ADD(profile, " (predicted to save %.0f%%)", 100 * finding->saving);
    }
}

tg_status tg_profile_summarize(tg_profile *profile) {
    profile->summary = "";
    tell_parts(profile);
    tell_layers(profile);
    tell_findings(profile);
    return profile->summary ? TG_OK : TG_NO_MEMORY;
}
