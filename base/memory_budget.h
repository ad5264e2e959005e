/* How much memory this process may still take. Linux grants more than it has, and kills whoever then touches
 * it, so a refusal has to come from counting. */
#ifndef TG_BASE_MEMORY_BUDGET_H
#define TG_BASE_MEMORY_BUDGET_H

#include <stdint.h>

#include "base/status.h"

/* The least of the machine's memory, its cgroup's limit, and ulimit -m, -d and -v. */
int64_t tg_memory_budget_limit(void);

/* TG_NO_MEMORY, with the figures, if `wanted` more bytes would pass one of those. */
tg_status tg_memory_budget_check(double wanted);

/* Counts bytes as taken, or if negative as given back: pages that nobody has touched are not yet resident. */
void tg_memory_budget_take(int64_t bytes);

#endif
