/* The inside of a schedule, for the files that make, check and simulate one. A maker fills `actions`,
 * `first` and `pairs`; tg_schedule_validate derives the rest. */
#ifndef TG_SCHEDULER_PIPELINE_SCHEDULE_H
#define TG_SCHEDULER_PIPELINE_SCHEDULE_H

#include "base/alloc.h"
#include "tegula/schedule.h"

/* The most stages times micro-batches. Far above real use, and it keeps a schedule under a gigabyte. */
enum { TG_SCHEDULE_MAX_CELLS = 1 << 22 };
/* Of one micro-batch on one stage: the forward and the two gradients, numbered as tg_action_kind. */
enum { TG_ACTION_PARTS = 3 };
/* Of a file of costs. */
enum { TG_COSTS_VERSION = 1 };

/* Sums over all of a schedule's actions stay finite below this. */
#define TG_LARGEST_COST 1e100
/* The letters of tg_action_kind. */
#define TG_ACTION_LETTERS "FIWBROL"

struct tg_schedule {
    int32_t device_count, stage_count, micro_batch_count;
    TG_LIST(tg_action) actions; /* device after device */
    int32_t *first;             /* device d runs actions [first[d], first[d + 1]) */
    TG_LIST(int32_t) pairs;     /* the actions that are to overlap with the next */

    int32_t *stage_device, *stash_count; /* by stage */
    /* By action. */
    int32_t *device;
    int32_t *input;    /* the action whose result it reads, or -1 */
    int32_t *restorer; /* of a forward or its input gradient: their recomputation or reload, or -1 */
    bool *opens_pair; /* those of `pairs` that can: a forward and a backward, neither waiting for the other */
    int32_t *order;   /* the actions, in an order in which they could run one at a time, pairs together */
    int32_t chunks;   /* the most stages on one device */
    bool ascends, is_bidirectional, evicts;
};

/* In a bidirectional schedule, this many micro-batches start from device 0, and the rest from the last. */
static inline int32_t tg_downward_count(int32_t micro_batches) {
    return micro_batches - micro_batches / 2;
}

static inline bool tg_passes_gradient(tg_action_kind kind) {
    return kind == TG_ACTION_INPUT_GRADIENT || kind == TG_ACTION_BACKWARD;
}

/* Whether the action starts and sends together with the next. DualPipe's pairs always do. */
static inline bool tg_runs_as_pair(const tg_schedule *schedule, const tg_schedule_options *options,
                                   int32_t index) {
    return schedule->opens_pair[index] && (options->overlap > 0 || schedule->is_bidirectional);
}

/* It runs on the link to the host, and takes none of the device's time. */
static inline bool tg_is_copy(tg_action_kind kind) {
    return kind == TG_ACTION_OFFLOAD || kind == TG_ACTION_RELOAD;
}

TG_DEFINE_OWNED(tg_schedule)
TG_DEFINE_OWNED(tg_timeline)
TG_DEFINE_OWNED(tg_costs)

/* Without actions. NULL when out of memory. */
tg_schedule *tg_schedule_new(const tg_schedule_shape *shape);

/* `columns` gives each action's column in a file, for messages; it is NULL for a generated schedule. */
tg_status tg_schedule_validate(tg_schedule *schedule, const int32_t *columns);

/* Checks a caller's options, and fills in what an older caller's lack. */
tg_status tg_schedule_options_read(const tg_schedule_options *given, tg_schedule_options *out_options);

/* Reads a cell in capitals. Gives the number of its actions, or -1 when it is not valid. */
int tg_schedule_parse_cell(const char *text, tg_action out_actions[2]);
tg_status tg_schedule_read_csv(const char *path, tg_schedule **out_schedule);

/* "2F0": `tg_action_text(action).text` lasts to the end of the statement. */
typedef struct tg_action_string {
    char text[24];
} tg_action_string;
tg_action_string tg_action_text(tg_action action);

struct tg_schedule_builder;

/* A named schedule. */
typedef struct tg_generator {
    const char *name;
    int32_t chunks;      /* the default */
    const char *instead; /* what to use for other numbers of chunks; NULL when this takes any */
    void (*fill_device)(struct tg_schedule_builder *builder); /* NULL for `auto`, which is the last */
} tg_generator;

/* It is not among those that are listed, since it cannot train. */
extern const tg_generator tg_dualpipe;

/* NULL past the last. */
const tg_generator *tg_generator_at(int32_t index);
tg_status tg_schedule_generate(const tg_generator *generator, const tg_schedule_shape *shape,
                               tg_schedule **out_schedule);

/* `auto`. */
tg_status tg_schedule_search(const tg_schedule_shape *shape, const tg_schedule_options *options,
                             tg_schedule **out_schedule);

/* `auto` with pairs or an eviction. */
tg_status tg_schedule_search_variants(const tg_schedule_shape *shape, const tg_schedule_options *options,
                                      tg_schedule **out_schedule);

/* Replaces the schedule by one with the options' eviction. It comes as near to the limits as it can. */
tg_status tg_schedule_evict(const tg_schedule_options *options, tg_schedule **schedule);

/* The size of one unit of peak_activations. */
double tg_activation_unit(const tg_stage_cost *costs, const tg_schedule_shape *shape);
/* The limit on a device's peak size; INFINITY if the options give none. */
double tg_size_limit(const tg_schedule_options *options, double unit, int32_t device);

/* When a micro-batch that has the devices to itself starts each stage's forward and input gradient. */
void tg_time_lone_micro_batch(const tg_stage_cost *costs, int32_t stage_count, double *out_forward_start,
                              double *out_gradient_start);

typedef struct tg_placed_stages {
    tg_schedule_shape shape;
    const int32_t *stage_device;
    const tg_stage_cost *costs; /* resolved */
    bool is_bidirectional;
    double overlap;
} tg_placed_stages;

/* Lower bounds for any order of their actions, by tg_schedule_objective. */
tg_status tg_schedule_bounds(const tg_placed_stages *stages, double out_bounds[2]);

/* Costs of layers, or without names of stages, for torch.distributed.pipelining: its first stage does nothing
 * for an I, and its whole backward pass for the W. `path` is for messages. */
tg_status tg_costs_for_pytorch(const char *path, const char *const *names, const tg_stage_cost *entries,
                               int32_t count, tg_costs **out_costs);

tg_status tg_stage_cost_check(const tg_stage_cost *cost);
/* The options' costs for each stage, checked, with no link delay between stages that share a device. */
tg_status tg_stage_costs_resolve(const tg_schedule_options *options, int32_t stage_count,
                                 const int32_t *stage_device, tg_stage_cost *out_costs);

static inline double tg_action_time(const tg_stage_cost *cost, tg_action_kind kind) {
    if (tg_is_copy(kind)) return 0;
    if (kind == TG_ACTION_FORWARD || kind == TG_ACTION_RECOMPUTE) return cost->forward;
    if (kind == TG_ACTION_INPUT_GRADIENT) return cost->input_gradient;
    return cost->weight_gradient + (kind == TG_ACTION_BACKWARD ? cost->input_gradient : 0);
}

/* What an F, I, W or B adds to its device's memory, if nothing is evicted. */
static inline double tg_action_growth(const tg_stage_cost *cost, tg_action_kind kind) {
    if (kind == TG_ACTION_FORWARD) return cost->activation;
    if (kind == TG_ACTION_INPUT_GRADIENT) return -cost->activation * (1 - cost->kept);
    return -cost->activation * (kind == TG_ACTION_BACKWARD ? 1 : cost->kept);
}

/* From the end of the action's input to when it may start. The last stage's link is 0. */
static inline double tg_action_delay(const tg_stage_cost *costs, tg_action_kind kind, int32_t stage) {
    if (kind == TG_ACTION_FORWARD) return stage > 0 ? costs[stage - 1].link : 0;
    return tg_passes_gradient(kind) ? costs[stage].link : 0;
}

#endif
