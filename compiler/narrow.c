/* Narrow products. Each operator that gains by it takes narrow forms of its operands, and the readers of a
 * value share each of its forms. A form is made just before its first reader, so it is still in cache and
 * takes no lasting memory. Only a weight's is made ahead, where that serves several micro-batches or calls.
 *
 * A form that few vertices would read is then dropped. Those narrow the operand themselves, in cache, which
 * costs less than the form's way through memory.
 *
 * Forms are never stashed: the backward pass wants its runs along the other dimension. */
#include "compiler/narrow.h"

#include <math.h>
#include <string.h>

#include "compiler/passes.h"
#include "graph/ops/narrow.h"

tg_method tg_choose_method(const tg_target *target, tg_matmul_precision level, tg_dtype operands) {
    /* The longest runs are less accurate than TF32 where there are outliers, so `high` is f32. */
    if (!target->is_host || (level != TG_MATMUL_MEDIUM && operands == TG_F32)) return TG_METHOD_F32;
    /* At one rate int16 is the more accurate, except on what is bf16 already. */
    const bool allows_bf16 = level == TG_MATMUL_MEDIUM || operands == TG_BF16;
    const bool prefers_bf16 = allows_bf16 && (operands == TG_BF16 ? target->bf16_flops >= target->int16_flops
                                                                  : target->bf16_flops > target->int16_flops);
    tg_method fastest = prefers_bf16 ? TG_METHOD_BF16 : TG_METHOD_INT16;
    if (allows_bf16 && target->amx_flops > tg_target_flops(target, fastest) && tg_amx_is_ready())
        fastest = TG_METHOD_AMX;
    return tg_target_flops(target, fastest) > target->f32_flops ? fastest : TG_METHOD_F32;
}

typedef struct form {
    const tg_node *node;
    struct form *next;
} form;

typedef struct narrower {
    tg_compiler *compiler;
    int32_t value_count;        /* before the pass */
    form **forms;               /* by value, of those that there were */
    tg_narrowing_cost *without; /* by new value: what its readers would spend if it were dropped */
} narrower;

static void narrow_node(tg_graph *graph, tg_node *node, void *context) {
    const tg_compiler *compiler = context;
    if (node->op->narrow) {
        const tg_dtype type = tg_graph_type(graph, node->inputs[0]);
        const tg_method method = tg_choose_method(compiler->target, compiler->options->matmul_precision,
                                                  type == TG_F32 ? compiler->options->precision : type);
        graph->loop = node->loop;
        graph->trip_count = node->trip_count;
        if (method != TG_METHOD_F32) node->op->narrow(graph, node, compiler->target, method);
        graph->loop = NULL;
        graph->trip_count = 0;
    }
    tg_graph_keep(graph, node);
}

static bool is_made_ahead(const tg_compiler *compiler, const tg_node *node) {
    const tg_graph *graph = compiler->graph;
    const tg_compilation *out = compiler->out;
    const tg_value source = tg_graph_storage(graph, node->inputs[0]);
    const tg_node *producer = tg_graph_info(graph, source)->producer;
    const bool is_weight = producer ? producer->phase == TG_PHASE_BEGIN : tg_graph_is_weight(graph, source);
    return is_weight && !node->loop && node->inputs[1] == TG_NO_VALUE && node->phase < TG_PHASE_UPDATE &&
           (out->micro_batch_count > 1 || tg_graph_is_fixed(graph, source));
}

static bool can_serve(const tg_graph *graph, const tg_node *earlier, const tg_node *node) {
    const bool is_in_time = earlier->phase == node->phase || (earlier->phase == TG_PHASE_INPUT_GRADIENT &&
                                                              node->phase == TG_PHASE_WEIGHT_GRADIENT);
    return is_in_time && earlier->op == node->op && earlier->loop == node->loop &&
           earlier->guard == node->guard && earlier->trip_count == node->trip_count &&
           earlier->stage == node->stage && earlier->inputs[1] == node->inputs[1] &&
           tg_shape_equal(tg_graph_shape(graph, earlier->inputs[0]),
                          tg_graph_shape(graph, node->inputs[0])) &&
           memcmp(earlier->attributes, node->attributes, node->op->attribute_bytes) == 0;
}

static void share_form(tg_graph *graph, tg_node *node, void *context) {
    const narrower *self = context;
    for (int i = 0; i < node->input_count; i++)
        if (node->op->updates >> i & 1U && node->inputs[i] != TG_NO_VALUE)
            self->forms[tg_graph_storage(graph, node->inputs[i])] = NULL;
    if (node->outputs[0] < self->value_count) {
        tg_graph_keep(graph, node);
        return;
    }
    if (is_made_ahead(self->compiler, node)) {
        node->phase = TG_PHASE_BEGIN;
        node->guard = TG_NO_VALUE;
    }
    if (node->loop && !tg_changes_in_loop(graph, node, node->inputs[0])) node->trip_count = 1;
    form **first = &self->forms[tg_graph_storage(graph, node->inputs[0])];
    for (const form *each = *first; each; each = each->next) {
        if (!can_serve(graph, each->node, node)) continue;
        tg_graph_replace(graph, node->outputs[0], each->node->outputs[0]);
        return;
    }
    *first = tg_heap_copy(&self->compiler->heap, &(form){node, *first}, sizeof(form));
    if (tg_graph_check(graph, *first ? TG_OK : TG_NO_MEMORY)) tg_graph_keep(graph, node);
}

static void add_up_costs(const narrower *self, const tg_node *node) {
    const tg_compiler *compiler = self->compiler;
    const double trips = (double)tg_max(node->trip_count, 1);
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] < self->value_count) continue;
        tg_narrowing_cost cost = {INFINITY, 0};
        if (node->op->narrowing_cost && tg_narrowing_of(compiler->graph, node->inputs[i]))
            cost = node->op->narrowing_cost(compiler->graph, node, compiler->target, i);
        tg_narrowing_cost *sum = &self->without[node->inputs[i] - self->value_count];
        sum->narrowing += trips * cost.narrowing;
        sum->product += trips * cost.product;
    }
}

static bool is_worth_making(const narrower *self, tg_value value) {
    /* In training, a weight's two forms take as much lasting memory as the weight. They must save this share
     * of their products' time. */
    const double least_saving = 0.1;
    const tg_compiler *compiler = self->compiler;
    const tg_narrowing *how = value < self->value_count ? NULL : tg_narrowing_of(compiler->graph, value);
    if (!how) return true;
    const tg_node *node = tg_graph_info(compiler->graph, value)->producer;
    const tg_narrowing_cost *without = &self->without[value - self->value_count];
    const double elements = (double)tg_shape_count(tg_graph_shape(compiler->graph, node->inputs[0]));
    const double cycles = tg_form_cycles(compiler->target, how->method, elements);
    if (node->phase != TG_PHASE_BEGIN)
        return without->narrowing > cycles * (double)tg_max(node->trip_count, 1);
    const bool is_fixed =
        tg_graph_is_fixed(compiler->graph, tg_graph_storage(compiler->graph, node->inputs[0]));
    const double saved = without->narrowing - (is_fixed ? 0 : cycles / compiler->out->micro_batch_count);
    return saved > (compiler->out->mode == TG_MODE_TRAINING ? least_saving * without->product : 0);
}

static void drop_form(tg_graph *graph, tg_node *node, void *context) {
    for (int i = 0; i < node->input_count; i++)
        if (!is_worth_making(context, node->inputs[i])) node->inputs[i] = TG_NO_VALUE;
    if (node->output_count == 0 || is_worth_making(context, node->outputs[0])) tg_graph_keep(graph, node);
}

tg_status tg_pass_narrow(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    narrower self = {compiler, graph->values.count, NULL, NULL};
    TG_TRY(tg_graph_rewrite(graph, narrow_node, compiler));
    if (graph->values.count == self.value_count) return TG_OK;
    self.forms = TG_HEAP_NEW(&compiler->heap, form *, self.value_count);
    self.without = TG_HEAP_NEW(&compiler->heap, tg_narrowing_cost, graph->values.count - self.value_count);
    if (!self.forms || !self.without) return TG_NO_MEMORY;
    TG_TRY(tg_graph_rewrite(graph, share_form, &self));
    for (int32_t n = 0; n < graph->nodes.count; n++) add_up_costs(&self, graph->nodes.items[n]);
    return tg_graph_rewrite(graph, drop_form, &self);
}
