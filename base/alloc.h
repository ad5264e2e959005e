/* All of the library's allocation goes through here, so that tests can count it and make it fail.
 * A function that returns NULL has set the error message; its caller returns TG_NO_MEMORY. */
#ifndef TG_BASE_ALLOC_H
#define TG_BASE_ALLOC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

/* Zeroed, and aligned to a cache line if it is whole lines, or 4 KiB or more. A count of zero gives a valid
 * pointer. */
void *tg_alloc(size_t count, size_t size);
void tg_free(void *memory);
char *tg_strdup(const char *text);
#define TG_NEW(type, count) ((type *)tg_alloc((size_t)(count), sizeof(type)))

enum { TG_HUGE_PAGE_BYTES = 2 << 20 };

/* Zeroed pages that nobody has touched yet, so that the first toucher decides their NUMA node. Large
 * allocations ask for huge pages, and may be freed in parts that start where one does. */
void *tg_alloc_pages(size_t bytes);
void tg_free_pages(void *memory, size_t bytes);

/* A growing array: `TG_LIST(int) numbers = {0};`. Release it with tg_free(numbers.items). */
#define TG_LIST(type)                                                                                        \
    struct {                                                                                                 \
        type *items;                                                                                         \
        int32_t count, capacity;                                                                             \
    }

/* Appends a value, and gives a status. Pointers to the items, which may be pointers, do not survive it. */
#define TG_PUSH(list, ...)                                                                                   \
    (tg_list_reserve(&(list).items, (list).count, &(list).capacity, sizeof *(list).items) /* NOLINT */       \
         ? ((list).items[(list).count] = (__VA_ARGS__), (list).count++, TG_OK)                               \
         : TG_NO_MEMORY)
/* Where a loop over the items stops. An empty list has none, and C allows no arithmetic on NULL. */
#define TG_END(list) ((list).count ? (list).items + (list).count : (list).items)
bool tg_list_reserve(void *items_pointer, int32_t count, int32_t *capacity, size_t item_bytes);

/* Many small allocations that are released together. Starts as {0}. Memory is zeroed and never moves. */
typedef struct tg_heap {
    struct tg_heap_chunk *newest;
} tg_heap;

void *tg_heap_alloc(tg_heap *heap, size_t count, size_t size);
void *tg_heap_copy(tg_heap *heap, const void *source, size_t bytes);
char *tg_heap_format(tg_heap *heap, const char *format, ...) TG_PRINTF(2);
/* Points `*text` at a copy of itself. NULL stays NULL. */
tg_status tg_heap_keep_text(tg_heap *heap, const char **text);
void tg_heap_release(tg_heap *heap);
#define TG_HEAP_NEW(heap, type, count) ((type *)tg_heap_alloc(heap, (size_t)(count), sizeof(type)))

/* Variables that are released when their scope ends, so that no path can leak them:
 *
 *     TG_SCOPED(tg_graph_release) tg_graph graph = {0};
 *     TG_TEMPORARY int32_t *counts = TG_NEW(int32_t, count);      a TG_LIST or a tg_text too
 *     TG_OWNED(tg_plan) plan = TG_NEW(tg_plan, 1);                after TG_DEFINE_OWNED(tg_plan)
 *     return TG_HAND_OVER(plan, out_plan);                        gives TG_OK, and `plan` is not destroyed */
#define TG_SCOPED(release) __attribute__((cleanup(release)))
#define TG_SCRATCH_HEAP(name) TG_SCOPED(tg_heap_release) tg_heap name = {0}
#define TG_TEMPORARY TG_SCOPED(tg_free_variable)
void tg_free_variable(void *variable);
#define TG_OWNED(type) TG_SCOPED(type##_drop) struct type *
#define TG_DEFINE_OWNED(type)                                                                                \
    static inline void type##_drop(struct type **variable) {                                                 \
        if (*variable) type##_destroy(*variable);                                                            \
    }
#define TG_HAND_OVER(variable, out) (*(out) = (variable), (variable) = NULL, TG_OK)

/* For tests: the number of allocations so far, and a way to fail the one that makes it reach `number`. */
int64_t tg_alloc_count(void);
void tg_alloc_fail_at(int64_t number);

#endif
