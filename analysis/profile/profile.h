/* Inside a profile. Whatever it is made from, it has a chain of layers with their costs, and a schedule.
 *
 * outline.c takes the names and shapes from a plan, and planned.c the modelled costs and the memory.
 * collect.c collects a recording, from which measure.c puts measured costs in the modelled ones' place.
 * scenario.c simulates costs, as they are and as findings.c would change them. The rest writes it all down.
 *
 * Times are in seconds. */
#ifndef TG_ANALYSIS_PROFILE_PROFILE_H
#define TG_ANALYSIS_PROFILE_PROFILE_H

#include <jansson.h>

#include "analysis/plan/plan.h"
#include "analysis/profile/chart.h"
#include "runtime/executor/recorder.h"

enum { TG_PROFILE_VERSION = 1 };

/* What a device is doing, or is held up by. */
typedef enum tg_step_part {
    TG_PART_COMPUTE,
    TG_PART_EXCHANGE, /* between its tiles */
    TG_PART_TRANSFER, /* to or from another device, or a stream */
    TG_PART_DATA,     /* the step's rows have not come */
    TG_PART_HOST,
    TG_PART_WAITING,
    TG_PART_COUNT
} tg_step_part;

typedef struct tg_step_parts {
    double seconds[TG_PART_COUNT];
} tg_step_parts;

/* A device's time, by kind of bar: for one micro-batch, but an update's for a step. A backward bar is its two
 * gradients, and has no time of its own. */
typedef struct tg_times {
    double seconds[TG_BAR_KINDS];
} tg_times;

typedef struct tg_profile_layer {
    const char *name;
    int32_t stage;
    bool can_start_stage; /* --split would find it by its name */
    tg_times times;
    double link;             /* the delay of a cut after it */
    double activation, kept; /* as in tg_stage_cost */
    double flops;            /* in a step of one replica */
    double core_seconds;     /* likewise: added up over the cores, or the lanes, that shared the work */
} tg_profile_layer;

typedef struct tg_profile_stage {
    int32_t device, first_layer;
    tg_times transfers;
} tg_profile_stage;

/* What an instruction of the program is. */
typedef struct tg_activity {
    const char *name; /* NULL for one that does no work */
    tg_step_part part;
    tg_bar_kind kind;
    int32_t device, stage, layer; /* a transfer has no layer */
    bool receives;
    int32_t call; /* of a call: its place among the profile's calls */
} tg_activity;

/* An event of the trace, on the first rank's clock. */
typedef struct tg_traced {
    tg_trace_event event;
    int32_t step; /* of the window */
    int32_t track, rank, worker;
} tg_traced;

typedef struct tg_profile_rank {
    int32_t worker_count;
    tg_step_marks *steps;
    double between; /* the host's usual time from one step to the next */
} tg_profile_rank;

typedef struct tg_recording {
    int32_t step_count; /* 0 when nothing was measured */
    int32_t rank_count, worker_count;
    tg_profile_rank *ranks;
    int32_t *rank_of_track;
    tg_traced *events; /* by step, track and time */
    int64_t event_count;
    tg_chart *charts; /* by step */
    int32_t median_step;
    bool has_own_workers; /* no device shares a core with another */
    bool is_crowded;      /* there are more devices than cores */
    bool is_isolated;
    double worker_busy_share;
    int64_t steal_count, sleep_count;
} tg_recording;

enum { TG_LIVE_POINTS = 400, TG_OCCUPANCY_POINTS = 512 };

/* One device's memory, as the plan has it. */
typedef struct tg_profile_memory {
    int64_t *tile_bytes;
    double *tile_seconds; /* of computing, in a step */
    int32_t fullest_tile;
    tg_plan_moment *live; /* in a long program, each is the fullest of a few */
    int32_t live_count;
    tg_peak_buffers peak;
    int64_t offloaded_bytes; /* in its large memory */
} tg_profile_memory;

struct tg_profile {
    tg_heap heap;
    const char *model; /* NULL for a schedule alone */
    const char *schedule_name, *target_name;
    tg_target target;
    tg_schedule_shape shape;
    int32_t replica_count; /* times the members of a tensor-parallel group, which each have tracks */
    int64_t micro_batch;
    bool trains, recomputes;
    bool updates_together; /* no device's update starts before all have finished their actions */

    tg_profile_layer *layers;
    int32_t layer_count;
    bool has_layers; /* or else each of them is a stage */
    tg_profile_stage *stages;
    tg_activity *activities; /* by instruction */
    tg_bar *calls;           /* of one replica, with no times, device after device */
    int32_t activity_count, call_count;

    /* Measured if there is a recording. */
    double step_seconds;
    double data_seconds, host_seconds; /* in which all devices stand still */
    tg_step_parts *parts;              /* by track */
    int32_t track_count;
    double peak_flops;        /* of a core, or a lane */
    double flops, lane_count; /* of a step, and the cores or lanes that it has, in the whole job */
    int64_t tokens_per_row;   /* 0 unless the model reads sequences of integers */
    int32_t tensor_parallel;

    tg_recording recording;
    tg_chart simulated;        /* on the layers' costs */
    tg_chart modelled;         /* beside a recording: on the target's costs */
    tg_profile_memory *memory; /* by device; NULL for a schedule alone */
    /* By device, at even intervals of the simulated step: bytes, or for a schedule alone micro-batches. */
    double *occupancy;
    bool fits;

    bool is_advised;  /* findings were looked for */
    tg_layout layout; /* what the findings differ from */
    TG_LIST(tg_finding) findings;
    char *json;
    const char *summary;
};

static inline bool tg_profile_is_measured(const tg_profile *profile) {
    return profile->recording.step_count > 0;
}

/* Where an activity's time counts. */
static inline tg_times *tg_activity_times(tg_profile *profile, const tg_activity *activity) {
    return activity->layer == TG_NONE ? &profile->stages[activity->stage].transfers
                                      : &profile->layers[activity->layer].times;
}

/* The call that an event runs under. It must have one. */
static inline const tg_bar *tg_event_call(const tg_profile *profile, const tg_trace_event *event) {
    return &profile->calls[profile->activities[event->tag.call].call];
}

/* The devices' mean, and its waiting as a share of the time in which the host does not hold them up. */
tg_step_parts tg_profile_mean_parts(const tg_profile *profile);
double tg_profile_idle_share(const tg_profile *profile);

/* A copy in the profile's heap that is UTF-8, with no control characters. NULL stands for "". */
const char *tg_profile_text(tg_profile *profile, const char *text);

tg_status tg_profile_outline(tg_profile *profile, const tg_plan *plan, const tg_options *options);
tg_status tg_profile_take_plan(tg_profile *profile, const tg_plan *plan);
/* These find the occupancy, once the simulated chart is there. A timeline's times are in milliseconds. */
tg_status tg_profile_follow_plan(tg_profile *profile, const tg_plan *plan);
tg_status tg_profile_follow_timeline(tg_profile *profile, const tg_schedule *schedule,
                                     const tg_timeline *timeline);
/* Under MPI all ranks call it together. */
tg_status tg_profile_collect(tg_profile *profile, const tg_executor *executor);
tg_status tg_profile_measure(tg_profile *profile);
/* What one core of this machine can do in f32 products, measured in a few milliseconds. */
tg_status tg_measure_peak_flops(tg_isa isa, double *out_flops);

/* NULL if memory runs out. */
json_t *tg_profile_document(const tg_profile *profile);
json_t *tg_profile_costs(const tg_profile *profile);
tg_status tg_profile_summarize(tg_profile *profile);
/* A tg_file_writer, whose context is the profile. */
tg_status tg_profile_write_trace(FILE *file, void *context);

/* "2.31 ms" and "1.5 MiB": the text lasts to the end of the statement. */
typedef struct tg_figure {
    char text[32];
} tg_figure;
tg_figure tg_time_text(double seconds);
tg_figure tg_bytes_text(int64_t bytes);

#endif
