/* The pages that tg_state_prefault has set aside for the next state. Both functions are called under the
 * copies' lock. */
#ifndef TG_RUNTIME_STATE_PREFAULT_H
#define TG_RUNTIME_STATE_PREFAULT_H

#include <stdint.h>

/* As tg_alloc_pages, but from those that are set aside, if they suffice. */
void *tg_prefault_take(int64_t bytes);
/* Frees the rest. */
void tg_prefault_end(void);

#endif
