#include "graph/ops/linear_algebra.h"

#include <inttypes.h>

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/matmul.h"
#include "graph/ops/movement.h"
#include "graph/ops/pointwise.h"
#include "graph/ops/reshape.h"
#include "graph/ops/transpose.h"
#include "graph/ops/trilu.h"
#include "graph/ops/unary.h"
#include "kernels/linear_algebra.h"

/* What a result has for each matrix of m by n, the lesser of which is k. */
typedef enum result_form { NONE, MATRIX, K_BY_K, K_REALS, K_INTEGERS, ONE_REAL, ONE_INTEGER } result_form;

typedef struct matrix_function {
    const tg_kernel *kernel;
    enum { ANY_SIZE, SQUARE, WIDE } needs;
    int copies;
    double operations; /* for each of m n k */
    result_form results[TG_MAX_OUTPUTS];
} matrix_function;

static tg_matrix_size size_of(const tg_shape *shape) {
    return (tg_matrix_size){shape->size[shape->rank - 2], shape->size[shape->rank - 1]};
}

static bool check_matrices(tg_graph *graph, const tg_node *node, int input, bool is_square) {
    const tg_value_info *a = tg_graph_info(graph, node->inputs[input]);
    const tg_matrix_size size = a->shape.rank >= 2 ? size_of(&a->shape) : (tg_matrix_size){0};
    if (!tg_dtype_is_float(a->type) || !size.rows || !size.columns ||
        (is_square && size.rows != size.columns))
        tg_graph_fail(graph, TG_INVALID, "%s needs %sreal matrices that are not empty, not %s %s",
                      node->op->name, is_square ? "square " : "", tg_dtype_name(a->type),
                      tg_shape_text(&a->shape).text);
    return graph->status == TG_OK;
}

static tg_signature result_signature(const tg_value_info *a, result_form form) {
    const tg_matrix_size size = size_of(&a->shape);
    const bool is_real = form != K_INTEGERS && form != ONE_INTEGER;
    tg_signature result = {is_real ? a->type : TG_I32, a->shape, is_real};
    if (form == MATRIX) return result;
    for (int d = a->shape.rank - 2; d < a->shape.rank; d++)
        result.shape.size[d] = tg_min(size.rows, size.columns);
    result.shape.rank -= form == K_BY_K ? 0 : form == K_REALS || form == K_INTEGERS ? 1 : 2;
    return result;
}

static int infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const matrix_function *function = node->op->function;
    const tg_value_info *a = tg_graph_info(graph, node->inputs[0]);
    if (!check_matrices(graph, node, 0, function->needs == SQUARE)) return 0;
    if (function->needs == WIDE && size_of(&a->shape).rows > size_of(&a->shape).columns)
        tg_graph_fail(graph, TG_INVALID, "%s needs no more rows than columns; transpose its input",
                      node->op->name);
    int count = 0;
    for (; function->results[count] != NONE; count++)
        out[count] = result_signature(a, function->results[count]);
    return count;
}

/* The iteration space is the stack, which is an operand's first `rank` dimensions. */
static void cover_stack(tg_tiling *tiling, const tg_node *node, int rank) {
    tg_tiling_axis(tiling, tg_shape_product(tg_graph_shape(tiling->graph, node->inputs[0]), 0, rank), 1);
    for (int i = -1; i < node->output_count; i++) {
        tg_tiled *operand =
            i < 0 ? tg_tiling_read(tiling, node->inputs[0]) : tg_tiling_write(tiling, node->outputs[i]);
        const tg_shape *shape = &operand->cover.shape;
        const tg_shape flat =
            TG_SHAPE(tg_shape_product(shape, 0, rank), tg_shape_product(shape, rank, shape->rank));
        tg_tiled_follow(tg_tiled_reshape(operand, &flat), 0, 0);
    }
}

static void measure(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    (void)block;
    const matrix_function *function = tiling->node->op->function;
    work->scratch_bytes = tg_matrix_scratch_bytes(
        size_of(tg_graph_shape(tiling->graph, tiling->node->inputs[0])), function->copies);
}

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    enum { ROW_CYCLES = 6 };
    const matrix_function *function = node->op->function;
    const tg_shape *shape = tg_graph_shape(graph, node->inputs[0]);
    const tg_matrix_size size = size_of(shape);
    cover_stack(tiling, node, shape->rank - 2);
    tg_tiling_set_arguments(tiling, &size, sizeof size);
    tiling->kernel = function->kernel;
    tiling->operations_per_point = function->operations * (double)size.rows *
                                   (double)tg_min(size.rows, size.columns) *
                                   ((double)size.columns + tg_serial_operations(tiling->target, ROW_CYCLES));
    tiling->measure = measure;
}

#define OPERATOR(name_, gradient_, ...)                                                                      \
    {                                                                                                        \
        .name = #name_, .infer = infer, .gradient = (gradient_), .tile = tile,                               \
        .function = &(const matrix_function) {                                                               \
            &tg_kernel_##name_, __VA_ARGS__                                                                  \
        }                                                                                                    \
    }

const tg_op tg_op_lu = OPERATOR(lu, NULL, ANY_SIZE, 1, 1.5, {MATRIX, K_INTEGERS});
const tg_op tg_op_cholesky = OPERATOR(cholesky, NULL, SQUARE, 1, 1.5, {MATRIX, ONE_INTEGER});
const tg_op tg_op_qr = OPERATOR(qr, NULL, ANY_SIZE, 1, 4, {MATRIX, K_REALS});
const tg_op tg_op_svd = OPERATOR(svd, NULL, WIDE, 2, 100, {K_REALS, K_BY_K, MATRIX});
const tg_op tg_op_eigen = OPERATOR(eigen, NULL, SQUARE, 2, 100, {K_REALS, MATRIX});
const tg_op tg_op_matrix_exp = OPERATOR(matrix_exp, NULL, SQUARE, 3, 50, {MATRIX});
static const tg_op cofactors_op = OPERATOR(cofactors, NULL, SQUARE, 2, 5, {MATRIX});

static tg_value determinant_gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_value a = backward->node->inputs[input];
    tg_shape each = *tg_graph_shape(graph, a);
    each.size[each.rank - 2] = each.size[each.rank - 1] = 1;
    tg_value cofactors = TG_APPLY(graph, &cofactors_op, NULL, a);
    return tg_multiply(graph, cofactors, tg_reshape(graph, backward->of_output[0], &each));
}

static const tg_op determinant_op = OPERATOR(determinant, determinant_gradient, SQUARE, 1, 1.5, {ONE_REAL});

tg_value tg_determinant(tg_graph *graph, tg_value a) {
    return TG_APPLY(graph, &determinant_op, NULL, a);
}

static int row_order_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const int64_t rows = *(const int64_t *)node->attributes;
    const tg_value_info *pivots = tg_graph_info(graph, node->inputs[0]);
    const int last = pivots->shape.rank - 1;
    if (pivots->type != TG_I32 || last < 0 || pivots->shape.size[last] > rows) {
        tg_graph_fail(graph, TG_INVALID, "pivots must be lists of at most %" PRId64 " int32, not %s %s", rows,
                      tg_dtype_name(pivots->type), tg_shape_text(&pivots->shape).text);
        return 0;
    }
    *out = (tg_signature){TG_I64, pivots->shape, false};
    out->shape.size[last] = rows;
    return 1;
}

static void row_order_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    cover_stack(tiling, node, tg_graph_shape(graph, node->inputs[0])->rank - 1);
    tiling->kernel = &tg_kernel_row_order;
    tiling->operations_per_point = (double)*(const int64_t *)node->attributes *
                                   tg_serial_operations(tiling->target, 2 * TG_SCALAR_CYCLES);
}

static const tg_op row_order_op = {.name = "row_order",
                                   .attribute_bytes = sizeof(int64_t),
                                   .infer = row_order_infer,
                                   .tile = row_order_tile,
                                   .stops_gradient = true};

tg_value tg_row_order(tg_graph *graph, tg_value pivots, int64_t rows) {
    return TG_APPLY(graph, &row_order_op, &rows, pivots);
}

static int solve_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    if (!check_matrices(graph, node, 0, true) || !check_matrices(graph, node, 1, false)) return 0;
    *out = tg_signature_like(graph, node->inputs[1], true);
    const tg_shape *a = tg_graph_shape(graph, node->inputs[0]);
    tg_shape square = out->shape;
    square.size[square.rank - 1] = square.size[square.rank - 2];
    if (!tg_shape_equal(a, &square))
        tg_graph_fail(graph, TG_INVALID, "to solve for %s needs matrices of %s, not %s",
                      tg_shape_text(&out->shape).text, tg_shape_text(&square).text, tg_shape_text(a).text);
    return 1;
}

static tg_value solve_gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_node *node = backward->node;
    const tg_triangular_form *form = node->attributes;
    if (backward->shared[0] == TG_NO_VALUE)
        backward->shared[0] = tg_triangular_solve(graph, tg_move_axis(graph, node->inputs[0], -1, -2),
                                                  backward->of_output[0], !form->upper, form->unit_diagonal);
    if (input == 1) return tg_gradient_for_input(backward, input, backward->shared[0]);
    tg_value whole = tg_negate(graph, tg_matmul(graph, backward->shared[0], node->outputs[0], false, true));
    const int64_t diagonal = !form->unit_diagonal ? 0 : form->upper ? 1 : -1;
    return tg_gradient_for_input(backward, input, tg_trilu(graph, whole, form->upper, diagonal));
}

static void solve_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    enum { ROW_OPERATIONS = 16 };
    const tg_shape *own = tg_graph_shape(graph, node->outputs[0]);
    const tg_shape shape = tg_shape_around(own, own->rank - 2, own->rank - 1);
    const int64_t rows = shape.size[1];
    const int stack = tg_tiling_axis(tiling, shape.size[0], 1);
    const int columns = tg_tiling_axis(tiling, shape.size[2], TG_ROW_GRANULE);
    tg_tiled *a = tg_tiling_read(tiling, node->inputs[0]);
    tg_tiled_follow(tg_tiled_reshape(a, &TG_SHAPE(shape.size[0], rows, rows)), 0, stack);
    tg_tiled *b = tg_tiling_read(tiling, node->inputs[1]);
    tg_tiled_follow(tg_tiled_follow(tg_tiled_reshape(b, &shape), 0, stack), 2, columns);
    tg_tiled *x = tg_tiling_write(tiling, node->outputs[0]);
    tg_tiled_follow(tg_tiled_follow(tg_tiled_reshape(x, &shape), 0, stack), 2, columns);
    tiling->kernel = &tg_kernel_triangular_solve;
    tiling->operations_per_point = (double)rows * ((double)rows / 2 + ROW_OPERATIONS);
    tiling->measure = tg_measure_columns;
}

static const tg_op solve_op = {.name = "triangular_solve",
                               .attribute_bytes = sizeof(tg_triangular_form),
                               .infer = solve_infer,
                               .gradient = solve_gradient,
                               .tile = solve_tile};

tg_value tg_triangular_solve(tg_graph *graph, tg_value a, tg_value b, bool upper, bool unit_diagonal) {
    const tg_triangular_form form = {upper, unit_diagonal};
    return TG_APPLY(graph, &solve_op, &form, a, b);
}
