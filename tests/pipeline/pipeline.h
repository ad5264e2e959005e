/* What the pipeline tests share. */
#ifndef TG_TESTS_PIPELINE_H
#define TG_TESTS_PIPELINE_H

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "tegula/schedule.h"
#include "tests/support/check.h"
#include "tests/support/elements.h"
#include "tests/support/scratch.h"

#define assert_close(actual, expected, tolerance) assert_near(#actual, actual, expected, tolerance)

/* Rows of tables 5 and 9 of Qi et al., "Zero Bubble Pipeline Parallelism" (ICLR 2024), as bubble rates. */
static const struct paper_row {
    int32_t devices, micro_batches;
    tg_stage_cost cost;
    double one_f_one_b, zb_h1, zb_h2, zb_2p;
} paper_rows[] __attribute__((unused)) = {
    {8, 24, {18.522, 18.086, 9.337, 0.601, 1, 0.366}, 0.2431, 0.1585, 0.1083, 0.0433},
    {8, 32, {29.802, 29.428, 19.530, 0.577, 1, 0.432}, 0.1898, 0.1045, 0.0559, 0.0022},
    {16, 128, {11.325, 11.308, 8.109, 0.378, 1, 0.432}, 0.1251, 0.0576, 0.0266, 0.0028},
    {32, 96, {10.419, 10.207, 7.715, 0.408, 1, 0.432}, 0.2646, 0.1421, 0.0641, 0.0038},
};

static inline tg_schedule_options options_for(int32_t devices, int32_t micro_batches, int32_t chunks,
                                              tg_stage_cost cost) {
    tg_schedule_options options;
    tg_schedule_options_init(&options);
    options.devices = devices;
    options.micro_batches = micro_batches;
    options.chunks = chunks;
    options.device_cost = cost;
    return options;
}

static inline tg_timeline *timeline_of(const char *name, const tg_schedule_options *options) {
    tg_schedule *schedule = NULL;
    tg_timeline *timeline = NULL;
    assert_ok(tg_schedule_create(name, options, &schedule));
    assert_ok(tg_schedule_simulate(schedule, options, &timeline));
    tg_schedule_destroy(schedule);
    return timeline;
}

static inline void assert_same_actions(const tg_schedule *a, const tg_schedule *b) {
    assert_int_equal(tg_schedule_device_count(a), tg_schedule_device_count(b));
    for (int32_t d = 0; d < tg_schedule_device_count(a); d++) {
        int32_t count = 0;
        int32_t other_count = 0;
        const tg_action *actions = tg_schedule_actions(a, d, &count);
        const tg_action *others = tg_schedule_actions(b, d, &other_count);
        assert_int_equal(count, other_count);
        assert_memory_equal(actions, others, (size_t)count * sizeof *actions);
    }
}

/* In the scratch folder. */
#define SCRATCH_FILE "./written"

static inline const char *file_with(const char *text) {
    FILE *file = fopen(SCRATCH_FILE, "wb");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
    return SCRATCH_FILE;
}

#endif
