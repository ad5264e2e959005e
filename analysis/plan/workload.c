#include "analysis/plan/workload.h"

#include <math.h>

#include <string.h>

#include "runtime/engine/deferred_gathers.h"

/* Of a tensor that no backward pass has written, and of one that waits for a transfer in the update. */
enum { NO_GRADIENT = TG_NONE, TOO_LATE = INT32_MAX };

typedef struct lister {
    const tg_compilation *compiled;
    const tg_program *program;
    const tg_instruction_site *sites;
    tg_workload *workload;
    int32_t *last_send;    /* by channel */
    int32_t *finished_by;  /* by tensor: the demand of a backward pass after which it could be had */
    int32_t *last_written; /* by tensor: the last demand that wrote it */
    int32_t *last_read;    /* and the last transfer out of it */
    int32_t action_start;
    int32_t latest_input; /* of the demand at hand, in finished_by's terms */
} lister;

tg_kernel_demand tg_kernel_demand_of(const tg_target *target, const tg_compute_set *set) {
    const tg_work *work = tg_reads_in_place(target) ? &set->uncut : &set->groups->work;
    int64_t count = tg_set_vertex_count(set);
    int64_t trips = tg_set_trip_count(set);
    double rounds = (double)tg_ceil_div(count, target->lane_count);
    return (tg_kernel_demand){.flops = work->flops,
                              .operations = work->operations,
                              .bytes = work->bytes,
                              .scores = work->scores,
                              .exchange_bytes = (double)set->busiest_tile_bytes / rounds / (double)trips,
                              .vertex_count = (int32_t)tg_min(count, INT32_MAX),
                              .trip_count = (int32_t)fmin(tg_set_expected_trips(set), INT32_MAX),
                              .half = work->half};
}

static double tensor_bytes(const tg_program *program, int32_t index) {
    return (double)tg_tensor_bytes(&program->tensors.items[index]);
}

static void describe_send(const lister *self, const tg_instruction *instruction,
                          tg_instruction_demand *demand) {
    const tg_channel *channel = &self->program->channels.items[instruction->channel];
    double piece = (double)channel->piece * (double)tg_dtype_bytes(channel->type);
    if (channel->route == TG_ROUTE_DIRECT || channel->route == TG_ROUTE_SHARD) {
        demand->kind = TG_DEMAND_SEND;
        demand->traffic =
            (tg_traffic){TG_BETWEEN_STAGES, channel->from_device, channel->to_device, .bytes = piece};
        return;
    }
    int32_t peers = tg_channel_peer_count(self->program, channel);
    demand->kind = TG_DEMAND_COLLECTIVE;
    demand->traffic = (tg_traffic){channel->axis == TG_AXIS_GROUP ? TG_AMONG_MEMBERS : TG_AMONG_REPLICAS,
                                   .peer_count = peers, .stride = 1,
                                   .phase_count = channel->route == TG_ROUTE_ALL_REDUCE ? 2 : 1,
                                   .bytes = piece * (double)tg_channel_pieces_sent(channel, peers)};
}

/* One that stays on the tiles is a send to the same device. */
static void describe_copy(const lister *self, const tg_instruction *instruction,
                          tg_instruction_demand *demand) {
    demand->traffic.bytes = tensor_bytes(self->program, instruction->destination);
    demand->kind = !tg_instruction_offloads(instruction)      ? TG_DEMAND_SEND
                   : instruction->kind == TG_INSTRUCTION_LOAD ? TG_DEMAND_LOAD
                                                              : TG_DEMAND_STORE;
    if (demand->kind == TG_DEMAND_STORE && self->last_written[instruction->tensor] >= self->action_start)
        demand->after = self->last_written[instruction->tensor];
}

static void describe(lister *self, const tg_instruction *instruction, tg_instruction_demand *demand) {
    const tg_program *program = self->program;
    switch (instruction->kind) {
    case TG_INSTRUCTION_COMPUTE:
        demand->kernel = tg_kernel_demand_of(&program->target, &program->sets.items[instruction->set]);
        demand->kernel.streamed_bytes =
            (double)tg_set_streamed_bytes(program, &program->sets.items[instruction->set]);
        break;
    case TG_INSTRUCTION_SEND:
    case TG_INSTRUCTION_COLLECTIVE:
        describe_send(self, instruction, demand);
        self->last_send[instruction->channel] = self->workload->demand_count;
        break;
    case TG_INSTRUCTION_RECEIVE:
        demand->kind = TG_DEMAND_RECEIVE;
        if (self->last_send[instruction->channel] >= self->action_start)
            demand->after = self->last_send[instruction->channel];
        break;
    case TG_INSTRUCTION_LOAD:
    case TG_INSTRUCTION_STORE:
        describe_copy(self, instruction, demand);
        break;
    case TG_INSTRUCTION_HOST_CALL:
        demand->kind = TG_DEMAND_HOST_CALL;
        break;
    default:
        demand->kind = TG_DEMAND_STREAM;
        demand->traffic.bytes = tensor_bytes(program, instruction->tensor);
    }
}

static bool runs_beside(const tg_instruction_demand *demand) {
    return demand->kind == TG_DEMAND_COLLECTIVE || demand->kind == TG_DEMAND_LOAD;
}

static void wait_for(lister *self, int32_t transfer) {
    tg_instruction_demand *demands = self->workload->demands;
    if (transfer >= self->action_start && runs_beside(&demands[transfer]) &&
        demands[transfer].needed_by == TG_NONE)
        demands[transfer].needed_by = self->workload->demand_count;
}

static void note_inputs(void *context, int32_t tensor, tg_access access) {
    lister *self = context;
    wait_for(self, self->last_written[tensor]);
    if (access & TG_ACCESS_WRITE) wait_for(self, self->last_read[tensor]);
    if (access & TG_ACCESS_READ)
        self->latest_input = (int32_t)tg_max(self->latest_input, self->finished_by[tensor]);
}

/* A reduce-scatter that needs only the backward pass. What follows from it alone, as a layer's update and
 * all-gather do when nothing clips, need not wait for the other layers either. */
static bool starts_early(const lister *self, const tg_instruction_demand *demand) {
    const tg_instruction *instruction = &self->program->instructions.items[demand->instruction];
    return demand->kind == TG_DEMAND_COLLECTIVE && demand->after != TG_NONE &&
           demand->after < self->action_start &&
           self->program->channels.items[instruction->channel].route == TG_ROUTE_REDUCE_SCATTER;
}

static bool awaits_others(const tg_instruction_demand *demand) {
    return demand->kind == TG_DEMAND_RECEIVE || demand->kind == TG_DEMAND_COLLECTIVE;
}

static void note_results(void *context, int32_t tensor, tg_access access) {
    lister *self = context;
    int32_t index = self->workload->demand_count;
    const tg_instruction_demand *demand = &self->workload->demands[index];
    if (runs_beside(demand) && access & TG_ACCESS_READ) self->last_read[tensor] = index;
    if (!(access & TG_ACCESS_WRITE)) return;
    self->last_written[tensor] = index;
    if (demand->phase == TG_PHASE_INPUT_GRADIENT || demand->phase == TG_PHASE_WEIGHT_GRADIENT)
        self->finished_by[tensor] = index;
    else if (demand->phase == TG_PHASE_UPDATE)
        self->finished_by[tensor] = !awaits_others(demand)       ? self->latest_input
                                    : starts_early(self, demand) ? index
                                                                 : TOO_LATE;
}

static bool is_gather(const lister *self, const tg_instruction *collective) {
    return self->program->channels.items[collective->channel].route == TG_ROUTE_ALL_GATHER;
}

static void list_instructions(lister *self, int32_t index) {
    const tg_instruction *instruction = &self->program->instructions.items[index];
    const tg_instruction_site *site = &self->sites[index];
    for (int32_t c = 0; c < instruction->child_count; c++) list_instructions(self, instruction->children[c]);
    if (site->runs == 0) return;
    tg_instruction_demand *demand = &self->workload->demands[self->workload->demand_count];
    *demand = (tg_instruction_demand){TG_DEMAND_KERNEL, site->phase, index,
                                      site->device,     TG_NONE,     .needed_by = TG_NONE};
    describe(self, instruction, demand);
    self->latest_input = NO_GRADIENT;
    tg_instruction_accesses(self->program, instruction, note_inputs, self);
    if (demand->kind == TG_DEMAND_COLLECTIVE && site->phase == TG_PHASE_UPDATE &&
        self->latest_input != TOO_LATE &&
        (self->latest_input < self->action_start || is_gather(self, instruction)))
        demand->after = self->latest_input;
    tg_instruction_accesses(self->program, instruction, note_results, self);
    self->workload->demand_count++;
}

static tg_span list_action(lister *self, int32_t sequence) {
    self->action_start = self->workload->demand_count;
    if (sequence != TG_NONE) list_instructions(self, sequence);
    return (tg_span){self->action_start, self->workload->demand_count - self->action_start};
}

static void list_stage(lister *self, const tg_stage *stage, tg_stage_demands *out_stage) {
    const tg_instruction *backward = &self->program->instructions.items[stage->functions[TG_ACTION_BACKWARD]];
    bool is_split =
        backward->child_count > 0 && backward->children[0] == stage->functions[TG_ACTION_INPUT_GRADIENT];
    *out_stage = (tg_stage_demands){
        .device = stage->device, .activation = stage->cost.activation, .kept = stage->cost.kept};
    out_stage->actions[0] = list_action(self, stage->functions[TG_ACTION_FORWARD]);
    out_stage->actions[1] =
        list_action(self, is_split ? stage->functions[TG_ACTION_INPUT_GRADIENT] : TG_NONE);
    out_stage->actions[2] =
        list_action(self, stage->functions[is_split ? TG_ACTION_WEIGHT_GRADIENT : TG_ACTION_BACKWARD]);
}

static int32_t *empty_table(tg_heap *heap, int32_t count) {
    int32_t *table = TG_HEAP_NEW(heap, int32_t, count);
    for (int32_t i = 0; table && i < count; i++) table[i] = TG_NONE;
    return table;
}

static tg_status list_demands(const tg_compilation *compiled, const tg_instruction_site *sites,
                              tg_workload *workload) {
    const tg_program *program = &compiled->program;
    TG_SCRATCH_HEAP(scratch);
    lister self = {compiled,
                   program,
                   sites,
                   workload,
                   .last_send = empty_table(&scratch, program->channels.count),
                   .finished_by = empty_table(&scratch, program->tensors.count),
                   .last_written = empty_table(&scratch, program->tensors.count),
                   .last_read = empty_table(&scratch, program->tensors.count)};
    int32_t count = 0;
    for (int32_t s = 0; s < program->instructions.count; s++) count += sites[s].runs > 0;
    workload->demands = TG_HEAP_NEW(&workload->heap, tg_instruction_demand, count);
    workload->stages = TG_HEAP_NEW(&workload->heap, tg_stage_demands, compiled->stage_count);
    if (!self.last_send || !self.finished_by || !self.last_written || !self.last_read || !workload->demands ||
        !workload->stages)
        return TG_NO_MEMORY;
    workload->begin = list_action(&self, compiled->begin);
    for (int32_t s = 0; s < compiled->stage_count; s++)
        list_stage(&self, &compiled->stages[s], &workload->stages[s]);
    workload->update = list_action(&self, compiled->update);
    return TG_OK;
}

typedef struct first_uses {
    int32_t *by_tensor;
    int32_t demand;
} first_uses;

static void note_use(void *context, int32_t tensor, tg_access access) {
    (void)access;
    const first_uses *uses = context;
    uses->by_tensor[tensor] = uses->demand;
}

static tg_status defer_gathers(const tg_program *program, int32_t node_count, tg_workload *workload) {
    TG_SCRATCH_HEAP(scratch);
    tg_mesh mesh =
        tg_mesh_first_block(node_count, program->replica_count, program->device_count, program->group_size);
    tg_deferred_gathers gathers;
    TG_TRY(tg_deferred_gathers_find(program, &mesh, &scratch, &gathers));
    if (gathers.count == 0) return TG_OK;
    first_uses uses = {empty_table(&scratch, program->tensors.count), workload->demand_count};
    int32_t *demand_of = empty_table(&scratch, program->instructions.count);
    workload->deferred = TG_HEAP_NEW(&workload->heap, int32_t, gathers.count);
    if (!uses.by_tensor || !demand_of || !workload->deferred) return TG_NO_MEMORY;
    while (uses.demand-- > 0) {
        int32_t index = workload->demands[uses.demand].instruction;
        demand_of[index] = uses.demand;
        tg_instruction_accesses(program, &program->instructions.items[index], note_use, &uses);
    }
    for (const int32_t *index = gathers.instructions; index < gathers.instructions + gathers.count; index++) {
        tg_instruction_demand *demand = &workload->demands[demand_of[*index]];
        demand->is_deferred = true;
        demand->after = TG_NONE;
        demand->needed_by = uses.by_tensor[program->instructions.items[*index].destination];
        workload->deferred[workload->deferred_count++] = demand_of[*index];
    }
    return TG_OK;
}

static bool replicas_send_more(const tg_workload *workload, const tg_instruction_site *sites) {
    double lead = 0;
    for (const tg_instruction_demand *demand = workload->demands;
         demand < workload->demands + workload->demand_count; demand++) {
        double runs = sites[demand->instruction].runs;
        if (demand->kind == TG_DEMAND_COLLECTIVE && demand->traffic.kind == TG_AMONG_REPLICAS)
            lead += runs * demand->traffic.bytes;
        if (demand->kind == TG_DEMAND_SEND && demand->traffic.from_device != demand->traffic.to_device)
            lead -= runs * demand->traffic.bytes;
    }
    return lead > 0;
}

static tg_status price_on_host(const tg_compilation *compiled, const tg_instruction_site *sites,
                               const tg_machine_options *machine, const tg_plan_options *options,
                               tg_workload *workload) {
    TG_TRY(tg_cores_count(&compiled->program, machine, options->nodes, &workload->cores));
    TG_TEMPORARY tg_core_price *prices = TG_NEW(tg_core_price, compiled->program.instructions.count);
    workload->core_prices = TG_HEAP_NEW(&workload->heap, tg_core_price, workload->demand_count);
    if (!prices || !workload->core_prices) return TG_NO_MEMORY;
    TG_TRY(tg_cores_price(compiled, sites, &workload->cores, options, prices, &workload->loop_seconds));
    for (int32_t d = 0; d < workload->demand_count; d++)
        workload->core_prices[d] = prices[workload->demands[d].instruction];
    return TG_OK;
}

/* Without a backward pass, the forwards are those of a schedule that runs them all first. */
static tg_status choose_schedule(const tg_compilation *compiled, tg_workload *workload) {
    workload->schedule = compiled->schedule;
    if (compiled->schedule) return TG_OK;
    tg_schedule_options options;
    tg_schedule_options_init(&options);
    options.devices = compiled->program.device_count;
    options.micro_batches = compiled->micro_batch_count;
    options.chunks = compiled->stage_count / options.devices;
    TG_TRY(tg_schedule_create("looped-bfs", &options, &workload->own_schedule));
    workload->schedule = workload->own_schedule;
    return TG_OK;
}

tg_status tg_workload_create(const tg_compilation *compiled, const tg_instruction_site *sites,
                             const tg_machine_options *machine, const tg_plan_options *options,
                             tg_workload *out_workload) {
    const tg_program *program = &compiled->program;
    tg_workload *workload = out_workload;
    *workload = (tg_workload){.stage_count = compiled->stage_count,
                              .micro_batch_count = compiled->micro_batch_count,
                              .iterations = options->iterations,
                              .trains = compiled->schedule != NULL};
    TG_TRY(list_demands(compiled, sites, workload));
    workload->replicas_send_more = replicas_send_more(workload, sites);
    tg_mesh_block whole = {program->group_size, program->replica_count, program->device_count};
    if (program->target.is_host) {
        TG_TRY(price_on_host(compiled, sites, machine, options, workload));
        if (workload->trains) TG_TRY(defer_gathers(program, options->nodes, workload));
        workload->job =
            tg_network_place_on_hosts(&program->target, whole, options->nodes, workload->cores.numa_nodes);
    } else {
        workload->job = tg_network_place(&program->target, whole, workload->replicas_send_more);
    }
    return choose_schedule(compiled, workload);
}

void tg_workload_detach(tg_workload *workload, tg_compilation *compiled) {
    if (compiled->schedule) workload->own_schedule = compiled->schedule;
    compiled->schedule = NULL;
}

void tg_workload_release(tg_workload *workload) {
    tg_schedule_destroy(workload->own_schedule);
    tg_heap_release(&workload->heap);
    *workload = (tg_workload){0};
}
