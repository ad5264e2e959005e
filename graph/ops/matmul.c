#include "graph/ops/matmul.h"

#include <inttypes.h>
#include <math.h>

#include "base/number.h"
#include "graph/op.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/live.h"
#include "graph/ops/narrow.h"
#include "graph/ops/pack.h"
#include "graph/ops/pointwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/reshape.h"
#include "kernels/matmul_blocking.h"
#include "kernels/matmul_paired.h"

/* A block of the reduction shorter than this would be all epilogue. */
enum { DEPTH_GRANULE = 16 };
/* Costs for each element, as bench_operators times them. */
enum { STORE_OPERATIONS = 2, COPY_OPERATIONS = 2, TRANSPOSE_OPERATIONS = 4, FEWEST_BUSY_ROWS = 3 };
enum { PAIRED_ROW_OPERATIONS = 8, PAIRED_COLUMN_OPERATIONS = 3 };

/* The optional inputs that follow A and B. */
enum { LIVE_ROWS = 2, NARROW_A, NARROW_B, MOST_INPUTS };

typedef struct product {
    tg_shape batch;
    int64_t m, n, k, b_k;
} product;

static bool product_of(const tg_graph *graph, const tg_node *node, product *out) {
    const tg_matmul_attributes *attributes = node->attributes;
    const tg_matmul_arguments *flags = &attributes->arguments;
    tg_shape a = *tg_graph_shape(graph, node->inputs[0]);
    tg_shape b = *tg_graph_shape(graph, node->inputs[1]);
    if (flags->packed_b) b = TG_SHAPE(b.size[1], attributes->packed_columns);
    a.rank -= 2;
    b.rank -= 2;
    out->m = a.size[a.rank + flags->transpose_a];
    out->k = a.size[a.rank + !flags->transpose_a];
    out->b_k = b.size[b.rank + flags->transpose_b];
    out->n = b.size[b.rank + !flags->transpose_b];
    return tg_shape_broadcast(&a, &b, &out->batch) && out->k == out->b_k;
}

static int infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_matmul_attributes *attributes = node->attributes;
    product sizes = {0};
    if (!product_of(graph, node, &sizes))
        tg_graph_fail(graph, TG_INVALID,
                      "cannot multiply %s by %s: the inner sizes are %" PRId64 " and %" PRId64
                      ", and batch dimensions must broadcast",
                      tg_shape_text(tg_graph_shape(graph, node->inputs[0])).text,
                      tg_shape_text(tg_graph_shape(graph, node->inputs[1])).text, sizes.k, sizes.b_k);
    *out = (tg_signature){tg_graph_type(graph, node->inputs[0]), sizes.batch, false};
    out->shape.size[out->shape.rank++] = sizes.m;
    out->shape.size[out->shape.rank++] = sizes.n;
    if (attributes->arguments.packed_c)
        *out = (tg_signature){
            TG_F32, TG_SHAPE(tg_ceil_div(sizes.n, attributes->panel), sizes.m, attributes->panel), true};
    return 1;
}

static tg_value prepare(tg_graph *graph, const tg_node *node, const tg_target *target) {
    tg_matmul_attributes attributes = *(const tg_matmul_attributes *)node->attributes;
    tg_matmul_arguments *flags = &attributes.arguments;
    const tg_shape *weight = tg_graph_shape(graph, node->inputs[1]);
    const tg_value_info *info = tg_graph_info(graph, node->inputs[1]);
    bool is_reused =
        (info->role == TG_ROLE_PARAMETER && !info->is_in_place) || tg_graph_is_fixed(graph, node->inputs[1]);
    if (!is_reused || weight->rank != 2 || flags->transpose_a || tg_shape_count(weight) == 0)
        return TG_NO_VALUE;
    int32_t order[] = {flags->transpose_b, !flags->transpose_b};
    attributes.packed_columns = weight->size[order[1]];
    attributes.panel = tg_panel_width(target, attributes.packed_columns);
    *flags = (tg_matmul_arguments){.packed_b = true};
    tg_value packed = tg_pack(graph, node->inputs[1], order, attributes.panel);
    return TG_APPLY(graph, &tg_op_matmul, &attributes, node->inputs[0], packed);
}

static tg_value scale_weight(tg_graph *graph, const tg_node *node, tg_value factors) {
    const tg_matmul_arguments *flags = node->attributes;
    if (flags->packed_b) return TG_NO_VALUE;
    if (flags->transpose_b)
        factors = tg_reshape(graph, factors, &TG_SHAPE(tg_graph_shape(graph, factors)->size[0], 1));
    return tg_multiply(graph, node->inputs[1], factors);
}

static tg_value packed_gradient(tg_backward *backward, int input) {
    const tg_node *node = backward->node;
    tg_matmul_attributes attributes = *(const tg_matmul_attributes *)node->attributes;
    /* The gradient is zero in the rows that the mask calls dead, so nobody need look at those. */
    tg_value inputs[] = {backward->of_output[0], node->inputs[1], node->inputs[LIVE_ROWS]};
    attributes.arguments = (tg_matmul_arguments){.packed_b = true, .transpose_b = true};
    if (input == 1) {
        attributes.arguments = (tg_matmul_arguments){.packed_c = true, .transpose_a = true};
        inputs[0] = node->inputs[0];
        inputs[1] = backward->of_output[0];
    }
    return tg_graph_add(backward->graph, &tg_op_matmul, &attributes, inputs, node->input_count).at[0];
}

/* The same for a plain matrix B, such as a weight in place. A product with a mask has a plain A. */
static tg_value masked_gradient(tg_backward *backward, int input) {
    const tg_node *node = backward->node;
    const bool is_turned = ((const tg_matmul_arguments *)node->attributes)->transpose_b;
    tg_matmul_attributes attributes = {
        .arguments = {.transpose_a = input == 1, .transpose_b = input == 0 && !is_turned}};
    tg_value inputs[] = {backward->of_output[0], node->inputs[!input], node->inputs[LIVE_ROWS]};
    if (input == 1 && !is_turned) TG_SWAP(tg_value, inputs[0], inputs[1]);
    return tg_graph_add(backward->graph, &tg_op_matmul, &attributes, inputs, TG_COUNT_OF(inputs)).at[0];
}

static tg_value gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_matmul_arguments *flags = backward->node->attributes;
    if (flags->packed_b) return packed_gradient(backward, input);
    tg_value a = backward->node->inputs[0];
    tg_value b = backward->node->inputs[1];
    tg_value upstream = backward->of_output[0];
    if (backward->node->input_count > LIVE_ROWS) return masked_gradient(backward, input);
    tg_value whole = TG_NO_VALUE;
    if (input == 0)
        whole = flags->transpose_a ? tg_matmul(graph, b, upstream, flags->transpose_b, true)
                                   : tg_matmul(graph, upstream, b, false, !flags->transpose_b);
    else
        whole = flags->transpose_b ? tg_matmul(graph, upstream, a, true, flags->transpose_a)
                                   : tg_matmul(graph, a, upstream, !flags->transpose_a, false);
    return tg_sum_to(graph, whole, tg_graph_shape(graph, backward->node->inputs[input]));
}

static tg_live live(tg_demand *demand, int input) {
    const tg_matmul_arguments *flags = demand->node->attributes;
    const int rank = tg_graph_shape(demand->graph, demand->node->outputs[0])->rank;
    return input == 0 && !flags->transpose_a ? tg_live_along(demand, input, 1U << (rank - 1)) : TG_ALL_LIVE;
}

static tg_value live_rows(const tg_demand *demand) {
    const tg_matmul_arguments *flags = demand->node->attributes;
    const tg_shape *shape = tg_graph_shape(demand->graph, demand->node->outputs[0]);
    if (shape->rank != 2 || flags->transpose_a) return TG_NO_VALUE;
    const tg_value mask = tg_live_across(demand->graph, &demand->of_output[0], shape, 1U << 1, shape).mask;
    return mask == TG_NO_VALUE ? mask : tg_reshape(demand->graph, mask, &TG_SHAPE(shape->size[0]));
}

/* The last three axes are N, M and K. */
static void measure(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    const tg_matmul_arguments *flags = (const tg_matmul_arguments *)tiling->arguments;
    const int64_t *last = block + tiling->grid.axis_count - 3;
    double batch = 1;
    for (const int64_t *axis = block; axis < last; axis++) batch *= (double)*axis;
    double n = tg_padded_length(tiling->target, last[0]);
    double m = (double)last[1];
    double k = (double)last[2];
    /* Blocks of one vector are bound by loads, and a few rows wait on the latency of their sums. */
    double slowdown = n > tiling->target->vector_operations ? 1 : n > (double)last[0] ? 1.4 : 1.15;
    work->flops = 2 * batch * fmax(m, FEWEST_BUSY_ROWS) * n * k * slowdown;
    double for_b =
        flags->transpose_b ? TRANSPOSE_OPERATIONS : tg_matmul_copies_b(flags, last[1]) * COPY_OPERATIONS;
    /* A matrix unit takes its operands either way round, and stores its sums as it goes. */
    if (tiling->target->is_host)
        work->operations =
            batch * (STORE_OPERATIONS * m * n + for_b * k * n + flags->copy_a * COPY_OPERATIONS * m * k);
    /* Only one slab's depth of A and B is in use at a time. */
    work->passing_bytes = sizeof(float) * (m + n) * (batch * k - fmin(k, TG_MATMUL_SLAB_DEPTH));
    work->scratch_bytes = tg_matmul_scratch_bytes(flags, last[1], last[0], last[2]);
    if (flags->pairs_terms) {
        work->flops *= tiling->target->f32_flops / tiling->target->paired_flops;
        work->operations +=
            batch * k *
            (PAIRED_ROW_OPERATIONS * m + PAIRED_COLUMN_OPERATIONS * n * ceil(m / TG_PAIRED_STRIP_ROWS));
    }
    if (flags->method == TG_METHOD_F32) return;
    work->flops *= tiling->target->f32_flops / tg_target_flops(tiling->target, flags->method);
    const double own_lines = flags->narrows_a * m + flags->narrows_b * n;
    work->operations = batch * (STORE_OPERATIONS * m * n * ceil(k / flags->run) +
                                tg_narrowing_operations(flags->method) * own_lines * k);
    work->unread_bytes =
        sizeof(float) * (!flags->narrows_a * m + !flags->narrows_b * (double)last[0]) * batch * k;
    work->passing_bytes =
        work->passing_bytes / 2 + work->unread_bytes + sizeof(float) / 2.0 * own_lines * batch * k;
}

static void follow(tg_tiled *operand, int rows, int columns, bool is_transposed, int32_t panel) {
    tg_tiled_matrix(operand, is_transposed ? columns : rows, is_transposed ? rows : columns, panel);
}

static bool is_gradient(const tg_node *node) {
    return node->phase == TG_PHASE_INPUT_GRADIENT || node->phase == TG_PHASE_WEIGHT_GRADIENT;
}

/* Of N: a packed operand's panels, and those of B's narrow form. */
static int32_t column_granule(const tg_matmul_attributes *attributes, const tg_target *target, int64_t n) {
    const tg_matmul_arguments *flags = &attributes->arguments;
    return flags->packed_c || (flags->packed_b && !flags->transpose_b) ? attributes->panel
                                                                       : tg_panel_width(target, n);
}

/* Each block of C narrows its own lines. Blocks are about square, fit the cache, and keep every core busy. */
static double own_narrowing_cycles(const product *sizes, const tg_target *target, tg_method method,
                                   bool is_a) {
    const double batch = (double)tg_shape_count(&sizes->batch);
    const double lines = (double)(is_a ? sizes->m : sizes->n), across = (double)(is_a ? sizes->n : sizes->m);
    const double area =
        fmin(batch * lines * across / target->lane_count, (double)target->cache_bytes / 2 / sizeof(float));
    const double blocks_across = fmax(across / fmax(sqrt(area), area / lines), 1);
    return batch * lines * (double)sizes->k * blocks_across * tg_narrowing_operations(method) /
           target->vector_operations;
}

static double product_flops(const product *sizes) {
    return 2 * (double)tg_shape_count(&sizes->batch) * (double)sizes->m * (double)sizes->n * (double)sizes->k;
}

static tg_narrowing_cost narrowing_cost(const tg_graph *graph, const tg_node *node, const tg_target *target,
                                        int input) {
    const tg_matmul_arguments *flags = node->attributes;
    product sizes = {0};
    product_of(graph, node, &sizes);
    return (tg_narrowing_cost){own_narrowing_cycles(&sizes, target, flags->method, input == NARROW_A),
                               product_flops(&sizes) / tg_target_flops(target, flags->method)};
}

static bool gains_by(const tg_graph *graph, const tg_node *node, const product *sizes,
                     const tg_target *target, tg_method method) {
    enum { SHORTEST_RUN = 32 };
    if (sizes->k < SHORTEST_RUN || product_flops(sizes) == 0) return false;
    double spent = 0;
    for (int i = 0; i < 2; i++) {
        const tg_value operand = node->inputs[i];
        const bool serves_all_trips = node->loop && !tg_changes_in_loop(graph, node, operand);
        const double form = tg_form_cycles(target, method, tg_elements_to_narrow(graph, operand));
        spent += fmin(form / (serves_all_trips ? (double)node->trip_count : 1),
                      own_narrowing_cycles(sizes, target, method, i == 0));
    }
    return product_flops(sizes) * (1 / target->f32_flops - 1 / tg_target_flops(target, method)) > spent;
}

/* In the backward pass, the rows whose upstream gradient is not zero. */
static tg_value rows_to_multiply(tg_graph *graph, const tg_node *node, const product *sizes) {
    const tg_matmul_arguments *flags = node->attributes;
    const tg_value live = node->inputs[LIVE_ROWS];
    if (!is_gradient(node) || node->loop || sizes->batch.rank > 0 ||
        (flags->transpose_a && flags->transpose_b))
        return live;
    if (!flags->transpose_a) return tg_nonzero_rows(graph, node->inputs[0], live);
    const tg_node *of_a = tg_graph_info(graph, tg_graph_storage(graph, node->inputs[0]))->producer;
    const bool a_is_upstream = !flags->packed_c && of_a && of_a->phase == TG_PHASE_INPUT_GRADIENT;
    return tg_nonzero_rows(graph, node->inputs[!a_is_upstream], live);
}

static void narrow(tg_graph *graph, tg_node *node, const tg_target *target, tg_method method) {
    tg_matmul_attributes attributes = *(const tg_matmul_attributes *)node->attributes;
    tg_matmul_arguments *flags = &attributes.arguments;
    product sizes = {0};
    product_of(graph, node, &sizes);
    if (!gains_by(graph, node, &sizes, target, method)) return;
    flags->method = method;
    flags->run =
        tg_run_length(sizes.k, flags->packed_b && flags->transpose_b ? attributes.panel : TG_RUN_GRANULE);
    const tg_value live = node->inputs[LIVE_ROWS] = rows_to_multiply(graph, node, &sizes);
    const tg_narrowing as_rows = {method, flags->run, 0, flags->transpose_a, false};
    const tg_narrowing as_panels = {method, flags->run, column_granule(&attributes, target, sizes.n),
                                    !flags->transpose_b, flags->packed_b};
    /* B comes first, so that A is narrowed nearer to its use. */
    node->inputs[NARROW_B] =
        tg_narrow(graph, node->inputs[1], flags->transpose_a ? live : TG_NO_VALUE, &as_panels);
    /* The forward pass's masks differ from product to product, which would keep them from sharing a form. */
    node->inputs[NARROW_A] =
        tg_narrow(graph, node->inputs[0], is_gradient(node) ? live : TG_NO_VALUE, &as_rows);
    node->input_count = MOST_INPUTS;
    const void *kept = tg_heap_copy(&graph->heap, &attributes, sizeof attributes);
    if (tg_graph_check(graph, kept ? TG_OK : TG_NO_MEMORY)) node->attributes = kept;
}

static tg_value pair_terms(tg_graph *graph, const tg_node *node, const tg_target *target) {
    (void)target;
    tg_matmul_attributes attributes = *(const tg_matmul_attributes *)node->attributes;
    tg_matmul_arguments *flags = &attributes.arguments;
    product sizes = {0};
    product_of(graph, node, &sizes);
    if (flags->method != TG_METHOD_F32 || !flags->packed_b || flags->transpose_b ||
        !tg_paired_gains(sizes.m, sizes.n, sizes.k, attributes.panel))
        return TG_NO_VALUE;
    flags->pairs_terms = true;
    return tg_graph_add(graph, &tg_op_matmul, &attributes, node->inputs, node->input_count).at[0];
}

static void choose_kernel(const tg_node *node, const product *sizes, tg_tiling *tiling) {
    enum { LEAST_SIZE_TO_SKIP_ZEROS = 16 };
    tg_matmul_arguments *flags = (tg_matmul_arguments *)tiling->arguments;
    flags->skips_zeros = !flags->pairs_terms && tiling->target->is_host &&
                         tg_min(sizes->m, tg_min(sizes->n, sizes->k)) >= LEAST_SIZE_TO_SKIP_ZEROS;
    if (flags->method != TG_METHOD_F32) {
        flags->mixes_rows = is_gradient(node);
        flags->uses_vnni = tiling->target->has_vnni;
        flags->uses_winograd = tiling->target->gains_by_winograd;
        flags->narrows_a = node->inputs[NARROW_A] == TG_NO_VALUE;
        flags->narrows_b = node->inputs[NARROW_B] == TG_NO_VALUE;
        tiling->operands[TG_MATMUL_A].takes = tiling->operands[TG_MATMUL_B].takes = TG_TAKES_HALVES;
        tiling->kernel = &tg_kernel_matmul_narrow;
        return;
    }
    flags->copy_a = flags->transpose_a && tiling->target->is_host &&
                    tg_matmul_should_copy_a(sizes->m, sizes->n, tiling->target->panel_width);
    flags->skips_rows = node->input_count > LIVE_ROWS || (is_gradient(node) && flags->skips_zeros);
    tiling->kernel = &tg_kernel_matmul;
}

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_matmul_attributes *attributes = node->attributes;
    const tg_matmul_arguments *flags = &attributes->arguments;
    product sizes = {0};
    product_of(graph, node, &sizes);
    bool packed_k = flags->packed_b && flags->transpose_b;
    const bool is_narrow = flags->method != TG_METHOD_F32;
    const int32_t panel = column_granule(attributes, tiling->target, sizes.n);
    for (int d = 0; d < sizes.batch.rank; d++) tg_tiling_axis(tiling, sizes.batch.size[d], 1);
    int n = tg_tiling_axis(tiling, sizes.n, panel);
    int m = tg_tiling_axis(tiling, sizes.m, flags->transpose_a ? 4 : 1);
    int k = tg_tiling_axis(tiling, sizes.k,
                           is_narrow  ? flags->run
                           : packed_k ? attributes->panel
                                      : DEPTH_GRANULE);
    follow(tg_tiling_read(tiling, node->inputs[0]), m, k, flags->transpose_a, 0);
    follow(tg_tiling_read(tiling, node->inputs[1]), k, n, flags->transpose_b,
           flags->packed_b ? attributes->panel : 0);
    follow(tg_tiling_write(tiling, node->outputs[0]), m, n, false, flags->packed_c ? attributes->panel : 0);
    tg_tiled *mask = tg_tiling_read(tiling, node->inputs[LIVE_ROWS]);
    if (mask->value != TG_NO_VALUE) tg_tiled_follow(mask, 0, flags->transpose_a ? k : m);
    tg_tiled *narrow_a = tg_tiling_read(tiling, node->inputs[NARROW_A]);
    tg_tiled *narrow_b = tg_tiling_read(tiling, node->inputs[NARROW_B]);
    if (narrow_a->value != TG_NO_VALUE) tg_tiled_narrow_form(narrow_a, m, k, flags->run, 0);
    if (narrow_b->value != TG_NO_VALUE) tg_tiled_narrow_form(narrow_b, n, k, flags->run, panel);
    choose_kernel(node, &sizes, tiling);
    tiling->has_epilogue = !flags->packed_c;
    tiling->relu_offset = offsetof(tg_matmul_arguments, relu);
    tiling->first_upcoming = tiling->target->is_host ? TG_MATMUL_UPCOMING : 0;
    tiling->sliceable_axes = 1U << m | (packed_k ? 0 : 1U << k);
    tiling->divisible_axes = flags->packed_b || flags->packed_c ? 0 : ~0U;
    const int axes[] = {[TG_MATMUL_ROWS] = flags->packed_c ? k : m,
                        [TG_MATMUL_DEPTH] = flags->packed_c ? m
                                            : packed_k      ? n
                                                            : k,
                        [TG_MATMUL_COLUMNS] = packed_k ? k : n};
    tiling->serial_axis = axes[attributes->serial_axis];
    tiling->serial_count = attributes->serial_count;
    tiling->flops_per_point = 2;
    tiling->measure = measure;
}

const tg_op tg_op_matmul = {.name = "matmul",
                            .attribute_bytes = sizeof(tg_matmul_attributes),
                            .infer = infer,
                            .prepare = prepare,
                            .scale_weight = scale_weight,
                            .gradient = gradient,
                            .live = live,
                            .live_rows = live_rows,
                            .narrow = narrow,
                            .narrowing_cost = narrowing_cost,
                            .pair_terms = pair_terms,
                            .tile = tile};

static tg_value with_rank(tg_graph *graph, tg_value x, int rank) {
    const tg_shape shape = tg_shape_with_rank(tg_graph_shape(graph, x), rank);
    return tg_reshape(graph, x, &shape);
}

tg_value tg_matmul(tg_graph *graph, tg_value a, tg_value b, bool transpose_a, bool transpose_b) {
    tg_matmul_attributes attributes = {.arguments = {.transpose_a = transpose_a, .transpose_b = transpose_b}};
    tg_shape shape = *tg_graph_shape(graph, a);
    int b_rank = tg_graph_shape(graph, b)->rank;
    int rank = (int)tg_max(shape.rank, b_rank);
    if (shape.rank < 2 || b_rank < 2 || rank > TG_MAX_AXES - 1)
        return tg_graph_fail(graph, TG_UNSUPPORTED, "a matrix product takes ranks 2 to %d, not %d and %d",
                             TG_MAX_AXES - 1, shape.rank, b_rank);
    if (!tg_dtype_is_float(tg_graph_type(graph, a)) || !tg_dtype_is_float(tg_graph_type(graph, b)))
        return tg_graph_fail(graph, TG_UNSUPPORTED,
                             "a matrix product takes real values; cast its inputs to f32");
    if (b_rank > 2 || transpose_a) {
        a = with_rank(graph, a, rank);
        b = with_rank(graph, b, rank);
        return TG_APPLY(graph, &tg_op_matmul, &attributes, a, b);
    }
    /* With one B for all, the batch is only more rows. */
    tg_value rows = tg_flatten(graph, a, rank - 1);
    tg_value result = TG_APPLY(graph, &tg_op_matmul, &attributes, rows, b);
    shape.size[rank - 1] = tg_graph_shape(graph, result)->size[1];
    return tg_reshape(graph, result, &shape);
}

void tg_matmul_serialize(tg_graph *graph, tg_value x, tg_matmul_axis axis, int32_t count) {
    tg_node *node = tg_graph_info(graph, tg_graph_storage(graph, x))->producer;
    if (!node || node->op != &tg_op_matmul) return;
    tg_matmul_attributes *attributes = tg_heap_copy(&graph->heap, node->attributes, sizeof *attributes);
    tg_graph_check(graph, attributes ? TG_OK : TG_NO_MEMORY);
    if (!attributes) return;
    attributes->serial_axis = axis;
    attributes->serial_count = count;
    node->attributes = attributes;
}
