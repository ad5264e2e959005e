/* A fused map gives the bits of its kernels in turn, over random shapes, strides and broadcasts. */
#include <string.h>

#include "base/size.h"
#include "kernels/binary.h"
#include "kernels/channel_norm.h"
#include "kernels/fused_map.h"
#include "kernels/unary.h"
#include "tests/support/check.h"
#include "tests/support/elements.h"

#define LIST_KERNEL(name) &tg_kernel_##name,
static const tg_kernel *const kernels[] = {TG_FUSIBLE_KERNELS(LIST_KERNEL)};
static const tg_pointwise_arguments constants = {.alpha = 0.5F, .beta = 0.25F};

enum { X, Y, Z, W, FIRST, LAST, OPERANDS, TEMPORARY = TG_MAP_MOST_OPERANDS };

static int input_count(const tg_kernel *kernel) {
    if (kernel == &tg_kernel_clip) return 3;
    if (kernel == &tg_kernel_apply_norm || strstr(kernel->name, "clip_gradient")) return 4;
    const bool is_binary = kernel == &tg_kernel_add || kernel == &tg_kernel_subtract ||
                           kernel == &tg_kernel_gate || kernel == &tg_kernel_multiply ||
                           kernel == &tg_kernel_divide;
    return is_binary || strstr(kernel->name, "_gradient") ? 2 : 1;
}

/* Rows of several pieces, and pieces of several rows, as well as small blocks. */
static tg_shape random_shape(tg_random *random) {
    switch (tg_random_below(random, 4)) {
    case 0:
        return TG_SHAPE(1 + tg_random_below(random, 3), 500 + tg_random_below(random, 700));
    case 1:
        return TG_SHAPE(2, 1 + tg_random_below(random, 40), 1 + tg_random_below(random, 50));
    default:
        return random_block_shape(random);
    }
}

/* FIRST = x + y, and LAST = kernel(FIRST * z, y, z, w) - x. */
static void check_steps(const tg_kernel *kernel, tg_isa isa, tg_random *random) {
    const tg_shape shape = random_shape(random);
    tg_random *gaps = tg_random_below(random, 2) ? random : NULL;
    tg_view *views[OPERANDS];
    for (int v = 0; v < OPERANDS; v++)
        views[v] = view_fill_uniform(
            view_new(gaps, TG_F32, v >= FIRST ? shape : random_broadcast_of(random, shape)), random, -4, 4);
    tg_view *first = view_new(NULL, TG_F32, shape);
    tg_view *product = view_new(NULL, TG_F32, shape);
    tg_view *last = view_new(NULL, TG_F32, shape);
    const int inputs = input_count(kernel);
    const tg_view *operands[] = {product, views[Y], views[Z], views[W], NULL};
    operands[inputs] = last;
    assert_null(RUN_KERNEL(&tg_kernel_add, isa, NULL, views[X], views[Y], first));
    assert_null(RUN_KERNEL(&tg_kernel_multiply, isa, NULL, first, views[Z], product));
    assert_null(call_kernel(
        kernel, isa, (tg_vertex){.operands = operands, .operand_count = inputs + 1, .arguments = &constants},
        0));
    assert_null(RUN_KERNEL(&tg_kernel_subtract, isa, NULL, last, views[X], last));

    tg_fused_map_arguments arguments = {
        .steps = {{tg_fusible_index(&tg_kernel_add), .places = {X, Y, FIRST}},
                  {tg_fusible_index(&tg_kernel_multiply), .places = {FIRST, Z, TEMPORARY}},
                  {tg_fusible_index(kernel), {TEMPORARY, Y, Z, W}, constants},
                  {tg_fusible_index(&tg_kernel_subtract), .places = {TEMPORARY, X, LAST}}},
        .step_count = 4,
        .costliest_step = (int32_t)tg_random_below(random, 4),
        .operand_count = OPERANDS,
        .prefetched = (uint32_t)tg_random_below(random, 4) << FIRST};
    arguments.steps[2].places[inputs] = TEMPORARY;
    assert_null(RUN_KERNEL(&tg_kernel_fused_map, isa, &arguments, views[X], views[Y], views[Z], views[W],
                           views[FIRST], views[LAST]));
    assert_true(views_have_same_bits(views[FIRST], first));
    if (!views_have_same_bits(views[LAST], last)) fail_msg("%s differs as a step", kernel->name);
    for (int v = 0; v < OPERANDS; v++) view_free(views[v]);
    view_free(first);
    view_free(product);
    view_free(last);
}

TEST(steps_have_the_bits_of_their_kernels) {
    tg_random random = {.key = 1};
    FOR_EACH_ISA(isa) {
        for (int k = 0; k < TG_COUNT_OF(kernels); k++)
            for (int trial = 0; trial < 12; trial++) check_steps(kernels[k], isa, &random);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(steps_have_the_bits_of_their_kernels)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
