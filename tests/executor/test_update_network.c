/* An optimiser that is a network, against the built-in rule that does the same. */
#include "tegula/update.h"
#include "tests/executor/small.h"
#include "tests/support/scratch.h"

static const float scalars[] = {0.9F, 0.05F};

/* Momentum for both matrices. One keeps its velocity flat, so it is not updated element by element. */
static tg_model *momentum_network(const char *second) {
    tg_network *network = NULL;
    assert_ok(tg_network_create(20, &network));
    const tg_shape first_shape = TG_SHAPE(FEATURES, HIDDEN);
    const tg_shape second_shape = TG_SHAPE(HIDDEN, CLASSES);
    tg_network_add_input(network, "scalar/0", TG_F32, &(tg_shape){0}, NULL);
    tg_network_add_input(network, "scalar/1", TG_F32, &(tg_shape){0}, NULL);
    tg_network_add_input(network, "weight/first.weight", TG_F32, &first_shape, NULL);
    tg_network_add_input(network, "gradient/first.weight", TG_F32, &first_shape, NULL);
    tg_network_add_input(network, "slot/velocity/first.weight", TG_F32, &first_shape, NULL);
    tg_network_add_input(network, second, TG_F32, &second_shape, NULL);
    tg_network_add_input(network, "gradient/second.weight", TG_F32, &second_shape, NULL);
    tg_network_add_input(network, "slot/flat/second.weight", TG_F32, &TG_SHAPE(1, (int64_t)HIDDEN * CLASSES),
                         NULL);
    LINES(network, "a = Mul slot/velocity/first.weight scalar/0",
          "new/slot/velocity/first.weight = Add a gradient/first.weight",
          "b = Mul new/slot/velocity/first.weight scalar/1",
          "new/weight/first.weight = Sub weight/first.weight b", "c = Mul slot/flat/second.weight scalar/0");
    add_line(network, "d = Flatten gradient/second.weight",
             (tg_attribute){"axis", TG_ATTRIBUTE_INTEGER, .integer = 0});
    LINES(network, "new/slot/flat/second.weight = Add c d", "e = Shape gradient/second.weight",
          "f = Reshape new/slot/flat/second.weight e", "g = Mul f scalar/1");
    char line[128];
    snprintf(line, sizeof line, "new/weight/second.weight = Sub %s g", second);
    LINES(network, line);
    const char *const outputs[] = {"new/slot/velocity/first.weight", "new/weight/first.weight",
                                   "new/slot/flat/second.weight", "new/weight/second.weight"};
    for (int i = 0; i < TG_COUNT_OF(outputs); i++) tg_network_add_output(network, outputs[i]);
    tg_model *model = NULL;
    assert_ok(tg_model_create(network, NULL, &model));
    return model;
}

static void start(training *run, tg_optimizer *optimizer, int32_t replicas) {
    training_init(run, ROWS);
    run->options.optimizer = optimizer;
    run->options.replicas = replicas;
    small_start(run, TG_F32);
    assert_ok(tg_model_set_trained(run->model, "*", false));
    assert_ok(tg_model_set_trained(run->model, "[fs]*.weight", true));
    assert_ok(tg_executor_select(run->executor, run->model, &run->options, NULL));
}

static void set_network(training *run, tg_optimizer *optimizer, tg_model *network) {
    optimizer->update = network;
    assert_ok(tg_executor_set_optimizer(run->executor, optimizer));
    tg_model_destroy(optimizer->update);
    optimizer->update = NULL;
}

TEST(it_follows_the_built_in_rule_across_a_checkpoint) {
    for (int32_t replicas = 1; replicas <= 2; replicas++) {
        tg_optimizer optimizer;
        training run;
        float expected[6];
        float losses[6];
        tg_optimizer_init(&optimizer, TG_OPTIMIZER_SGD);
        optimizer.momentum = scalars[0];
        optimizer.learning_rate = scalars[1];
        start(&run, &optimizer, replicas);
        assert_ok(tg_executor_train(run.executor, 6, expected));
        training_finish(&run);

        tg_optimizer_init(&optimizer, TG_OPTIMIZER_NETWORK);
        for (int done = 0; done < 6; done += 3) {
            start(&run, &optimizer, replicas);
            set_network(&run, &optimizer, momentum_network("weight/second.weight"));
            if (done) assert_ok(tg_executor_load_state(run.executor, "network.safetensors"));
            assert_ok(tg_executor_set_scalars(run.executor, scalars, 2));
            assert_ok(tg_executor_train(run.executor, 3, losses + done));
            assert_ok(tg_executor_save_state(run.executor, "network.safetensors"));
            training_finish(&run);
        }
        for (int step = 0; step < 6; step++) assert_float_equal(losses[step], expected[step], 1e-5);
    }
}

static void keep_norm(void *norm, const tg_step_report *report) {
    *(double *)norm = report->gradient_norm;
}

/* It leaves the second matrix alone. */
static tg_model *first_only_network(void) {
    tg_network *network = NULL;
    assert_ok(tg_network_create(20, &network));
    tg_network_add_input(network, "weight/first.weight", TG_F32, &TG_SHAPE(FEATURES, HIDDEN), NULL);
    tg_network_add_input(network, "gradient/first.weight", TG_F32, &TG_SHAPE(FEATURES, HIDDEN), NULL);
    LINES(network, "new/weight/first.weight = Sub weight/first.weight gradient/first.weight");
    tg_network_add_output(network, "new/weight/first.weight");
    tg_model *model = NULL;
    assert_ok(tg_model_create(network, NULL, &model));
    return model;
}

static double first_norm(tg_optimizer_kind kind, int32_t replicas, int32_t accumulate, bool takes_second) {
    tg_optimizer optimizer;
    training run;
    double norm = 0;
    tg_optimizer_init(&optimizer, kind);
    start(&run, &optimizer, replicas);
    if (kind != TG_OPTIMIZER_NETWORK)
        assert_ok(tg_model_set_trained(run.model, "second.weight", takes_second));
    run.options.measures_gradient_norm = true;
    run.options.accumulate = accumulate;
    assert_ok(tg_executor_select(run.executor, run.model, &run.options, NULL));
    if (kind == TG_OPTIMIZER_NETWORK) {
        set_network(&run, &optimizer,
                    takes_second ? momentum_network("weight/second.weight") : first_only_network());
        if (takes_second) assert_ok(tg_executor_set_scalars(run.executor, scalars, 2));
    }
    tg_executor_watch(run.executor, keep_norm, &norm);
    assert_ok(tg_executor_train(run.executor, 1, NULL));
    training_finish(&run);
    return norm;
}

TEST(the_gradients_that_it_reads_have_the_built_in_rules_norm) {
    for (int32_t replicas = 1; replicas <= 2; replicas++)
        for (int32_t accumulate = 1; accumulate <= 2; accumulate++)
            for (int takes_second = 0; takes_second < 2; takes_second++)
                assert_true(fabs(first_norm(TG_OPTIMIZER_NETWORK, replicas, accumulate, takes_second) /
                                     first_norm(TG_OPTIMIZER_SGD, replicas, accumulate, takes_second) -
                                 1) < 1e-5);
}

TEST(what_is_missing_or_misnamed_is_refused) {
    tg_optimizer optimizer;
    training run;
    tg_optimizer_init(&optimizer, TG_OPTIMIZER_NETWORK);
    start(&run, &optimizer, 1);
    assert_fails(tg_executor_train(run.executor, 1, NULL), TG_INVALID, "no update network");
    const char *const cases[][2] = {{"weight/norm.weight", "names no parameter"},
                                    {"second.weight", "none of the names"},
                                    {"scalar/x", "needs an index"},
                                    {"scalar/2", "fixed shape"}};
    for (int i = 0; i < TG_COUNT_OF(cases); i++) {
        optimizer.update = momentum_network(cases[i][0]);
        assert_fails(tg_executor_set_optimizer(run.executor, &optimizer), TG_INVALID, cases[i][1]);
        tg_model_destroy(optimizer.update);
    }
    set_network(&run, &optimizer, momentum_network("weight/second.weight"));
    assert_fails(tg_executor_train(run.executor, 1, NULL), TG_INVALID, "tg_executor_set_scalars");
    training_finish(&run);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_follows_the_built_in_rule_across_a_checkpoint),
        cmocka_unit_test(the_gradients_that_it_reads_have_the_built_in_rules_norm),
        cmocka_unit_test(what_is_missing_or_misnamed_is_refused),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
