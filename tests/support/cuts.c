#include "tests/support/cuts.h"

#include <string.h>

#include "base/number.h"
#include "graph/op.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/expand.h"
#include "kernels/reduce.h"
#include "tests/support/check.h"
#include "tests/support/elements.h"

enum { MOST_BLOCKS = 12 };

int64_t random_between(tg_random *random, int64_t low, int64_t high) {
    return low + tg_random_below(random, high - low + 1);
}

tg_dtype random_device_type(tg_random *random) {
    return tg_random_below(random, 3) ? (tg_dtype)random_between(random, TG_F32, TG_BOOL) : TG_F32;
}

tg_shape random_shape(tg_random *random, int least_rank, int most_rank, int64_t most_elements) {
    for (;;) {
        tg_shape shape = {.rank = (int32_t)random_between(random, least_rank, most_rank)};
        for (int d = 0; d < shape.rank; d++)
            shape.size[d] = tg_random_below(random, 40)
                                ? random_between(random, 1, tg_random_below(random, 2) ? 5 : 70)
                                : 0;
        if (tg_shape_count(&shape) <= most_elements) return shape;
    }
}

void trial_begin(trial *t, tg_random *random) {
    *t = (trial){.random = random};
    tg_graph_init(&t->graph, 1);
}

void trial_end(trial *t) {
    for (int v = 0; v < TRIAL_MAX_VALUES; v++) view_free(t->values[v]);
    tg_graph_release(&t->graph);
}

void run_trials(uint64_t seed, int count, void (*check)(trial *t)) {
    tg_random random = {.key = seed};
    for (int n = 0; n < count; n++) {
        trial t;
        trial_begin(&t, &random);
        check(&t);
        trial_end(&t);
    }
}

tg_view *trial_view(trial *t, tg_value value) {
    assert_ok(t->graph.status);
    value = tg_graph_storage(&t->graph, value);
    assert_in_range(value, 0, TRIAL_MAX_VALUES - 1);
    const tg_value_info *info = tg_graph_info(&t->graph, value);
    if (!t->values[value]) {
        t->values[value] = view_new(NULL, info->type, TG_SHAPE(tg_shape_count(&info->shape)));
        if (info->data)
            memcpy(t->values[value]->data, info->data, (size_t)tg_shape_bytes(&info->shape, info->type));
    }
    return t->values[value];
}

static tg_view *fill(tg_view *view, tg_random *random, int64_t low, int64_t high) {
    const bool is_unsigned = view->type == TG_U8 || view->type == TG_BOOL;
    return view_fill_integers(view, random, is_unsigned ? 0 : low, view->type == TG_BOOL ? 1 : high);
}

tg_value trial_variable(trial *t, tg_dtype type, tg_shape shape, int64_t low, int64_t high) {
    const tg_value value = tg_graph_source(&t->graph, TG_ROLE_INPUT, "x", type, &shape);
    fill(trial_view(t, value), t->random, low, high);
    return value;
}

tg_value trial_input(trial *t, tg_dtype type, tg_shape shape, int64_t low, int64_t high) {
    if (tg_random_below(t->random, 8)) return trial_variable(t, type, shape, low, high);
    tg_view *elements = fill(view_new(NULL, type, shape), t->random, low, high);
    const tg_value value = tg_graph_constant(&t->graph, type, &shape, elements->data);
    view_free(elements);
    return value;
}

tg_value trial_gradient(trial *t, tg_value result, tg_value upstream, tg_value source) {
    tg_graph *graph = &t->graph;
    assert_in_range(graph->values.count, 1, TRIAL_MAX_VALUES);
    tg_value gradient[TRIAL_MAX_VALUES];
    bool depends[TRIAL_MAX_VALUES] = {0};
    for (int v = 0; v < TRIAL_MAX_VALUES; v++) gradient[v] = v == result ? upstream : TG_NO_VALUE;
    depends[source] = true;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        bool any = false;
        for (int i = 0; i < node->input_count; i++)
            any |= node->inputs[i] != TG_NO_VALUE && depends[node->inputs[i]];
        for (int o = 0; o < node->output_count; o++) depends[node->outputs[o]] = any;
    }
    for (int n = graph->nodes.count - 1; n >= 0; n--) {
        const tg_node *node = graph->nodes.items[n];
        tg_backward backward = {.graph = graph, .node = node};
        bool is_reached = false;
        for (int o = 0; o < node->output_count; o++) {
            backward.of_output[o] = gradient[node->outputs[o]];
            is_reached |= backward.of_output[o] != TG_NO_VALUE;
        }
        for (int i = 0; i < TG_MAX_INPUTS; i++) {
            backward.wanted[i] = node->inputs[i] != TG_NO_VALUE && depends[node->inputs[i]];
            backward.shared[i] = TG_NO_VALUE;
        }
        for (int i = 0; is_reached && i < node->input_count; i++) {
            const tg_value term = backward.wanted[i] ? node->op->gradient(&backward, i) : TG_NO_VALUE;
            if (term == TG_NO_VALUE) continue;
            assert_true(tg_shape_equal(tg_graph_shape(graph, term), tg_graph_shape(graph, node->inputs[i])));
            tg_value *sum = &gradient[node->inputs[i]];
            *sum = *sum == TG_NO_VALUE ? term : tg_add(graph, *sum, term);
        }
    }
    if (gradient[source] != TG_NO_VALUE) return gradient[source];
    return tg_full(graph, tg_graph_type(graph, source), tg_graph_shape(graph, source), 0);
}

/* Running */

static void copy_elements(const tg_view *to, const tg_view *from) {
    const int64_t length = to->rank ? to->size[to->rank - 1] : 1;
    for (int64_t first = 0; first < tg_view_count(to); first += length) {
        const void *source = view_address(from, first);
        void *destination = view_address(to, first);
        if (to->type == from->type) memcpy(destination, source, (size_t)length * tg_dtype_bytes(to->type));
        for (int64_t i = 0; to->type != from->type && i < length; i++)
            tg_store_real(destination, to->type, i, tg_load_real(source, from->type, i));
    }
}

static tg_dtype kernel_type(const tg_tiling *tiling, const tg_tiled *operand) {
    const tg_dtype type = tg_graph_type(tiling->graph, operand->value);
    if (operand->takes >> type & 1U) return type;
    return tg_dtype_is_half(type) && !tiling->takes_half ? TG_F32 : type;
}

/* Which of the operand's partial results a block writes. */
static int64_t part_of(const tg_tiling *tiling, const tg_tiled *operand, const tg_cell *cell) {
    int64_t part = 0;
    for (int a = 0; a < tiling->grid.axis_count; a++)
        if (!tg_cover_follows(&operand->cover, a)) part = part * tiling->grid.axes[a].parts + cell->part[a];
    return part;
}

/* A written operand's block goes to its row of partials[i], which is [parts, elements]. */
static tg_fault run_block(trial *t, const tg_tiling *tiling, const tg_cell *cell, tg_isa isa,
                          tg_view *const *partials) {
    tg_view places[TG_MAX_TILED];
    tg_view *blocks[TG_MAX_TILED] = {0};
    int64_t extent[TG_MAX_AXES];
    for (int a = 0; a < tiling->grid.axis_count; a++) extent[a] = cell->box.end[a] - cell->box.begin[a];
    for (int i = 0; i < tiling->operand_count; i++) {
        const tg_tiled *operand = &tiling->operands[i];
        if (operand->value == TG_NO_VALUE) continue;
        const tg_view *whole = partials[i] ? partials[i] : trial_view(t, operand->value);
        const int64_t skipped = partials[i] ? part_of(tiling, operand, cell) * whole->stride[0] : 0;
        tg_box region;
        tg_cover_region(&operand->cover, cell, &region);
        tg_box_view((char *)whole->data + (size_t)skipped * tg_dtype_bytes(whole->type), whole->type,
                    &operand->cover.shape, NULL, &region, &places[i]);
        assert_true(tg_view_count(&places[i]) <= tg_cover_largest(&operand->cover, &tiling->grid));
        tg_shape shape = {.rank = places[i].rank};
        memcpy(shape.size, places[i].size, sizeof shape.size);
        blocks[i] =
            view_new(tg_random_below(t->random, 2) ? t->random : NULL, kernel_type(tiling, operand), shape);
        memcpy(blocks[i]->origin, places[i].origin, sizeof places[i].origin);
        if (!partials[i]) copy_elements(blocks[i], &places[i]);
    }
    const tg_vertex vertex = {(const tg_view *const *)blocks, tiling->operand_count, tiling->arguments,
                              .replica = t->replica, .micro_batch = t->micro_batch};
    const tg_fault fault =
        call_kernel(tiling->kernel, isa, vertex, tg_tiling_work(tiling, extent).scratch_bytes);
    for (int i = 0; i < tiling->operand_count; i++) {
        if (partials[i]) copy_elements(&places[i], blocks[i]);
        view_free(blocks[i]);
    }
    return fault;
}

/* The rows of a matrix, each in the operand's own shape. */
static tg_view as_parts(const tg_view *rows, const tg_shape *each) {
    tg_shape shape = {each->rank + 1, {rows->size[0]}};
    memcpy(shape.size + 1, each->size, (size_t)each->rank * sizeof *shape.size);
    return tg_view_dense(rows->data, rows->type, &shape);
}

static void combine(trial *t, const tg_tiling *tiling, const tg_tiled *operand, const tg_view *partials,
                    tg_isa isa) {
    tg_view *total = view_new(NULL, partials->type, TG_SHAPE(1, partials->size[1]));
    const tg_kernel *kernel = operand->combine ? operand->combine : &tg_kernel_sum;
    const tg_shape each = operand->combine ? operand->cover.shape : TG_SHAPE(partials->size[1]);
    const tg_view from = as_parts(partials, &each);
    const tg_view to = as_parts(total, &each);
    if (partials->size[0] == 1)
        copy_elements(total, partials);
    else
        assert_null(RUN_KERNEL(kernel, isa, tiling->arguments, &from, &to));
    copy_elements(trial_view(t, operand->value), total);
    view_free(total);
}

static tg_fault run_node(trial *t, const tg_node *node, tg_isa isa) {
    const bool is_quick = t->varies_instructions && tg_random_below(t->random, 3) && tg_isa_has_vnni(isa);
    const tg_target target = {
        .has_vnni = is_quick, .gains_by_winograd = is_quick, .panel_width = 16, .vector_operations = 16};
    tg_tiling tiling;
    tg_tiling_describe(&t->graph, node, &target, &tiling);
    tg_grid *grid = &tiling.grid;
    tg_cell cell;
    for (int64_t cuts = tg_random_below(t->random, 5); cuts > 0 && grid->axis_count > 0; cuts--) {
        tg_axis *axis = &grid->axes[tg_random_below(t->random, grid->axis_count)];
        const int64_t room = MOST_BLOCKS * axis->parts / tg_grid_vertex_count(grid);
        axis->parts = (int32_t)random_between(t->random, 1, tg_min(room, tg_axis_units(axis)));
    }
    const int64_t block_count = tg_grid_vertex_count(grid);
    tg_grid_cell(grid, block_count - 1, &cell);
    tg_view *partials[TG_MAX_TILED] = {0};
    for (int i = 0; i < tiling.operand_count; i++) {
        const tg_tiled *operand = &tiling.operands[i];
        const tg_shape shape =
            TG_SHAPE(part_of(&tiling, operand, &cell) + 1, tg_shape_count(&operand->cover.shape));
        if (operand->access != TG_ACCESS_WRITE) continue;
        if (shape.size[0] == 1) assert_true(tg_cover_partitions(&operand->cover, grid));
        partials[i] = view_new(NULL, kernel_type(&tiling, operand), shape);
    }
    tg_fault fault = NULL;
    for (int64_t block = 0; block < block_count && !fault; block++) {
        tg_grid_cell(grid, block, &cell);
        fault = run_block(t, &tiling, &cell, isa, partials);
    }
    for (int i = 0; i < tiling.operand_count; i++) {
        if (partials[i]) combine(t, &tiling, &tiling.operands[i], partials[i], isa);
        view_free(partials[i]);
    }
    return fault;
}

tg_fault trial_run(trial *t) {
    assert_ok(t->graph.status);
    tg_isa isa;
    do isa = (tg_isa)tg_random_below(t->random, TG_ISA_COUNT);
    while (!tg_isa_is_available(isa));
    if (t->only_isa != TG_ISA_PLAIN) isa = t->only_isa;
    tg_fault fault = NULL;
    for (int n = 0; n < t->graph.nodes.count && !fault; n++)
        if (!t->graph.nodes.items[n]->op->is_alias) fault = run_node(t, t->graph.nodes.items[n], isa);
    return fault;
}

void check_moves(trial *t, tg_value result, const tg_shape *shape, const tg_value *inputs, int input_count,
                 const int64_t *from, double fill_value) {
    assert_ok(t->graph.status);
    assert_string_equal(tg_shape_text(tg_graph_shape(&t->graph, result)).text, tg_shape_text(shape).text);
    const tg_dtype type = tg_graph_type(&t->graph, inputs[0]);
    const int64_t count = tg_shape_count(shape);
    const int chosen = (int)tg_random_below(t->random, input_count);
    const bool has_gradient = tg_dtype_is_float(type) && !tg_graph_is_weight(&t->graph, inputs[chosen]);
    const tg_value upstream = trial_variable(t, type, *shape, -2, 2);
    const tg_value gradient =
        has_gradient ? trial_gradient(t, result, upstream, inputs[chosen]) : TG_NO_VALUE;
    assert_null(trial_run(t));
    const tg_view *actual = trial_view(t, result);
    assert_int_equal(actual->type, type);
    const int64_t chosen_count = trial_view(t, inputs[chosen])->size[0];
    double *sums = TG_NEW(double, chosen_count);
    for (int64_t i = 0; i < count; i++) {
        int input = 0;
        int64_t place = from[i];
        while (place >= trial_view(t, inputs[input])->size[0])
            place -= trial_view(t, inputs[input++])->size[0];
        assert_near("moved", view_get(actual, i),
                    place < 0 ? fill_value : view_get(trial_view(t, inputs[input]), place), 0);
        if (has_gradient && place >= 0 && input == chosen) sums[place] += view_get(t->values[upstream], i);
    }
    for (int64_t i = 0; has_gradient && i < chosen_count; i++)
        assert_near("gradient", view_get(trial_view(t, gradient), i), sums[i], 0);
    tg_free(sums);
}
