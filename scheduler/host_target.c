#include "scheduler/host_target.h"

#include <math.h>
#include <string.h>

#include "base/cgroup.h"
#include "base/size.h"
#include "kernels/kernel.h"
#include "scheduler/cpus.h"
#include "scheduler/topology.h"

/* A plan for far more cores than run it has vertices that are too small. But its cores decide the order of
 * sums, so they do not follow the ranks, and come in few sizes. The smallest is as large as
 * one core runs at little loss. */
enum { FEWEST_PLANNED_CORES = 16, PLANNED_CORES_RATIO = 4 };
/* Measured on Zen 5. Three terms take two multiply-adds, so 1.5 is the limit. */
static const double PAIRED_SPEEDUP = 1.375;

static tg_status count_planned_cores(const tg_machine_options *options, int32_t *core_count) {
    if (*core_count <= FEWEST_PLANNED_CORES || (options && options->tile_count)) return TG_OK;
    struct hwloc_topology *topology = NULL;
    TG_TRY(tg_machine_topology(&topology));
    double given = fmin(tg_job_core_count(topology), tg_cgroup_read("").cpus);
    if (options && options->worker_count > 0) given = fmin(given, options->worker_count);
    int64_t planned = FEWEST_PLANNED_CORES;
    while ((double)planned < given) planned *= PLANNED_CORES_RATIO;
    *core_count = (int32_t)tg_min(planned, *core_count);
    return TG_OK;
}

static tg_status describe_host(const tg_machine_options *options, tg_isa isa, tg_target *out_target) {
    tg_machine machine;
    TG_TRY(tg_machine_describe(&machine));
    TG_TRY(count_planned_cores(options, &machine.core_count));

    tg_host host = {.core_count = machine.core_count,
                    .numa_node_count = machine.numa_node_count,
                    .cache_bytes = machine.l2_bytes,
                    .memory_bytes = machine.memory_bytes,
                    .panel_width = tg_isa_panel_width(isa),
                    .vector_width = tg_isa_vector_width(isa)};
    tg_target_from_host(&host, out_target);
    return TG_OK;
}

void tg_target_fit_cpu(tg_target *target, tg_isa isa) {
    target->has_vnni = target->is_host && tg_isa_has_vnni(isa);
    target->gains_by_winograd = target->is_host && tg_isa_gains_by_winograd(isa);
    if (!tg_isa_multiplies_bf16(isa)) target->bf16_flops = 0;
    if (isa != TG_ISA_AVX512) target->amx_flops = target->paired_flops = 0;
}

tg_status tg_target_resolve(const tg_machine_options *options, tg_target *out_target) {
    tg_isa isa = TG_ISA_PLAIN;
    TG_TRY(tg_isa_choose(&isa));
    bool is_named = options && options->target && strcmp(options->target, "host") != 0;
    tg_target host;
    TG_TRY(describe_host(options, isa, &host));
    *out_target = host;
    if (is_named) TG_TRY(tg_target_load(&host, options->target, out_target));
    /* A checkpoint of f32 products leaves these rates to the CPU at hand, as a target file may. */
    if (out_target->is_host &&
        out_target->int16_flops + out_target->bf16_flops + out_target->amx_flops == 0) {
        out_target->int16_flops = out_target->f32_flops * tg_method_speedup(TG_METHOD_INT16, isa);
        out_target->bf16_flops = out_target->f32_flops * tg_method_speedup(TG_METHOD_BF16, isa);
        out_target->amx_flops = out_target->f32_flops * tg_method_speedup(TG_METHOD_AMX, isa);
    }
    if (out_target->is_host && out_target->paired_flops == 0 && tg_isa_gains_by_winograd(isa))
        out_target->paired_flops = out_target->f32_flops * PAIRED_SPEEDUP;
    tg_target_fit_cpu(out_target, isa);
    return options ? tg_target_override(out_target, options->tile_count, options->tile_memory) : TG_OK;
}
