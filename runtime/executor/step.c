/* The host's part in a step. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "graph/ops/host.h"
#include "graph/ops/loss.h"
#include "kernels/loss.h"
#include "runtime/executor/coordinator.h"

static int64_t count_labels(const tg_run *run, const tg_term *term, int64_t first_copy, int64_t end_copy) {
    const int32_t *labels = run->executable->buffers[term->label];
    int64_t valid = 0;
    for (int64_t i = first_copy * term->items; i < tg_min(end_copy, run->valid_copies) * term->items; i++)
        valid += labels[i] != TG_IGNORED_LABEL;
    return valid;
}

static bool sums_labels(const tg_run *run) {
    const tg_executable *executable = run->executable;
    return executable->valid_labels && (executable->sums_labels || run->has_own_rows) &&
           run->entry == TG_FIRST_ENTRY;
}

/* Only the ranks that have a loss count, each its own replicas' labels. One that has no rows still takes
 * part. */
static tg_status sum_labels(tg_executor *executor, bool has_rows) {
    const tg_run *run = executor->run;
    const tg_executable *executable = run->executable;
    const tg_compilation *compiled = executable->compiled;
    const tg_mesh *mesh = &executor->state.devices.mesh;
    memset(executable->valid_labels, 0, (size_t)compiled->terms.count * sizeof *executable->valid_labels);
    for (int32_t p = 0; has_rows && p < compiled->ports.count; p++) {
        const tg_port *port = &compiled->ports.items[p];
        if (port->kind != TG_PORT_SEED || !executable->reads_port[p]) continue;
        const tg_term *term = &compiled->terms.items[port->index];
        for (int64_t copy = mesh->replicas.first; tg_loss_has_classes(term->kind) && copy < run->valid_copies;
             copy += mesh->replica_count)
            executable->valid_labels[port->index] +=
                count_labels(run, term, copy, copy + mesh->replicas.count);
    }
    return executor->coordinator->sum_labels(executor, executable->valid_labels);
}

/* Counted from the whole step's labels beforehand, so that no micro-batch waits for a later one's. */
static int64_t count_valid(const tg_run *run, int32_t index) {
    const tg_term *term = &run->executable->compiled->terms.items[index];
    if (!tg_loss_has_classes(term->kind)) return term->items * run->valid_copies;
    return sums_labels(run) ? run->executable->valid_labels[index]
                            : count_labels(run, term, 0, run->valid_copies);
}

static void fill_seeds(const tg_run *run, int32_t index, float *out_seeds) {
    const tg_term *term = &run->executable->compiled->terms.items[index];
    int64_t valid =
        run->entry == TG_BACKWARD_ENTRY ? run->activations->valid_items[index] : count_valid(run, index);
    if (run->activations) run->activations->valid_items[index] = valid;
    float seed = valid ? (float)(run->loss_scale * term->weight / (double)valid) : 0;
    for (int64_t copy = 0; copy < run->executable->copies; copy++)
        out_seeds[copy] = copy < run->valid_copies ? seed : 0;
}

/* They follow from the optimiser's settings and the counts alone, so a resumed run gets the same ones. */
static void fill_rates(const tg_executor *executor, tg_executable *executable, float *out_rates) {
    const tg_compilation *compiled = executable->compiled;
    const tg_optimizer *optimizer = &executor->optimizer;
    const tg_progress *progress = &executor->state.progress;
    bool is_alone = compiled->entry_point == TG_ENTRY_UPDATE;
    const tg_optimizer_rule *rule = compiled->entry_point == TG_ENTRY_BACKWARD
                                        ? compiled->form.rule
                                        : tg_optimizer_rule_of(optimizer->kind);
    double factor = tg_rate_factor(optimizer, is_alone ? progress->updates : progress->steps);
    int32_t last_group = TG_NONE;
    double last_count = 0;
    for (int32_t row = 0; row < compiled->updated.count; row++, out_rates += TG_RATE_COUNT) {
        if (executable->groups_version != executor->groups_version)
            executable->groups[row] = tg_parameter_group_of(optimizer, compiled->updated.items[row]);
        double count = row < executable->bindings.parameter_count
                           ? (double)(executable->bindings.parameters[row]->steps + 1)
                           : 1;
        if (last_group == executable->groups[row] && last_count == count) {
            memcpy(out_rates, out_rates - TG_RATE_COUNT, TG_RATE_COUNT * sizeof *out_rates);
            continue;
        }
        last_group = executable->groups[row];
        last_count = count;
        tg_update_settings settings = {optimizer, last_group, tg_optimizer_group(optimizer, last_group),
                                       count};
        settings.group.learning_rate *= factor;
        memset(out_rates, 0, TG_RATE_COUNT * sizeof *out_rates);
        out_rates[TG_RATE_GRADIENT_SCALE] = is_alone ? 1 : (float)(1 / progress->loss_scale);
        rule->fill_rates(&settings, out_rates);
    }
    executable->groups_version = executor->groups_version;
}

/* The steps that came before the forward pass. Those outside training are not in a trainer's progress, but
 * must not all draw the same random numbers. */
static int64_t step_of(const tg_executor *executor) {
    const tg_run *run = executor->run;
    if (run->activations) return run->activations->steps;
    bool is_uncounted = executor->trains && run->executable->compiled->mode != TG_MODE_TRAINING;
    return executor->state.progress.steps + (is_uncounted ? executor->state.passes : 0);
}

static void fill_port(const tg_executor *executor, const tg_port *port, void *buffer) {
    const tg_run *run = executor->run;
    if (port->kind == TG_PORT_RATES) {
        fill_rates(executor, run->executable, buffer);
    } else if (port->kind == TG_PORT_SEED) {
        fill_seeds(run, port->index, buffer);
    } else if (port->kind == TG_PORT_SCALARS) {
        memcpy(buffer, executor->scalars.items, (size_t)tg_port_bytes(port));
    } else if (port->kind == TG_PORT_CLIP_LIMIT) {
        *(float *)buffer = (float)executor->optimizer.clip_norm;
    } else if (port->kind == TG_PORT_RANDOM_STATE) {
        ((uint64_t *)buffer)[0] = executor->state.progress.seed;
        ((int64_t *)buffer)[1] = step_of(executor);
    } else if (port->kind == TG_PORT_VALID_ROWS) {
        int64_t rows = run->executable->compiled->micro_batch;
        for (int64_t copy = 0; copy < run->executable->copies; copy++)
            ((int32_t *)buffer)[copy] = (int32_t)tg_clamp(run->valid_rows - copy * rows, 0, rows);
    }
}

static tg_status point_streams(tg_executor *executor) {
    tg_run *run = executor->run;
    tg_executable *executable = run->executable;
    const tg_compilation *compiled = executable->compiled;
    if (compiled->form.rule == &tg_rule_network && !compiled->form.network)
        return tg_fail(TG_INVALID,
                       "the optimiser has no update network; give one with tg_executor_set_optimizer");
    if (executor->scalars.count < compiled->scalar_count)
        return tg_fail(TG_INVALID,
                       "the update network reads %d scalars, and has %d; call tg_executor_set_scalars",
                       compiled->scalar_count, executor->scalars.count);
    run->valid_rows = run->valid_copies * compiled->micro_batch;
    run->loss_scale = executor->state.progress.loss_scale;
    if (run->feeder) TG_TRY(tg_feeder_acquire(run->feeder, executable->fed, &run->valid_rows));
    if (run->fetch) TG_TRY(run->fetch(run, executable->fed));
    tg_recorder_mark(executor->recorder, TG_MARK_FED);
    executor->holds_rows = run->feeder != NULL;
    tg_state_mark_trained(&executor->state, &executable->bindings);
    for (int32_t f = 0; f < executable->feed_count + executable->gradient_feed_count; f++) {
        int32_t port = executable->feed_ports[f];
        executable->buffers[port] = (void *)executable->fed[f];
        tg_engine_bind_stream(executable->engine, port, executable->buffers[port]);
    }
    return TG_OK;
}

static tg_status fill_ports(tg_executor *executor, tg_status status) {
    const tg_executable *executable = executor->run->executable;
    const tg_compilation *compiled = executable->compiled;
    if (sums_labels(executor->run)) TG_TRY(sum_labels(executor, status == TG_OK));
    TG_TRY(status);
    for (int32_t p = 0; p < compiled->ports.count; p++)
        if (!executable->reads_port || executable->reads_port[p])
            fill_port(executor, &compiled->ports.items[p], executable->buffers[p]);
    return TG_OK;
}

/* Ranks go by what they agreed at the end of the last step. */
static bool takes_stop(tg_executor *executor) {
    if (!executor->coordinator)
        return atomic_load_explicit(&executor->stop_requested, memory_order_relaxed) &&
               tg_executor_cancel_stop(executor);
    bool must_stop = executor->must_stop;
    executor->must_stop = false;
    return must_stop;
}

void tg_executor_record(tg_executor *executor, tg_executable *executable) {
    tg_executable *earlier = executor->recorded;
    if (earlier && earlier->engine) tg_engine_trace(earlier->engine, NULL);
    if (earlier) earlier->pins--;
    if (executable) executable->pins++;
    executor->recorded = executable;
    tg_recorder_restart(executor->recorder);
}

/* A profile is of one program: the one that makes the first step of its window. */
static void begin_recording(tg_executor *executor, tg_executable *executable) {
    tg_recorder *recorder = executor->recorder;
    int64_t steps_begun = recorder->steps_begun;
    if (executable != executor->recorded &&
        executable->compiled->mode == executor->recorded->compiled->mode &&
        steps_begun <= recorder->options.warmup_steps) {
        tg_executor_record(executor, executable);
        recorder->steps_begun = steps_begun;
    }
    if (executable == executor->recorded)
        tg_recorder_begin_step(recorder, executable->engine, executor->state.progress.steps + 1);
    else
        recorder->is_on = false;
}

tg_status tg_executor_begin_step(void *context, const tg_frame *frame) {
    (void)frame;
    tg_executor *executor = context;
    if (takes_stop(executor))
        return tg_fail(TG_STOPPED, "the call was stopped on request, after %" PRId64 " steps",
                       executor->run->step);
    if (executor->recorder) begin_recording(executor, executor->active);
    tg_status status = fill_ports(executor, point_streams(executor));
    return executor->coordinator ? executor->coordinator->begin_step(executor, status) : status;
}

void tg_run_add_totals(const tg_run *run, int32_t port, tg_span replicas, tg_exact_sum *sums) {
    const float *copies = run->executable->buffers[port];
    int64_t count = run->count_copies ? run->count_copies(run) : run->valid_copies;
    for (int64_t first = replicas.first; first < count;
         first += run->executable->compiled->program.replica_count)
        for (int64_t copy = first; copy < tg_min(first + replicas.count, count); copy++)
            for (int i = 0; i < TG_TOTAL_COUNT; i++)
                tg_exact_sum_add(&sums[i], copies[copy * TG_TOTAL_COUNT + i]);
}

static void find_totals(const tg_run *run) {
    const tg_compilation *compiled = run->executable->compiled;
    for (int32_t t = 0; t < compiled->terms.count; t++) {
        if (compiled->terms.items[t].totals == TG_NONE) continue;
        /* An exact sum of one term is that term, and would be a tenth of the smallest steps. */
        if (run->valid_copies == 1 && !run->count_copies) {
            const float *only = run->executable->buffers[compiled->terms.items[t].totals];
            for (int i = 0; i < TG_TOTAL_COUNT; i++) run->executable->totals[t][i] = 0.0 + only[i];
            continue;
        }
        tg_exact_sum sums[TG_TOTAL_COUNT] = {0};
        tg_run_add_totals(run, compiled->terms.items[t].totals, (tg_span){0, compiled->program.replica_count},
                          sums);
        for (int i = 0; i < TG_TOTAL_COUNT; i++) run->executable->totals[t][i] = tg_exact_sum_value(&sums[i]);
    }
}

static double loss_of(const tg_executable *executable) {
    double loss = 0;
    for (int32_t t = 0; t < executable->compiled->terms.count; t++) {
        const double *totals = executable->totals[t];
        if (totals[TG_TOTAL_VALID] > 0)
            loss +=
                executable->compiled->terms.items[t].weight * totals[TG_TOTAL_LOSS] / totals[TG_TOTAL_VALID];
    }
    return loss;
}

/* Of all the gradients, as the loss scale left them; NaN if the step does not add them up. */
static double sum_of_squares(const tg_executable *executable) {
    const tg_compilation *compiled = executable->compiled;
    for (int32_t p = 0; p < compiled->ports.count; p++)
        if (compiled->ports.items[p].kind == TG_PORT_SQUARES) return *(const float *)executable->buffers[p];
    return NAN;
}

static void report_step(const tg_executor *executor, const tg_run *run) {
    int64_t step = executor->state.progress.steps;
    tg_step_report report = {
        step, run->loss, executor->optimizer.learning_rate * tg_rate_factor(&executor->optimizer, step - 1),
        sqrt(sum_of_squares(run->executable)) / run->loss_scale, run->loss_scale};
    executor->watcher(executor->watcher_context, &report);
}

void tg_executor_watch(tg_executor *executor, tg_watch_fn function, void *context) {
    if (!executor) return;
    executor->watcher = function;
    executor->watcher_context = context;
}

static void count_step(tg_executor *executor, const tg_run *run) {
    const tg_executable *executable = run->executable;
    const tg_compilation *compiled = executable->compiled;
    tg_progress *progress = &executor->state.progress;
    if (compiled->mode != TG_MODE_TRAINING) {
        executor->state.passes++;
        if (!executor->trains) tg_progress_count_passes(progress, 1);
        return;
    }
    executor->state.passes = 0;
    bool takes_rows = compiled->entry_point != TG_ENTRY_UPDATE && run->entry == TG_FIRST_ENTRY;
    progress->steps += takes_rows;
    progress->data_steps += takes_rows;
    if (compiled->entry_point == TG_ENTRY_BACKWARD) return;
    bool overflowed = compiled->scales_dynamically && !isfinite(sum_of_squares(executable));
    tg_progress_count_update(progress, compiled->scales_dynamically, overflowed);
    for (int32_t row = 0; row < executable->bindings.parameter_count; row++)
        executable->bindings.parameters[row]->steps += !overflowed;
    for (int32_t p = 0; p < compiled->ports.count && !overflowed; p++) {
        const tg_port *port = &compiled->ports.items[p];
        if (port->kind == TG_PORT_USES && *(const float *)executable->buffers[p] == 0)
            executable->bindings.parameters[port->index]->steps--;
    }
}

tg_status tg_executor_end_step(void *context, const tg_frame *frame) {
    (void)frame;
    tg_executor *executor = context;
    tg_run *run = executor->run;
    const tg_executable *executable = run->executable;
    bool trains = executable->compiled->mode == TG_MODE_TRAINING;
    if (executor->holds_rows) tg_feeder_release(run->feeder);
    executor->holds_rows = false;
    /* Again, since a host call may have read the model. */
    tg_state_mark_trained(&executor->state, &executable->bindings);
    tg_bindings_mark_scattered(&executable->bindings, tg_engine_deferred_weights(executable->engine));
    if (executor->coordinator)
        TG_TRY(executor->coordinator->end_step(executor));
    else
        find_totals(run);
    tg_recorder_mark(executor->recorder, TG_MARK_AGREED);
    if (trains && executable->compiled->entry_point == TG_ENTRY_STEP) {
        run->loss = loss_of(executable);
        if (!isfinite(run->loss) && executor->optimizer.kind != TG_OPTIMIZER_NONE)
            return tg_fail(TG_FAILED,
                           "the loss is %s at step %" PRId64
                           "; lower the learning rate, clip the gradients, or look for NaN in the data",
                           isnan(run->loss) ? "NaN" : "infinite", executor->state.progress.steps + 1);
    }
    count_step(executor, run);
    if (executor->watcher && trains && executable->compiled->entry_point == TG_ENTRY_STEP)
        report_step(executor, run);
    if (run->collect) TG_TRY(run->collect(run));
    tg_recorder_mark(executor->recorder, TG_MARK_END);
    run->step++;
    return TG_OK;
}

tg_status tg_executor_call_host(void *context, const tg_frame *frame) {
    const tg_host_site *site = context;
    tg_executor *executor = site->context;
    const tg_executable *executable = executor->active;
    const tg_node *node = site->node;
    const tg_host_attributes *attributes = node->attributes;
    const tg_mesh *mesh = &executor->state.devices.mesh;
    if (!tg_span_has(mesh->devices, executable->compiled->stages[node->stage].device) ||
        tg_engine_is_halted(executable->engine))
        return TG_OK;
    tg_array arrays[TG_MAX_INPUTS + TG_MAX_OUTPUTS];
    tg_host_call call = {arrays,
                         arrays + node->input_count,
                         node->input_count,
                         node->output_count,
                         frame->micro_batch,
                         .step = step_of(executor)};
    tg_status status = TG_OK;
    tg_engine_pause(executable->engine);
    for (call.replica = mesh->replicas.first; call.replica < tg_span_end(mesh->replicas) && status == TG_OK;
         call.replica++) {
        for (int i = 0; i < node->input_count + node->output_count; i++) {
            const tg_port *port = &executable->compiled->ports.items[site->first_port + i];
            int64_t offset =
                ((int64_t)frame->micro_batch * mesh->replica_count + call.replica) * tg_port_bytes(port);
            arrays[i] = (tg_array){port->about.name, port->about.type, port->about.shape,
                                   (char *)executable->buffers[site->first_port + i] + offset};
        }
        status = attributes->forward(attributes->context, &call);
    }
    tg_engine_resume(executable->engine);
    status = tg_explain(status, "layer %s", node->layer);
    return executor->coordinator ? executor->coordinator->keep_failure(executor, status) : status;
}
