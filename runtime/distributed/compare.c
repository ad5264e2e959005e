/* Making sure that the ranks are about to do one and the same thing. */
#include <inttypes.h>

#include "base/checksum.h"
#include "comm/ranks.h"
#include "compiler/narrow.h"
#include "runtime/distributed/distributed.h"
#include "runtime/executor/identity.h"
#include "runtime/executor/record.h"
#include "scheduler/host_target.h"

/* Of each weight that a file gave, so that no rank reads the whole model. */
enum { SAMPLED_BYTES = 256 };

tg_status tg_distributed_choose_target(const tg_options *options, tg_target *out_target) {
    tg_ranks *ranks = options->machine->ranks;
    tg_isa isa = TG_ISA_PLAIN;
    tg_status status = tg_mesh_check(ranks, options->replicas, options->devices, options->tensor_parallel);
    if (status == TG_OK) status = tg_isa_choose(&isa);
    if (status == TG_OK && ranks->rank == 0) status = tg_target_resolve(options->machine, out_target);
    TG_TRY(tg_ranks_vote(ranks, "the start of compiling", status, 0));
    TG_TRY(tg_ranks_compare(ranks, "the instruction set (TEGULA_ISA)", tg_isa_name(isa)));
    TG_TRY(tg_ranks_broadcast(ranks, "the target", out_target, sizeof *out_target));
    tg_target_fit_cpu(out_target, isa);
    return tg_ranks_compare(ranks, "the method of the matrix products",
                            tg_method_name(tg_method_of(out_target, options)));
}

static tg_status compare_checksum(tg_ranks *ranks, const char *what, uint32_t checksum) {
    char text[32];
    snprintf(text, sizeof text, "checksum %08" PRIx32, checksum);
    return tg_ranks_compare(ranks, what, text);
}

static uint32_t sum_weights(const tg_model *model) {
    uint32_t checksum = 0;
    for (int32_t w = 0; w < model->weights.count; w++) {
        const tg_weight *weight = model->weights.items[w];
        const float *elements = tg_variable_elements(weight->variable);
        tg_array array =
            elements ? (tg_array){NULL, TG_F32, weight->shape, (void *)elements} : *tg_weight_source(weight);
        checksum = tg_crc32(checksum, weight->shape.size, weight->shape.rank * (int64_t)sizeof(int64_t));
        checksum = tg_crc32(checksum, &weight->is_frozen, sizeof weight->is_frozen);
        checksum = array.data ? tg_crc32(checksum, array.data,
                                         tg_min(tg_shape_bytes(&array.shape, array.type), SAMPLED_BYTES))
                              : tg_crc32(checksum, &model->seed, sizeof model->seed);
    }
    return checksum;
}

static uint32_t sum_program(const tg_executable *executable) {
    const tg_compilation *compiled = executable->compiled;
    const tg_program *program = &compiled->program;
    const tg_options *options = &executable->settings.options;
    int64_t counts[] = {compiled->mode,         program->instructions.count, program->stream_count,
                        compiled->stores.count, (int64_t)options->seed,      options->shuffle};
    uint32_t checksum = tg_crc32(0, counts, sizeof counts);
    for (int32_t c = 0; c < program->channels.count; c++) {
        const tg_channel *channel = &program->channels.items[c];
        int64_t fields[] = {channel->route, channel->from_device, channel->to_device,
                            channel->piece, channel->depth,       channel->axis};
        checksum = tg_crc32(checksum, fields, sizeof fields);
    }
    for (int32_t c = 0; c < compiled->calls.count; c++) {
        const tg_action *action = &compiled->calls.items[c].action;
        int64_t fields[] = {action->kind, action->stage, action->micro_batch};
        checksum = tg_crc32(checksum, fields, sizeof fields);
    }
    return checksum;
}

static tg_status compare_record(tg_ranks *ranks, json_t *record) {
    static const struct {
        const char *part, *what;
    } parts[] = {{"model", "the model"},
                 {"loss", "the loss"},
                 {"optimizer", "the optimiser"},
                 {"arithmetic", "the layout"}};
    for (int i = 0; i < TG_COUNT_OF(parts); i++) {
        char *text = tg_json_finish(json_pack("[O?]", json_object_get(record, parts[i].part)));
        tg_status status =
            text ? tg_ranks_compare(ranks, parts[i].what, text) : tg_ranks_agree(ranks, TG_NO_MEMORY, NULL);
        tg_free(text);
        TG_TRY(status);
    }
    return TG_OK;
}

tg_status tg_distributed_compare(tg_executor *executor, tg_executable *executable, tg_status status) {
    tg_ranks *ranks = executor->state.machine.ranks;
    if (status == TG_OK) status = tg_distributed_prepare(&executor->state.devices.mesh, executable);
    if (status == TG_OK) status = tg_executable_identify(executable);
    json_t *record = status == TG_OK ? tg_record_write(executor, executable) : NULL;
    if (status == TG_OK && !record) status = tg_fail_no_memory();
    status = tg_ranks_vote(ranks, "the end of compiling", status, 0);
    if (status == TG_OK) status = compare_record(ranks, record);
    json_decref(record);
    TG_TRY(status);
    /* Later, the hosts' copies may be stale on some ranks and absent on others. */
    if (!executor->selected)
        TG_TRY(compare_checksum(ranks, "the model's weights", sum_weights(executable->settings.model)));
    /* It decides which tensors travel together. */
    TG_TRY(
        tg_ranks_compare(ranks, "the exchange mode",
                         executor->state.machine.exchange == TG_EXCHANGE_ISOLATED ? "isolated" : "direct"));
    return compare_checksum(ranks, "the schedule, the seed or the shuffling", sum_program(executable));
}

tg_status tg_distributed_compare_data(tg_ranks *ranks, const tg_feeder *feeder, tg_status status) {
    TG_TRY(tg_ranks_vote(ranks, "the reading of the data", status, 0));
    char text[32];
    snprintf(text, sizeof text, "%" PRId64 " rows", tg_feeder_row_count(feeder));
    TG_TRY(tg_ranks_compare(ranks, "the size of the data", text));
    TG_TRY(tg_ranks_vote(ranks, "a sample of the data", TG_OK, tg_feeder_sample_hash(feeder)));
    for (int32_t rank = 1; rank < ranks->count; rank++)
        if (ranks->votes[rank].value != ranks->votes[0].value) return tg_distributed_refuse_rows(rank);
    return TG_OK;
}

tg_status tg_distributed_refuse_rows(int32_t rank) {
    return tg_fail(
        TG_INVALID,
        "rank %d has other rows than rank 0; give every rank the same data in the same order, from "
        "which each takes its own share. In Python, ranks may each have their own replicas' rows instead, "
        "from the "
        "executor's first call on",
        rank);
}

/* The needs take the low bits of a vote, and the rows' hash the rest. */
tg_status tg_distributed_begin_call(tg_ranks *ranks, const tg_run *run, int64_t steps, uint8_t *needs) {
    static const char *const entries[] = {
        [TG_ENTRY_STEP] = "step", [TG_ENTRY_BACKWARD] = "forward pass", [TG_ENTRY_UPDATE] = "update"};
    char what[96] = "the loading of a program";
    if (run) {
        const tg_compilation *compiled = run->executable->compiled;
        snprintf(what, sizeof what, "a call of %" PRId64 " x %s %s%s", steps,
                 compiled->mode == TG_MODE_TRAINING ? "training" : "inference",
                 run->entry == TG_BACKWARD_ENTRY ? "backward pass" : entries[compiled->entry_point],
                 run->has_own_rows ? " on its own rows" : "");
    }
    TG_TRY(tg_ranks_vote(ranks, what, TG_OK, (run ? run->rows_hash << 8 : 0) | *needs));
    for (int32_t rank = 0; rank < ranks->count; rank++) {
        if ((ranks->votes[rank].value ^ ranks->votes[0].value) >> 8) return tg_distributed_refuse_rows(rank);
        *needs |= (uint8_t)ranks->votes[rank].value;
    }
    return TG_OK;
}
