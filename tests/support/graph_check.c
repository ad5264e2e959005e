#include "tests/support/graph_check.h"

#include <math.h>
#include <string.h>

#include "base/number.h"
#include "base/random.h"
#include "runtime/executor/executor.h"
#include "scheduler/host_target.h"
#include "tests/support/check.h"

enum { DIFFERENCED_ELEMENTS = 64 };

static const char *const names[CHECK_MAX_INPUTS] = {"a", "b", "c", "d", "e", "f", "g", "h"};
static const char *const gradient_names[CHECK_MAX_INPUTS] = {"a.grad", "b.grad", "c.grad", "d.grad",
                                                             "e.grad", "f.grad", "g.grad", "h.grad"};

/* The case's inputs, and what the reference makes of them. */
typedef struct subject {
    const graph_case *test;
    tg_heap heap;
    tg_array arrays[CHECK_MAX_INPUTS + 1]; /* and then the upstream gradient */
    double *exact[CHECK_MAX_INPUTS];
    bool has_gradient[CHECK_MAX_INPUTS];
    bool trains;
    double tolerance;
    tg_array result; /* its type and shape */
    double *expected;
    int64_t places[CHECK_MAX_INPUTS][DIFFERENCED_ELEMENTS];
    double slopes[CHECK_MAX_INPUTS][DIFFERENCED_ELEMENTS];
} subject;

static bool is_weight(const check_input *input) {
    return input->role == TG_ROLE_PARAMETER || input->role == TG_ROLE_BUFFER;
}

static tg_status build(void *source, const tg_build *what, tg_graph *graph) {
    (void)what;
    const graph_case *test = ((const subject *)source)->test;
    tg_value values[CHECK_MAX_INPUTS] = {0};
    for (int i = 0; i < test->input_count; i++) {
        const check_input *input = &test->inputs[i];
        values[i] = tg_graph_source(graph, is_weight(input) ? input->role : TG_ROLE_INPUT, names[i],
                                    input->type, &input->shape);
    }
    tg_graph_enter(graph, "checked");
    tg_graph_add_result(graph, "result", test->build(graph, values, test->context));
    return graph->status;
}

static tg_array new_array(subject *self, const char *name, tg_dtype type, const tg_shape *shape,
                          const void *data, tg_random *random) {
    tg_array array = {name, type, *shape, tg_heap_alloc(&self->heap, (size_t)tg_shape_bytes(shape, type), 1)};
    if (data) memcpy(array.data, data, (size_t)tg_shape_bytes(shape, type));
    for (int64_t i = 0; !data && i < tg_shape_count(shape); i++)
        tg_store_real(array.data, type, i, tg_random_normal(random));
    return array;
}

static void allow_for(subject *self, tg_dtype type) {
    if (self->test->tolerance == 0)
        self->tolerance = fmax(self->tolerance, type == TG_BF16 ? 2e-2 : type == TG_F16 ? 2e-3 : 1e-4);
}

static void make_inputs(subject *self, tg_random *random) {
    const graph_case *test = self->test;
    tg_graph graph;
    tg_graph_init(&graph, 1);
    assert_ok(build(self, NULL, &graph));
    const tg_value_info *result = tg_graph_info(&graph, graph.results.items[0].value);
    self->result = (tg_array){"result", result->type, result->shape, NULL};
    tg_graph_release(&graph);
    self->tolerance = test->tolerance;
    allow_for(self, self->result.type);
    for (int i = 0; i < test->input_count; i++) {
        const check_input *input = &test->inputs[i];
        int64_t count = tg_shape_count(&input->shape);
        self->arrays[i] = new_array(self, names[i], input->type, &input->shape, input->data, random);
        self->exact[i] = TG_HEAP_NEW(&self->heap, double, count);
        for (int64_t e = 0; e < count; e++)
            self->exact[i][e] = tg_load_real(self->arrays[i].data, input->type, e);
        self->has_gradient[i] = !test->no_gradient && !input->no_gradient && input->role != TG_ROLE_BUFFER &&
                                tg_dtype_is_float(input->type) && tg_dtype_is_float(self->result.type);
        self->trains |= self->has_gradient[i];
        allow_for(self, input->type);
    }
    self->arrays[test->input_count] = new_array(self, "label", self->trains ? self->result.type : TG_F32,
                                                &self->result.shape, NULL, random);
}

/* The slope of the result's product with the upstream gradient. */
static double central_difference(subject *self, double *element, double *above, double *below) {
    const tg_array *upstream = &self->arrays[self->test->input_count];
    double centre = *element;
    double step = 1e-6 * fmax(fabs(centre), 1e-2);
    *element = centre + step;
    self->test->reference((const double *const *)self->exact, above, self->test->context);
    *element = centre - step;
    self->test->reference((const double *const *)self->exact, below, self->test->context);
    *element = centre;
    double slope = 0;
    for (int64_t e = 0; e < tg_shape_count(&upstream->shape); e++)
        if (isfinite(above[e]) || isfinite(below[e]))
            slope += (above[e] - below[e]) * tg_load_real(upstream->data, upstream->type, e);
    return slope / (2 * step);
}

static void run_reference(subject *self, tg_random *random) {
    int64_t result_count = tg_shape_count(&self->result.shape);
    self->expected = TG_HEAP_NEW(&self->heap, double, 3 * result_count);
    self->test->reference((const double *const *)self->exact, self->expected, self->test->context);
    for (int i = 0; i < self->test->input_count; i++) {
        int64_t count = tg_shape_count(&self->arrays[i].shape);
        for (int64_t k = 0; self->has_gradient[i] && k < tg_min(count, DIFFERENCED_ELEMENTS); k++) {
            self->places[i][k] = count <= DIFFERENCED_ELEMENTS ? k : tg_random_below(random, count);
            self->slopes[i][k] =
                central_difference(self, &self->exact[i][self->places[i][k]], self->expected + result_count,
                                   self->expected + 2 * result_count);
        }
    }
}

/* A missing array is zeros. `places` is NULL for every element in order. */
static void compare(const subject *self, const tg_array *actual, const int64_t *places,
                    const double *expected, int64_t count, const char *name, int32_t tiles) {
    double largest = 0;
    for (int64_t k = 0; k < count; k++)
        if (isfinite(expected[k])) largest = fmax(largest, fabs(expected[k]));
    for (int64_t e = 0; places && actual && e < tg_shape_count(&actual->shape); e++) {
        double value = fabs(tg_load_real(actual->data, actual->type, e));
        if (isfinite(value) && value < 10 * largest) largest = fmax(largest, value);
    }
    /* A gradient that cancels to zero keeps the rounding of its terms. */
    double allowed =
        actual && !tg_dtype_is_float(actual->type) ? 0 : self->tolerance * fmax(largest, places ? 0.1 : 0);
    for (int64_t k = 0; k < count; k++) {
        int64_t place = places ? places[k] : k;
        double value = actual ? tg_load_real(actual->data, actual->type, place) : 0;
        if (value == expected[k] || (isnan(value) && isnan(expected[k])) ||
            fabs(value - expected[k]) <= allowed)
            continue;
        fail_msg("%s[%lld] on %d tiles (0: the host) is %.9g, not %.9g; seed %llu, result %s", name,
                 (long long)place, tiles, value, expected[k], (unsigned long long)self->test->seed,
                 tg_shape_text(&self->result.shape).text);
    }
}

static tg_model *model_of_weights(const subject *self) {
    tg_network *network = NULL;
    assert_ok(tg_network_create(TG_NEWEST_OPSET, &network));
    for (int i = 0; i < self->test->input_count; i++) {
        tg_weight_options weight;
        tg_weight_options_init(&weight);
        weight.array = self->arrays[i];
        if (is_weight(&self->test->inputs[i])) assert_ok(tg_network_add_weight(network, &weight));
    }
    assert_ok(tg_network_add_input(network, "unused", TG_F32, &TG_SHAPE(1), NULL));
    assert_ok(tg_network_add_output(network, "unused"));
    tg_model *model = NULL;
    assert_ok(tg_model_create(network, NULL, &model));
    return model;
}

tg_target eager_target(int32_t tile_count) {
    tg_target target;
    assert_ok(tg_target_load(NULL, "ipu-mk2", &target));
    target.tile_count = target.lane_count = tile_count;
    target.tile_bytes = 64 << 20;
    target.sync_cycles = target.vertex_cycles = 0;
    target.exchange_bytes = target.memory_bytes = 1e3;
    target.f32_flops = target.f16_flops = target.vector_operations = 1;
    return target;
}

/* Keeps copies of the result and the gradients. */
static void run_once(subject *self, int32_t tiles, tg_exchange_mode exchange, tg_array *out_arrays) {
    const graph_case *test = self->test;
    const char *wanted[CHECK_MAX_INPUTS];
    tg_machine_options machine;
    tg_machine_options_init(&machine);
    machine.exchange = exchange;
    machine.worker_count = 1;
    machine.chaos_seed = test->seed + 1;
    tg_optimizer none;
    tg_optimizer_init(&none, TG_OPTIMIZER_NONE);
    tg_options options;
    tg_options_init(&options);
    options.mode = self->trains ? TG_MODE_TRAINING : TG_MODE_INFERENCE;
    options.machine = &machine;
    options.optimizer = &none;
    options.heads = &(tg_head){.kind = TG_LOSS_PRODUCT, .weight = 1};
    options.head_count = 1;
    options.micro_batch = TG_WHOLE_ARRAYS;
    options.return_outputs = true;
    options.gradients = wanted;
    for (int i = 0; i < test->input_count; i++)
        if (self->has_gradient[i]) wanted[options.gradient_count++] = names[i];

    tg_model *model = model_of_weights(self);
    tg_target target = eager_target(tiles);
    tg_request request;
    assert_ok(tg_request_for_model(model, &options, NULL, &request));
    request.build = build;
    request.source = self;
    request.target = tiles ? &target : NULL;
    tg_executor *executor = NULL;
    assert_ok(tg_executor_from_request(model, &request, &executor));
    const tg_array *outputs = NULL;
    int32_t count = 0;
    assert_ok(tg_executor_call(executor, self->arrays, test->input_count + 1, NULL, &outputs, &count));
    for (const tg_array *output = outputs; output < outputs + count; output++)
        for (int i = 0; i <= test->input_count; i++)
            if (strcmp(output->name, i < test->input_count ? gradient_names[i] : "result") == 0)
                out_arrays[i] = new_array(self, "", output->type, &output->shape, output->data, NULL);
    tg_executor_destroy(executor);
    tg_model_destroy(model);
}

static void check_on(subject *self, int32_t tiles) {
    int input_count = self->test->input_count;
    tg_array direct[CHECK_MAX_INPUTS + 1] = {{0}};
    tg_array isolated[CHECK_MAX_INPUTS + 1] = {{0}};
    run_once(self, tiles, TG_EXCHANGE_DIRECT, direct);
    compare(self, &direct[input_count], NULL, self->expected, tg_shape_count(&self->result.shape), "result",
            tiles);
    for (int i = 0; i < input_count; i++)
        if (self->has_gradient[i])
            compare(self, direct[i].data ? &direct[i] : NULL, self->places[i], self->slopes[i],
                    tg_min(tg_shape_count(&self->arrays[i].shape), DIFFERENCED_ELEMENTS), gradient_names[i],
                    tiles);
    run_once(self, tiles, TG_EXCHANGE_ISOLATED, isolated);
    for (int i = 0; i <= input_count; i++)
        if (direct[i].data && memcmp(direct[i].data, isolated[i].data,
                                     (size_t)tg_shape_bytes(&direct[i].shape, direct[i].type)) != 0)
            fail_msg("%s differs between the exchange modes on %d tiles; seed %llu",
                     i < input_count ? gradient_names[i] : "result", tiles,
                     (unsigned long long)self->test->seed);
}

void check_graph(const graph_case *test) {
    static const int32_t tile_counts[] = {0, 1, 7, 64};
    subject self = {.test = test};
    tg_random random = {.key = test->seed};
    make_inputs(&self, &random);
    run_reference(&self, &random);
    for (int i = 0; i < TG_COUNT_OF(tile_counts); i++) check_on(&self, tile_counts[i]);
    tg_heap_release(&self.heap);
}
