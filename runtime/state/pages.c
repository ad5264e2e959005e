#include "runtime/state/pages.h"

#include <sys/mman.h>

#include "base/size.h"

/* Smaller tensors share their pages with others, so no worker has a claim to them. */
enum { HOMED_BYTES = 16 * TG_PAGE_BYTES };

static void touch_pages(void *memory, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    for (int64_t page = begin; page < end; page++) ((volatile char *)memory)[page * TG_PAGE_BYTES] = 0;
}

tg_status tg_page_runs_add(tg_page_runs *runs, char *memory, int64_t bytes, int32_t domain) {
    tg_task task = {.function = touch_pages,
                    .context = memory,
                    .count = tg_ceil_div(bytes, TG_PAGE_BYTES),
                    .domain = domain};
    return bytes < HOMED_BYTES ? TG_OK : TG_PUSH(*runs, task);
}

tg_status tg_page_runs_touch(tg_page_runs *runs, tg_task_options options, tg_status status) {
    tg_pool *pool = NULL;
    tg_task_graph *graph = NULL;
    options.keep_at_home = true;
    if (status == TG_OK && runs->count > 0) status = tg_pool_acquire(&pool);
    if (pool) status = tg_task_graph_create(pool, &options, &graph);
    for (int32_t i = 0; graph && status == TG_OK && i < runs->count; i++)
        status = tg_task_graph_add(graph, &runs->items[i], NULL);
    if (graph && status == TG_OK) status = tg_task_graph_seal(graph);
    if (graph && status == TG_OK) tg_task_graph_run(graph);
    tg_task_graph_destroy(graph);
    if (pool) tg_pool_release(pool);
    tg_free(runs->items);
    return status;
}

void tg_drop_pages(char *memory, int64_t bytes) {
    int64_t head = (int64_t)(-(uintptr_t)memory % TG_HUGE_PAGE_BYTES);
    int64_t count = (bytes - head) / TG_HUGE_PAGE_BYTES;
    if (count > 0) madvise(memory + head, (size_t)count * TG_HUGE_PAGE_BYTES, MADV_DONTNEED);
}
