/* Putting new device memory on the NUMA nodes of the workers that will use it. */
#ifndef TG_RUNTIME_STATE_PAGES_H
#define TG_RUNTIME_STATE_PAGES_H

#include "base/alloc.h"
#include "comm/mesh.h"
#include "scheduler/pool/pool.h"
#include "tegula/options.h"

enum { TG_PAGE_BYTES = 4096 };

/* A domain is one device of one pipeline, of those that this process has. */
static inline int32_t tg_mesh_domain(const tg_mesh *mesh, int32_t pipeline, int32_t device) {
    return (pipeline - mesh->pipelines.first) * mesh->devices.count + device - mesh->devices.first;
}

static inline tg_task_options tg_task_options_for(const tg_machine_options *machine, const tg_mesh *mesh) {
    return (tg_task_options){.worker_count = machine->worker_count,
                             .domain_count = mesh->pipelines.count * mesh->devices.count,
                             .steal_within_domain = machine->steal_within_device,
                             .chaos_seed = machine->chaos_seed};
}

/* Starts as {0}. */
typedef TG_LIST(tg_task) tg_page_runs;

/* A run is a tensor, or many. A worker gets the same share of it as of a compute set's vertices. */
tg_status tg_page_runs_add(tg_page_runs *runs, char *memory, int64_t bytes, int32_t domain);
/* Unless `status` is a failure, has the workers write to their pages first. It releases the runs. */
tg_status tg_page_runs_touch(tg_page_runs *runs, tg_task_options options, tg_status status);

/* Gives the system the huge pages that lie wholly within these bytes, which then read as zeros. */
void tg_drop_pages(char *memory, int64_t bytes);

#endif
