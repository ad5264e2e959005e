/* Loops over time, against the cells' definitions in f64. */
#include <math.h>

#include "graph/ops/concat.h"
#include "graph/ops/recurrence.h"
#include "graph/ops/rnn_cell.h"
#include "tests/support/check.h"
#include "tests/support/graph_check.h"

enum { INPUTS, WEIGHT, STATE, MEMORY, PROJECTION };
enum { ROWS = 3, UNITS = 19, WIDTH = 5 };

/* An LSTM with a projection. */
typedef struct lstm_case {
    int64_t length;
    int32_t time_axis;
    bool reverses;
} lstm_case;

static tg_value build(tg_graph *graph, const tg_value *inputs, const void *context) {
    const lstm_case *test = context;
    tg_recurrence recurrence = {{TG_RNN_LSTM, TG_RNN_LINEAR},
                                2,
                                {0, 1, 2, 3},
                                test->time_axis,
                                test->reverses,
                                .inputs = {inputs[INPUTS]},
                                .weights = {inputs[WEIGHT], inputs[PROJECTION]},
                                .bias = TG_NO_VALUE,
                                .state = inputs[STATE],
                                .memory = inputs[MEMORY]};
    tg_outputs sequences = tg_recur(graph, &recurrence);
    return tg_concat(graph, sequences.at, 2, -1);
}

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static void reference(const double *const *inputs, double *out_result, const void *context) {
    const lstm_case *test = context;
    for (int64_t row = 0; row < ROWS; row++) {
        const double *h = inputs[STATE] + row * WIDTH;
        const double *c = inputs[MEMORY] + row * UNITS;
        for (int64_t step = 0; step < test->length; step++) {
            int64_t t = test->reverses ? test->length - 1 - step : step;
            int64_t place = test->time_axis ? row * test->length + t : t * ROWS + row;
            double *result = out_result + place * (WIDTH + UNITS);
            double shown[UNITS];
            for (int64_t u = 0; u < UNITS; u++) {
                double gates[4];
                for (int64_t g = 0; g < 4; g++)
                    gates[g] = inputs[INPUTS][(place * 4 + g) * UNITS + u] +
                               dot(h, inputs[WEIGHT] + (g * UNITS + u) * WIDTH, WIDTH);
                result[WIDTH + u] = sigmoid(gates[1]) * c[u] + sigmoid(gates[0]) * tanh(gates[2]);
                shown[u] = sigmoid(gates[3]) * tanh(result[WIDTH + u]);
            }
            for (int64_t i = 0; i < WIDTH; i++) result[i] = dot(shown, inputs[PROJECTION] + i * UNITS, UNITS);
            h = result;
            c = result + WIDTH;
        }
    }
}

TEST(an_lstm_follows_its_definition) {
    static const lstm_case cases[] = {{1, 0, false}, {3, 1, true}, {5, 0, true}, {5, 1, false}};
    for (const lstm_case *test = cases; test < cases + TG_COUNT_OF(cases); test++)
        check_graph(&(graph_case){
            {{TG_F32, .shape = tg_sequence_shape(test->time_axis, test->length, ROWS, 4 * (int64_t)UNITS)},
             {TG_F32, TG_SHAPE(4 * (int64_t)UNITS, WIDTH), .role = TG_ROLE_PARAMETER},
             {TG_F32, .shape = TG_SHAPE(ROWS, WIDTH)},
             {TG_F32, .shape = TG_SHAPE(ROWS, UNITS)},
             {TG_F32, TG_SHAPE(WIDTH, UNITS), .role = TG_ROLE_PARAMETER}},
            5,
            build,
            reference,
            test,
            .seed = 1});
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_lstm_follows_its_definition)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
