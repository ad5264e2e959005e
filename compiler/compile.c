/* The passes in order. */
#include <stdlib.h>
#include <string.h>

#include "compiler/layout.h"
#include "compiler/passes.h"
#include "scheduler/host_target.h"
#include "tegula/activity.h"
#include "tiles/exchange.h"

int32_t *tg_compiler_table(tg_compiler *compiler, int64_t count) {
    int32_t *table = TG_HEAP_NEW(&compiler->heap, int32_t, count);
    if (table) memset(table, -1, (size_t)count * sizeof *table);
    return table;
}

static tg_status plan_exchanges(tg_compiler *compiler) {
    return tg_exchange_plan_while(compiler->program, compiler->request->may_go_on,
                                  compiler->request->reviewer);
}

static void print_graph(const tg_compiler *compiler, FILE *file) {
    tg_graph_print(compiler->graph, file);
}

static void print_layers(const tg_compiler *compiler, FILE *file) {
    const tg_compilation *out = compiler->out;
    for (const tg_layer_cost *layer = out->layers.items; layer != TG_END(out->layers); layer++)
        fprintf(file,
                "stage %d, device %d: %s; F %.3g s, I %.3g s, W %.3g s; %.0f bytes stashed, %.0f sent on\n",
                layer->stage, out->stages[layer->stage].device, layer->name, layer->seconds[TG_PHASE_FORWARD],
                layer->seconds[TG_PHASE_INPUT_GRADIENT], layer->seconds[TG_PHASE_WEIGHT_GRADIENT],
                layer->stash_bytes, layer->cut_bytes);
}

static void print_program(const tg_compiler *compiler, FILE *file) {
    tg_program_print(compiler->program, file);
}

/* An update alone has no model to compile. */
typedef enum pass_use { ALWAYS, FOR_MODEL, FOR_UPDATE } pass_use;

static const struct {
    const char *name;
    tg_status (*run)(tg_compiler *compiler);
    void (*print)(const tg_compiler *compiler, FILE *file);
    pass_use use;
} passes[] = {
    {"shape", tg_pass_shape, NULL, ALWAYS},
    {"weights", tg_pass_weights, print_graph, FOR_UPDATE},
    {"heads", tg_pass_heads, print_graph, FOR_MODEL},
    {"scales", tg_pass_scales, print_graph, FOR_MODEL},
    {"tensor_parallel", tg_pass_tensor_parallel, print_graph, FOR_MODEL},
    {"packing", tg_pass_packing, print_graph, FOR_MODEL},
    {"cuts", tg_pass_cuts, print_layers, FOR_MODEL},
    {"schedule", tg_pass_schedule, print_layers, ALWAYS},
    {"dead_rows", tg_pass_dead_rows, print_graph, FOR_MODEL},
    {"stages", tg_pass_stages, print_graph, FOR_MODEL},
    {"gradients", tg_pass_gradients, print_graph, FOR_MODEL},
    {"updates", tg_pass_updates, print_graph, ALWAYS},
    {"serialize", tg_pass_serialize, print_graph, FOR_MODEL},
    {"defer", tg_pass_defer, print_graph, FOR_MODEL},
    {"rematerialize", tg_pass_rematerialize, print_graph, FOR_MODEL},
    {"divide", tg_pass_divide, print_graph, FOR_MODEL},
    {"loops", tg_pass_loops, print_graph, FOR_MODEL},
    {"narrow", tg_pass_narrow, print_graph, FOR_MODEL},
    {"pairs", tg_pass_pairs, print_graph, FOR_MODEL},
    {"pointwise_norms", tg_pass_pointwise_norms, print_graph, FOR_MODEL},
    {"norm", tg_pass_norm, print_graph, FOR_MODEL},
    {"fusion", tg_pass_fusion, tg_clusters_print, ALWAYS},
    {"tensors", tg_pass_tensors, print_program, ALWAYS},
    {"demand", tg_pass_demand, NULL, FOR_MODEL},
    {"mapping", tg_pass_mapping, print_program, ALWAYS},
    {"stores", tg_pass_stores, print_program, ALWAYS},
    {"instructions", tg_pass_instructions, print_program, ALWAYS},
    {"setup", tg_pass_setup, print_program, ALWAYS},
    {"recompute", tg_pass_recompute, print_program, FOR_MODEL},
    {"overlap", tg_pass_overlap, print_program, FOR_MODEL},
    {"shard", tg_pass_shard, print_program, ALWAYS},
    {"offload", tg_pass_offload, print_program, ALWAYS},
    {"views", tg_pass_views, print_program, ALWAYS},
    {"calls", tg_pass_calls, print_program, ALWAYS},
    {"rings", tg_pass_rings, NULL, ALWAYS},
    {"exchanges", plan_exchanges, print_program, ALWAYS},
};

static tg_status run_passes(tg_compiler *compiler) {
    pass_use unused = compiler->out->entry_point == TG_ENTRY_UPDATE ? FOR_MODEL : FOR_UPDATE;
    const char *printed = getenv("TEGULA_PRINT");
    for (int p = 0; p < TG_COUNT_OF(passes); p++) {
        if (passes[p].use == unused) continue;
        tg_activity_show("compiling, at pass", p + 1, TG_COUNT_OF(passes));
        TG_TRY(tg_compiler_may_go_on(compiler));
        TG_TRY(passes[p].run(compiler));
        if (!printed || !passes[p].print ||
            (strcmp(printed, "all") != 0 && strcmp(printed, passes[p].name) != 0))
            continue;
        fprintf(stderr, "== after %s\n", passes[p].name);
        passes[p].print(compiler, stderr);
    }
    return TG_OK;
}

static bool scales_dynamically(const tg_options *options) {
    return options->mode == TG_MODE_TRAINING && tg_has_f16_gradients(options) && options->loss_scale == 0;
}

tg_update_form tg_update_form_of(const tg_options *options) {
    if (options->entry_point == TG_ENTRY_BACKWARD)
        return (tg_update_form){options->overwrites_gradients ? &tg_rule_overwrite : &tg_rule_accumulate,
                                .slots = 1};
    const tg_optimizer *optimizer = options->optimizer;
    tg_update_form form = {tg_optimizer_rule_of(optimizer->kind),
                           .takes_norm = scales_dynamically(options) || optimizer->clip_norm > 0,
                           .network = optimizer->update};
    form.measures_norm =
        options->measures_gradient_norm && options->entry_point == TG_ENTRY_STEP && !form.takes_norm;
    for (int s = 0; form.rule->slots && form.rule->slots[s]; s++) form.slots |= 1U << s;
    if (form.rule->kept_slots) form.slots = form.rule->kept_slots(optimizer);
    return form;
}

static tg_status start(const tg_request *request, tg_compilation *out) {
    const tg_options *options = &request->options;
    tg_target target;
    if (request->target)
        target = *request->target;
    else
        TG_TRY(tg_target_resolve(options->machine, &target));
    tg_graph_init(&out->graph, options->replicas);
    out->graph.rounds_activations = options->precision != TG_F32;
    tg_program_init(&out->program, &target, options->devices, options->replicas);
    out->program.group_size = out->graph.group_size = options->tensor_parallel;
    out->mode = options->mode;
    out->micro_batch = options->micro_batch;
    out->micro_batch_count = options->accumulate;
    out->entry_point = options->entry_point;
    out->scales_dynamically = scales_dynamically(options);
    out->form = tg_update_form_of(options);
    if (out->form.network) tg_model_retain(out->form.network);
    out->layout = tg_layout_of(options);
    TG_TRY(tg_layout_keep(&out->layout, &out->graph.heap));
    return tg_isa_choose(&out->isa);
}

tg_status tg_compile(const tg_request *request, tg_compilation **out_compilation) {
    TG_OWNED(tg_compilation) out = TG_NEW(tg_compilation, 1);
    if (!out) return TG_NO_MEMORY;
    tg_compiler compiler = {request,       &request->options,    out,        &out->graph,
                            &out->program, &out->program.target, .heap = {0}};
    tg_status status = start(request, out);
    tg_target real = out->program.target;
    out->program.target = tg_cost_nominal_target(&real);
    tg_activity_begin();
    if (status == TG_OK) status = run_passes(&compiler);
    tg_activity_end();
    out->program.target = real;

    for (int32_t s = 0; compiler.stage_instructions && s < out->stage_count; s++)
        tg_free(compiler.stage_instructions[s].items);
    tg_free(compiler.begin_instructions.items);
    tg_free(compiler.update_instructions.items);
    tg_free(compiler.measured.items);
    tg_free(compiler.clusters.items);
    tg_costs_destroy(compiler.given_costs);
    tg_heap_release(&compiler.heap);
    return status == TG_OK ? TG_HAND_OVER(out, out_compilation) : status;
}

void tg_compilation_destroy(tg_compilation *compilation) {
    if (!compilation) return;
    tg_free(compilation->ports.items);
    tg_free(compilation->stores.items);
    tg_free(compilation->updated.items);
    tg_free(compilation->stashes.items);
    tg_free(compilation->terms.items);
    tg_free(compilation->layers.items);
    tg_free(compilation->calls.items);
    tg_free(compilation->tensor_of.items);
    tg_schedule_destroy(compilation->schedule);
    tg_model_destroy(compilation->form.network);
    tg_program_release(&compilation->program);
    tg_graph_release(&compilation->graph);
    tg_free(compilation);
}
