/* Narrow convolutions' three passes under random cuts, against sums in f64. */
#include <float.h>
#include <math.h>

#include "base/alloc.h"
#include "graph/op.h"
#include "graph/ops/conv.h"
#include "graph/ops/conv_pass.h"
#include "tests/support/check.h"
#include "tests/support/cuts.h"

enum { X, W, Y };

/* Narrowing costs it nothing, so every layer takes pairs. */
static tg_target eager_host(tg_random *random) {
    tg_target target;
    tg_target_from_host(&(tg_host){1, 1, (int64_t)1 << random_between(random, 18, 20), 1 << 30,
                                   16 * (int32_t)tg_min(random_between(random, 1, 6), 4), 16},
                        &target);
    target.f32_flops = 1e-3;
    target.int16_flops = target.bf16_flops = target.amx_flops = 1e9;
    target.sync_cycles = 0;
    return target;
}

typedef struct problem {
    tg_conv_layer layer;
    tg_conv_pass pass;
    tg_value values[3]; /* the two that are read, and the result */
    int written;
} problem;

static int64_t at_most(tg_random *random, int64_t most) {
    return random_between(random, 1, most);
}

/* One of many pixels, many channels, or many of everything else. */
static tg_conv_layer random_layer(tg_random *random, tg_conv_pass pass, const tg_target *target) {
    const int64_t kind = tg_random_below(random, 3);
    const int spatial = (int)at_most(random, kind == 2 ? 3 : 2);
    tg_conv_layer layer = {.x = TG_SHAPE(at_most(random, 3)),
                           .groups = kind == 2 ? at_most(random, 3) : 1,
                           .scratch_limit = target->cache_bytes / 8 * 7};
    layer.y = layer.x;
    int64_t taps = 1;
    for (int d = 0; d < TG_CONV_SPATIAL; d++) {
        layer.dimensions[d] = (tg_conv_dimension){1, 1, 1, 0};
        if (d < TG_CONV_SPATIAL - spatial) continue;
        const tg_conv_dimension step = {at_most(random, kind == 1 ? 2 : 3), at_most(random, 3),
                                        at_most(random, 2), random_between(random, -1, 2)};
        const int64_t size = at_most(random, kind > 0 ? 4 : spatial == 1 ? 400 : 20);
        layer.dimensions[d] = step;
        layer.y.size[layer.y.rank++] = size;
        layer.x.size[layer.x.rank++] = tg_max(
            (size - 1) * step.stride + (step.taps - 1) * step.dilation + random_between(random, -2, 2), 1);
        taps *= step.taps;
    }
    const int64_t most = kind == 1 ? 400 : 20, drawn = at_most(random, most),
                  outputs = at_most(random, kind == 1 ? 600 : 20);
    const int64_t inputs = pass == TG_CONV_TRANSPOSED ? tg_round_up(drawn, 16) : drawn;
    layer.x.size[layer.x.rank++] = layer.groups * inputs;
    layer.y.size[layer.y.rank++] = layer.groups * outputs;
    layer.packed =
        TG_SHAPE(tg_ceil_div(outputs, target->panel_width), layer.groups, taps, inputs, target->panel_width);
    return layer;
}

static int64_t channels_of(const problem *p, int image) {
    const tg_shape *shape = image == X ? &p->layer.x : &p->layer.y;
    return shape->size[shape->rank - 1] / p->layer.groups;
}

static bool is_padding(const problem *p, int64_t weight) {
    const tg_shape *packed = &p->layer.packed;
    return weight / tg_shape_product(packed, 1, 5) * packed->size[4] + weight % packed->size[4] >=
           channels_of(p, Y);
}

/* With operands from -1 to 1. */
static problem random_problem(trial *t, tg_method method, tg_dtype type) {
    const tg_target target = eager_host(t->random);
    problem p = {.pass = (tg_conv_pass)tg_random_below(t->random, TG_CONV_PASSES)};
    t->varies_instructions = true;
    p.written = p.pass == TG_CONV_FORWARD ? Y : p.pass == TG_CONV_TRANSPOSED ? X : W;
    do p.layer = random_layer(t->random, p.pass, &target);
    while (tg_shape_count(&p.layer.x) > TRIAL_MAX_ELEMENTS ||
           tg_shape_count(&p.layer.y) * tg_shape_product(&p.layer.packed, 2, 4) > 1000000);
    const tg_shape *shapes[] = {&p.layer.x, &p.layer.packed, &p.layer.y};
    for (int i = X; i <= Y; i++) {
        if (i == p.written) continue;
        p.values[i] = tg_graph_source(&t->graph, TG_ROLE_INPUT, "x", i == W ? TG_F32 : type, shapes[i]);
        const tg_view *view = view_fill_uniform(trial_view(t, p.values[i]), t->random, -1, 1);
        for (int64_t j = 0; i == W && j < tg_view_count(view); j++)
            if (is_padding(&p, j)) view_set(view, j, 0);
    }
    const tg_value result = tg_conv_add_pass(&t->graph, &p.layer, p.pass, p.values[p.written == X ? Y : X],
                                             p.values[p.written == W ? Y : W]);
    p.values[p.written] = result;
    tg_node *node = t->graph.nodes.items[0];
    node->op->narrow(&t->graph, node, &target, method);
    /* The forms come first. */
    for (int n = 1; n < t->graph.nodes.count; n++) t->graph.nodes.items[n - 1] = t->graph.nodes.items[n];
    t->graph.nodes.items[t->graph.nodes.count - 1] = node;
    tg_tiling tiling;
    tg_tiling_describe(&t->graph, node, &target, &tiling);
    assert_int_equal(((const tg_conv_arguments *)tiling.arguments)->method, TG_CONV_NARROW);
    return p;
}

/* The pixel of x under one tap of one pixel of y, or -1. */
static int64_t pixel_under(const tg_conv_layer *layer, int64_t pixel, int64_t tap) {
    int64_t found = 0, scale = 1;
    for (int d = layer->x.rank - 2; d > 0; d--) {
        const tg_conv_dimension *step = &layer->dimensions[d + TG_CONV_SPATIAL + 1 - layer->x.rank];
        const int64_t place =
            pixel % layer->y.size[d] * step->stride + tap % step->taps * step->dilation - step->pad;
        if (place < 0 || place >= layer->x.size[d]) return -1;
        found += place * scale;
        scale *= layer->x.size[d];
        pixel /= layer->y.size[d];
        tap /= step->taps;
    }
    return found + pixel * scale;
}

/* Of one element of the result. */
typedef struct reference {
    double sum, squares[2];
} reference;

static reference *new_reference(trial *t, const problem *p) {
    const tg_conv_layer *layer = &p->layer;
    const int64_t inputs = channels_of(p, X), outputs = channels_of(p, Y), taps = layer->packed.size[2],
                  panel = layer->packed.size[4];
    const int first = p->written == X ? W : X, second = p->written == Y ? W : Y;
    const tg_view *a = trial_view(t, p->values[first]), *b = trial_view(t, p->values[second]);
    double *values = tg_alloc((size_t)(a->size[0] + b->size[0]), sizeof *values);
    reference *sums = tg_alloc((size_t)trial_view(t, p->values[p->written])->size[0], sizeof *sums);
    assert_true(values && sums);
    for (int64_t i = 0; i < a->size[0] + b->size[0]; i++)
        values[i] = i < a->size[0] ? view_get(a, i) : view_get(b, i - a->size[0]);
    for (int64_t i = 0; i < tg_shape_count(&layer->y) * taps; i++) {
        const int64_t y = i / taps, k = y % outputs, group = y / outputs % layer->groups;
        const int64_t pixel = pixel_under(layer, y / outputs / layer->groups, i % taps);
        int64_t at[] = {(pixel * layer->groups + group) * inputs,
                        ((k / panel * layer->groups + group) * taps + i % taps) * inputs * panel + k % panel,
                        y};
        for (int64_t c = 0; pixel >= 0 && c < inputs; c++, at[X]++, at[W] += panel) {
            const double left = values[at[first]], right = values[a->size[0] + at[second]];
            reference *to = &sums[at[p->written]];
            to->sum += left * right;
            to->squares[0] += left * left;
            to->squares[1] += right * right;
        }
    }
    tg_free(values);
    return sums;
}

/* In int16 each factor is off by at most 8 / 46,300 of its run's norm, and in bf16 by 2^-8 of itself. `slack`
 * is for the terms of a weight gradient's run of y that meet the padding. */
static void check_result(trial *t, const problem *p, double tolerance, double slack) {
    assert_null(trial_run(t));
    reference *expected = new_reference(t, p);
    const tg_view *result = trial_view(t, p->values[p->written]);
    for (int64_t i = 0; i < tg_view_count(result); i++) {
        const reference *e = &expected[i];
        const double got = view_get(result, i);
        const double bound =
            tolerance * sqrt(e->squares[0]) * (sqrt(e->squares[1]) + (p->written == W ? slack : 0)) +
            (result->type == TG_F32 ? 0 : fabs(e->sum) / 256 + 1e-7);
        if (!(isnan(e->sum) ? isnan(got)
                            : got == e->sum || (isfinite(e->sum) && fabs(got - e->sum) <= bound)))
            fail_msg("pass %d: element %d is %g, not %g", p->pass, (int)i, got, e->sum);
    }
    tg_free(expected);
}

static void check_int16(trial *t) {
    const problem p = random_problem(t, TG_METHOD_INT16, tg_random_below(t->random, 4) ? TG_F32 : TG_BF16);
    check_result(t, &p, 4e-4, 1);
}

TEST(int16_is_within_its_bound) {
    run_trials(1, 120, check_int16);
}

static tg_method bf16_method;

static void check_bf16(trial *t) {
    const problem p = random_problem(t, bf16_method, TG_F32);
    t->only_isa = TG_ISA_AVX512;
    check_result(t, &p, 1.0 / 127, 0);
}

TEST(bf16_is_within_its_bound) {
    if (!tg_isa_is_available(TG_ISA_AVX512) || !tg_isa_multiplies_bf16(TG_ISA_AVX512)) skip();
    bf16_method = TG_METHOD_BF16;
    run_trials(2, 30, check_bf16);
    bf16_method = TG_METHOD_AMX;
    if (tg_amx_is_ready()) run_trials(2, 30, check_bf16);
}

/* Equal values bring every integer sum to its bound. */
static void check_extreme_sizes(trial *t) {
    static const int exponents[][2] = {{0, 0}, {-55, -55}, {55, 55}, {120, -100}, {-100, 120}, {90, -90}};
    const problem p = random_problem(t, TG_METHOD_INT16, TG_F32);
    const int *exponent = exponents[tg_random_below(t->random, TG_COUNT_OF(exponents))];
    const bool are_equal = tg_random_below(t->random, 2);
    for (int i = X; i <= Y; i++) {
        if (i == p.written) continue;
        const tg_view *view = trial_view(t, p.values[i]);
        for (int64_t j = 0; j < tg_view_count(view); j++) {
            const double value = view_get(view, j);
            view_set(view, j, ldexp(are_equal ? value != 0 : value, *exponent));
        }
        exponent++;
    }
    check_result(t, &p, 4e-4, ldexp(1, exponent[-1]));
}

TEST(extreme_and_equal_values_do_not_overflow) {
    run_trials(3, 50, check_extreme_sizes);
}

static void check_not_finite(trial *t) {
    static const double spoilers[] = {INFINITY, -INFINITY, NAN};
    const problem p = random_problem(t, TG_METHOD_INT16, tg_random_below(t->random, 4) ? TG_F32 : TG_F16);
    for (int turn = 0; turn < 3; turn++) {
        const int operand = (p.written + (int)at_most(t->random, 2)) % 3;
        const tg_view *view = trial_view(t, p.values[operand]);
        const int64_t place = tg_random_below(t->random, tg_view_count(view));
        if (operand != W || !is_padding(&p, place))
            view_set(view, place, spoilers[tg_random_below(t->random, 3)]);
    }
    check_result(t, &p, 4e-4, 1);
}

TEST(infinities_and_nans_reach_what_they_do_in_a_plain_sum) {
    run_trials(4, 50, check_not_finite);
}

/* Each element's bound follows from its own terms, so it is 0 for zeros, and knows of no other sample. */
static void check_samples_apart(trial *t) {
    const problem p = random_problem(t, TG_METHOD_INT16, TG_F32);
    const tg_view *source = trial_view(t, p.values[p.written == X ? Y : X]);
    const int64_t sample = tg_view_count(source) / p.layer.x.size[0];
    for (int64_t i = 0; i < tg_view_count(source); i++)
        view_set(source, i, view_get(source, i) * (i < sample ? 0 : i < 2 * sample ? 1e-15 : 1e15));
    check_result(t, &p, 4e-4, 1);
}

TEST(zeros_stay_zeros_and_no_sample_costs_another_bits) {
    run_trials(5, 24, check_samples_apart);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(int16_is_within_its_bound),
        cmocka_unit_test(bf16_is_within_its_bound),
        cmocka_unit_test(extreme_and_equal_values_do_not_overflow),
        cmocka_unit_test(infinities_and_nans_reach_what_they_do_in_a_plain_sum),
        cmocka_unit_test(zeros_stay_zeros_and_no_sample_costs_another_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
