/* Networks, launches and overlap against closed forms, and the property that better figures are never slower.
 */
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/size.h"
#include "tegula/target.h"
#include "tests/plan/planning.h"

#define assert_within(actual, expected, share) assert_true(fabs((actual) / (expected)-1) <= (share))

/* A GPU on which nothing takes any time, until `changes` say so. Release the text with free. */
static char *gpu_with(const char *changes) {
    json_auto_t *target = json_loads(
        "{\"version\": 2, \"tile_count\": 4, \"clock_hz\": 1e12, \"f32_flops\": 1e9, \"f16_flops\": 1e9,"
        "\"vector_operations\": 1e9, \"sync_cycles\": 0, \"link_bandwidth\": 1e18, \"link_latency\": 0,"
        "\"host_bandwidth\": 1e18, \"host_latency\": 0, \"large_memory_bytes\": 1e10,"
        "\"large_memory_bandwidth\": 1e18, \"tensors_in_large_memory\": true}",
        0, NULL);
    assert_int_equal(json_object_update_new(target, json_loads(changes, 0, NULL)), 0);
    return json_dumps(target, 0);
}

static tg_plan_summary on_gpu_with(subject *s, const char *changes) {
    char *target = gpu_with(changes);
    s->machine.target = target;
    tg_plan_summary summary = subject_summary(s);
    free(target);
    return summary;
}

static double bytes_of_one(const tg_plan_summary *summary) {
    return (double)summary->link_bytes / summary->replica_count;
}

#define NODES_OF_4 "\"network\": [{\"size\": 4, \"bandwidth\": 1e6, \"latency\": 0}"

TEST(a_collective_crosses_each_uplink_once) {
    subject s;
    subject_open(&s, "mlp:layers=2,width=256", NULL, 0);
    s.options.replicas = 4;
    tg_plan_summary inside = on_gpu_with(&s, "{\"link_bandwidth\": 1e8, " NODES_OF_4 "]}");
    assert_within(inside.step_seconds, bytes_of_one(&inside) / 1e8, 1e-3);
    /* The gradients, and then the weights. */
    const double both = bytes_of_one(&inside) * 4 / 3;
    s.options.replicas = 16;
    assert_within(on_gpu_with(&s, "{" NODES_OF_4 "]}").step_seconds, both * 15 / 16 / 1e6, 0.01);
    assert_within(
        on_gpu_with(&s, "{" NODES_OF_4 ", {\"size\": 2, \"bandwidth\": 1e5, \"latency\": 0}]}").step_seconds,
        both * 15 / 16 / 1e5, 0.01);
    assert_within(
        on_gpu_with(&s, "{" NODES_OF_4 "], \"constants\": {\"network_efficiency\": 0.5}}").step_seconds,
        both * 15 / 8 / 1e6, 0.01);
    tg_model_destroy(s.model);
}

TEST(only_messages_that_leave_a_node_wait_for_the_network) {
    subject s;
    subject_open(&s, "mlp:layers=8,width=64", NULL, 0);
    const char *slow = "{\"network\": [{\"size\": 2, \"bandwidth\": 1e18, \"latency\": 1}]}";
    s.options.devices = 2;
    assert_true(on_gpu_with(&s, slow).step_seconds < 1e-3);
    s.options.devices = 6; /* two of the five cuts, there and back */
    assert_within(on_gpu_with(&s, slow).step_seconds, 4, 1e-3);
    tg_model_destroy(s.model);
}

TEST(gradients_are_summed_behind_the_backward_pass) {
    subject s;
    subject_open(&s, "mlp:layers=12,width=784", NULL, 0);
    const char *slow = "{\"f32_flops\": 1e-3, \"link_bandwidth\": 1e9}";
    const double alone = on_gpu_with(&s, slow).step_seconds;
    s.options.replicas = 2;
    tg_plan_summary hidden = on_gpu_with(&s, slow);
    tg_plan_summary shown = on_gpu_with(&s, "{\"f32_flops\": 1e-3, \"link_bandwidth\": 1e9, \"constants\": "
                                            "{\"overlap\": 0, \"update_overlap\": 0}}");
    const double sending = bytes_of_one(&shown) / 1e9;
    assert_within(shown.step_seconds - alone, sending, 0.01);
    /* Only the first of twelve layers has nothing left to hide behind. */
    assert_within(hidden.step_seconds - alone, sending / 12, 0.03);
    assert_within(hidden.time.link, hidden.step_seconds - alone, 0.01);
    /* Clipping keeps every weight until the last gradient has been summed. */
    tg_optimizer clipping;
    tg_optimizer_init(&clipping, TG_OPTIMIZER_SGD);
    clipping.clip_norm = 1;
    s.options.optimizer = &clipping;
    assert_within(on_gpu_with(&s, slow).step_seconds - alone, sending * (0.5 + 0.5 / 12), 0.01);
    tg_model_destroy(s.model);
}

TEST(launches_run_ahead_of_the_device) {
    subject s;
    subject_open(&s, "mlp:layers=6,width=784", NULL, 0);
    const char *launching = "{\"f32_flops\": 1e-3, \"constants\": {\"launch_latency\": 0.01}}";
    s.options.micro_batch = 4;
    tg_plan_summary few = on_gpu_with(&s, launching);
    s.options.micro_batch = 8;
    assert_within(on_gpu_with(&s, launching).step_seconds, few.step_seconds, 0.05);
    assert_true(few.time.host > 0.8 * few.step_seconds);
    s.options.micro_batch = 4096;
    assert_within(on_gpu_with(&s, launching).step_seconds,
                  on_gpu_with(&s, "{\"f32_flops\": 1e-3}").step_seconds, 0.01);
    tg_model_destroy(s.model);
}

TEST(many_devices_wait_for_the_slowest) {
    subject s;
    subject_open(&s, "mlp", NULL, 0);
    const char *uneven = "{\"f32_flops\": 1e-3, \"constants\": {\"jitter\": 0.1}}";
    const double alone = on_gpu_with(&s, uneven).step_seconds;
    s.options.replicas = 1000;
    assert_within(on_gpu_with(&s, uneven).step_seconds, alone * (1 + 0.1 * sqrt(2 * log(1000))), 1e-3);
    tg_model_destroy(s.model);
}

TEST(unfused_attention_moves_its_scores) {
    subject s;
    subject_open(&s, "gpt:layers=3,width=64,heads=2,context=128", NULL, 0);
    s.options.micro_batch = 5;
    const double fused = on_gpu_with(&s, "{\"large_memory_bandwidth\": 1e9}").step_seconds;
    const double unfused =
        on_gpu_with(&s, "{\"large_memory_bandwidth\": 1e9, \"constants\": {\"score_bytes\": 10}}")
            .step_seconds;
    /* Once forward and twice backward. */
    assert_within(unfused - fused, 3 * (3 * 5 * 2 * 128 * 128) * 10 / 1e9, 1e-3);
    tg_model_destroy(s.model);
}

TEST(loads_and_stores_go_on_beside_the_arithmetic) {
    subject s;
    subject_open(
        &s, "mlp:layers=8,width=784",
        "{\"version\": 2, \"base\": \"ipu-mk2\", \"constants\": {\"overlap\": 0, \"update_overlap\": 0}}", 0);
    s.options.micro_batch = 128;
    const double resident = subject_summary(&s).step_seconds;
    s.options.offload = TG_OFFLOAD_OPTIMIZER;
    tg_plan_summary waiting = subject_summary(&s);
    assert_true(waiting.offload_bytes > 0 &&
                waiting.step_seconds >= resident + (double)waiting.offload_bytes / 10e9);
    s.machine.target = "ipu-mk2";
    const double beside = subject_summary(&s).step_seconds;
    assert_true(beside < 0.9 * waiting.step_seconds && beside > (double)waiting.offload_bytes / 2 / 10e9);
    tg_model_destroy(s.model);
}

TEST(the_hosts_nodes_talk_through_its_network) {
    subject s;
    subject_open(&s, "mlp:layers=2,width=256",
                 "{\"version\": 2, \"base\": \"host\", \"network\": [{\"bandwidth\": 1e4, \"latency\": 0}]}",
                 0);
    s.machine.worker_count = 1;
    s.plan_options.only_estimates = true;
    s.options.replicas = 2;
    tg_plan *together = subject_plan(&s);
    s.plan_options.nodes = 2;
    tg_plan_summary apart = subject_summary(&s);
    assert_within(apart.step_seconds, bytes_of_one(&apart) / 1e4, 0.05);
    assert_within(tg_plan_scaled_seconds(together, 2), apart.step_seconds, 0.05);
    assert_true(tg_plan_get_summary(together)->step_seconds < 0.05 * apart.step_seconds);
    tg_plan_destroy(together);
    tg_model_destroy(s.model);
}

static tg_plan_summary on_two_nodes(subject *s, double bandwidth, double update_overlap) {
    char target[256];
    snprintf(target, sizeof target,
             "{\"version\": 2, \"base\": \"host\", \"network\": [{\"bandwidth\": %g, \"latency\": 0}],"
             "\"constants\": {\"update_overlap\": %g}}",
             bandwidth, update_overlap);
    s->machine.target = target;
    return subject_summary(s);
}

TEST(the_host_gathers_its_weights_beside_the_next_forward_pass) {
    subject s;
    subject_open(&s, "mlp:layers=12,width=784", NULL, 0);
    s.machine.worker_count = 1;
    s.plan_options.only_estimates = true;
    s.options.replicas = s.plan_options.nodes = 2;
    s.options.micro_batch = 256;
    tg_optimizer clipping;
    tg_optimizer_init(&clipping, TG_OPTIMIZER_SGD);
    clipping.clip_norm = 1;
    s.options.optimizer = &clipping;
    const tg_plan_summary instant = on_two_nodes(&s, 1e18, 1);
    const double sending = instant.step_seconds / 4;
    const double bandwidth = bytes_of_one(&instant) / sending;
    assert_within(on_two_nodes(&s, bandwidth, 0).step_seconds - instant.step_seconds, sending, 0.02);
    /* Though it clips, only the first of twelve layers is waited for: its weight, and at most its sum too. */
    const double waiting = on_two_nodes(&s, bandwidth, 1).step_seconds - instant.step_seconds;
    assert_true(waiting > sending / 48 && waiting < sending / 12);
    /* The passes hide no more than they last. */
    const double slow = on_two_nodes(&s, bandwidth / 16, 1).step_seconds;
    assert_true(slow > 16 * sending && slow < 16 * sending + instant.step_seconds / 2);
    tg_model_destroy(s.model);
}

/* Accumulated gradients are always live, so a shard of one is far larger than all the reused memory. */
TEST(replicas_whose_weights_dwarf_their_activations_are_timed) {
    subject s;
    subject_open(&s, "mlp:layers=2,width=2048", NULL, 0);
    s.plan_options.only_estimates = true;
    s.options.micro_batch = 1;
    s.options.accumulate = 2;
    const double one = subject_summary(&s).step_seconds;
    s.options.replicas = 2;
    const double two = subject_summary(&s).step_seconds;
    assert_true(two > one / 2 && two < 10 * one);
    tg_model_destroy(s.model);
}

static bool is_cost(const char *key) {
    return strstr(key, "latency") || strstr(key, "cycles") || strcmp(key, "jitter") == 0 ||
           strcmp(key, "score_bytes") == 0;
}

static bool is_rate(const char *key) {
    return strstr(key, "bandwidth") || strstr(key, "flops") || strstr(key, "efficiency") ||
           strstr(key, "_hz") || strstr(key, "operations") || strcmp(key, "memory_bytes") == 0 ||
           strcmp(key, "exchange_bytes") == 0 || strstr(key, "overlap");
}

static double seconds_on(subject *s, const json_t *target) {
    char *text = json_dumps(target, 0);
    s->machine.target = text;
    double seconds = subject_summary(s).step_seconds;
    free(text);
    return seconds;
}

/* Makes each figure of `part` worse in turn, and leaves it so. */
static void worsen_each(subject *s, json_t *target, json_t *part, tg_random *random, double *seconds) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(part, key, value) {
        if (!is_cost(key) && !is_rate(key)) continue;
        const double factor = 1 + 7 * (double)tg_random_uniform(random);
        const double now = json_real_value(value);
        json_real_set(value, is_cost(key) ? now * factor + 1e-6 * factor : fmax(now / factor, 0.01));
        const double worse = seconds_on(s, target);
        if (worse < *seconds * (1 - 1e-12))
            fail_msg("a worse %s takes %g s, and not %g", key, worse, *seconds);
        *seconds = worse;
    }
}

TEST(a_better_figure_never_predicts_a_slower_step) {
    static const char *const models[] = {"gpt:layers=2,width=64,heads=2,context=32", "mlp:layers=5,width=200",
                                         "cnn"};
    static const char *const schedules[] = {"1f1b", "gpipe", "auto"};
    tg_random random = {.key = 23};
    for (int trial = 0; trial < 6; trial++) {
        subject s;
        subject_open(&s, models[trial % 3], NULL, 4 + tg_random_below(&random, 12));
        s.machine.tile_memory = 64 << 20;
        s.options.micro_batch = 1 + tg_random_below(&random, 8);
        s.options.devices = 1 + (int32_t)tg_random_below(&random, 3);
        s.options.replicas = 1 + (int32_t)tg_random_below(&random, 4);
        s.options.accumulate = 1 + (int32_t)tg_random_below(&random, 4);
        s.options.schedule = schedules[tg_random_below(&random, 3)];
        s.options.tensor_parallel = trial % 3 == 0 ? 2 + trial / 3 * 2 : 1;
        s.options.recompute = tg_random_below(&random, 2);
        s.options.offload = trial == 2 ? TG_OFFLOAD_OPTIMIZER | TG_OFFLOAD_WEIGHTS : 0;
        char *text = NULL;
        assert_ok(tg_target_to_json(trial % 2 ? "a100" : "ipu-mk2", &text));
        json_auto_t *target = json_loads(text, 0, NULL);
        free(text);
        json_t *node = json_array_get(json_object_get(target, "network"), 0);
        json_integer_set(json_object_get(node, "size"), 2);
        double seconds = seconds_on(&s, target);
        const double first = seconds;
        worsen_each(&s, target, json_object_get(target, "constants"), &random, &seconds);
        worsen_each(&s, target, node, &random, &seconds);
        worsen_each(&s, target, target, &random, &seconds);
        assert_true(seconds > 2 * first);
        tg_model_destroy(s.model);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_collective_crosses_each_uplink_once),
        cmocka_unit_test(only_messages_that_leave_a_node_wait_for_the_network),
        cmocka_unit_test(gradients_are_summed_behind_the_backward_pass),
        cmocka_unit_test(launches_run_ahead_of_the_device),
        cmocka_unit_test(many_devices_wait_for_the_slowest),
        cmocka_unit_test(unfused_attention_moves_its_scores),
        cmocka_unit_test(loads_and_stores_go_on_beside_the_arithmetic),
        cmocka_unit_test(the_hosts_nodes_talk_through_its_network),
        cmocka_unit_test(the_host_gathers_its_weights_beside_the_next_forward_pass),
        cmocka_unit_test(replicas_whose_weights_dwarf_their_activations_are_timed),
        cmocka_unit_test(a_better_figure_never_predicts_a_slower_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
