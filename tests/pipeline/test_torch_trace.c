/* PyTorch's traces, written here with known times. tests/python/test_schedule_trace.py has real ones. */
#include <zlib.h>

#include "tests/pipeline/pipeline.h"

typedef struct tracer {
    gzFile file;
    double now;
    int sequence, correlation;
} tracer;

static void event(tracer *t, const char *category, const char *name, int thread, double start,
                  double duration, const char *key, int number) {
    gzprintf(t->file,
             "{\"ph\": \"X\", \"cat\": \"%s\", \"name\": \"%s\", \"pid\": 9, \"tid\": %d, \"ts\": %f, "
             "\"dur\": %f,\n"
             " \"args\": {\"%s\": %d, \"Input Dims\": [[2], []]}},\n",
             category, name, thread, start, duration, key, number);
}

/* The host takes 10 us over it, and its kernel runs much later, for this many milliseconds. */
static void launch(tracer *t, const char *name, int thread, int sequence, const char *kernel, double time) {
    event(t, "cpu_op", name, thread, t->now, 10, "Sequence number", sequence);
    event(t, "cuda_runtime", "cudaLaunchKernel", thread, t->now + 2, 3, "correlation", ++t->correlation);
    event(t, "kernel", kernel, 7, t->now + 1e6, 1e3 * time, "correlation", t->correlation);
    t->now += 12;
}

/* Block b's forward takes b + 1 ms, and its backward twice that, on autograd's thread. */
static void step(tracer *t, double slowness) {
    event(t, "python_function", "nn.Module: Net_0", 1, t->now - 1, 37, "Python id", 0);
    for (int b = 0; b < 3; b++) {
        char name[32];
        snprintf(name, sizeof name, "nn.Module: Block_%d", b);
        event(t, "python_function", name, 1, t->now - 0.5, 11, "Python id", 0);
        launch(t, "aten::linear", 1, t->sequence++, "gemm<{[", slowness * (b + 1));
    }
    t->now += 5;
    for (int b = 2; b >= 0; b--) {
        launch(t, "autograd::engine::evaluate_function: AddmmBackward0", 2, t->sequence - 3 + b, "gemm",
               slowness * 2 * (b + 1));
        launch(t, "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", 2, -1,
               "ncclKernel_AllReduce", 50);
    }
    launch(t, "aten::_foreach_add_", 1, -1, "update", 70);
}

static const char *write_trace(const char *mode, const char *ending) {
    tracer t = {gzopen(SCRATCH_FILE, mode), .now = 100};
    assert_non_null(t.file);
    gzputs(t.file, "{\"deviceProperties\": [{\"name\": \"traceEvents\"}], \"traceEvents\": [\n");
    step(&t, 9);
    gzputs(t.file, "{\"ph\": \"X\", \"cat\": \"cpu_op\", \"name\": \"a \" b\",\n \"ts\": inf},\n");
    step(&t, 1);
    step(&t, 1);
    gzputs(t.file, ending);
    assert_int_equal(gzclose(t.file), Z_OK);
    return SCRATCH_FILE;
}

TEST(kernels_are_charged_to_the_layers_that_launched_them) {
    for (int is_packed = 0; is_packed < 2; is_packed++) {
        const char *path = write_trace(is_packed ? "wb" : "wbT", "{}], \"traceName\": \"x\"}");
        tg_costs *layers = NULL;
        tg_costs *stages = NULL;
        assert_ok(tg_costs_read_torch_trace(&path, 1, NULL, NULL, &layers));
        int32_t count = 0;
        const tg_stage_cost *costs = tg_costs_entries(layers, &count);
        assert_int_equal(count, 3);
        for (int b = 0; b < 3; b++) {
            assert_close(costs[b].forward, b + 1, 1e-9);
            assert_close(costs[b].input_gradient, b + 1, 1e-9);
            assert_close(costs[b].weight_gradient, b + 1, 1e-9);
        }
        assert_ok(tg_costs_cut(layers, 2, &stages));
        assert_string_equal(tg_costs_name(stages, 1), "Block_2");
        assert_close(tg_costs_entries(stages, NULL)->input_gradient, 0, 0);
        assert_close(tg_costs_entries(stages, NULL)->weight_gradient, 6, 1e-9);
        tg_costs_destroy(stages);
        tg_costs_destroy(layers);
    }
}

static void assert_refused(const char *path, const char *words) {
    tg_costs *costs = NULL;
    assert_fails(tg_costs_read_torch_trace(&path, 1, NULL, NULL, &costs), TG_INVALID, words);
    assert_null(costs);
}

TEST(what_is_no_trace_of_training_is_refused) {
    assert_refused(write_trace("wbT", "{\"ph\""), "it is cut off");
    assert_int_equal(truncate(write_trace("wb", "{}]}"), 300), 0);
    assert_refused(SCRATCH_FILE, "it is cut off");
    assert_refused(file_with("{\"version\": 1, \"layers\": []}"), "export_chrome_trace");
    assert_refused(file_with("]]}}"), "no operators");
    assert_refused(
        file_with("[{\"ph\": \"X\", \"cat\": \"cpu_op\", \"name\": \"aten::mm\", \"ts\": 1, \"dur\": 1}"),
        "no backward pass");
    assert_refused("absent.json", "absent.json: cannot open");
    assert_refused("absent-*.json", "matches no file");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_are_charged_to_the_layers_that_launched_them),
        cmocka_unit_test(what_is_no_trace_of_training_is_refused),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
