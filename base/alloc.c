#include "base/alloc.h"

#include <malloc.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/memory_budget.h"
#include "base/size.h"

enum { SMALL_PAGE = 4096, FIRST_HEAP_CHUNK = 2 << 10, HEAP_CHUNK = 32 << 10 };

static _Atomic int64_t allocation_count;
static _Atomic int64_t failing_allocation;

/* Asking how much room is left takes system calls, so it is done once in this many bytes, and for that many
 * more than are wanted. */
enum { UNCHECKED_BYTES = 8 << 20 };
static _Atomic int64_t unchecked_bytes;

int64_t tg_alloc_count(void) {
    return atomic_load_explicit(&allocation_count, memory_order_relaxed);
}

void tg_alloc_fail_at(int64_t number) {
    atomic_store_explicit(&failing_allocation, number, memory_order_relaxed);
}

static void *refuse(double bytes) {
    tg_set_error("out of memory: could not allocate %.0f bytes; use a smaller model or batch", bytes);
    return NULL;
}

static int64_t add_to(_Atomic int64_t *counter, int64_t amount) {
    return atomic_fetch_add_explicit(counter, amount, memory_order_relaxed) + amount;
}

/* Sets the message if not. */
static bool may_allocate(size_t bytes) {
    if (add_to(&allocation_count, 1) == atomic_load_explicit(&failing_allocation, memory_order_relaxed) ||
        bytes >= SIZE_MAX / 4)
        return refuse((double)bytes) != NULL;
    if (add_to(&unchecked_bytes, tg_min((int64_t)bytes, UNCHECKED_BYTES)) < UNCHECKED_BYTES) return true;
    atomic_store_explicit(&unchecked_bytes, 0, memory_order_relaxed);
    return tg_memory_budget_check((double)bytes + UNCHECKED_BYTES) == TG_OK;
}

static size_t distance_to_huge_page(const char *memory) {
    return -(uintptr_t)memory % TG_HUGE_PAGE_BYTES;
}

/* All of a block is touched, so they waste no memory, and each saves 511 faults. */
static void ask_for_huge_pages(char *memory, size_t bytes) {
    size_t head = distance_to_huge_page(memory);
    madvise(memory + head, (bytes - head) / TG_HUGE_PAGE_BYTES * TG_HUGE_PAGE_BYTES, MADV_HUGEPAGE);
}

/* Aligning takes several times as long, and leaves scraps in the allocator's lists. A type that needs it is
 * whole lines long. */
static void *allocate_aligned(size_t bytes) {
    if (bytes < TG_CACHE_LINE || (bytes < SMALL_PAGE && bytes % TG_CACHE_LINE))
        return malloc(bytes ? bytes : 1);
    void *memory = NULL;
    return posix_memalign(&memory, TG_CACHE_LINE, bytes) == 0 ? memory : NULL;
}

void *tg_alloc(size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes)) return refuse((double)count * (double)size);
    if (!may_allocate(bytes)) return NULL;
    void *memory = allocate_aligned(bytes);
    if (!memory) return refuse((double)bytes);
    tg_memory_budget_take((int64_t)malloc_usable_size(memory));
    if (bytes >= (size_t)2 * TG_HUGE_PAGE_BYTES) ask_for_huge_pages(memory, bytes);
    return memset(memory, 0, bytes);
}

void tg_free(void *memory) {
    tg_memory_budget_take(-(int64_t)malloc_usable_size(memory));
    free(memory);
}

void tg_free_variable(void *variable) {
    void *memory = NULL;
    memcpy(&memory, variable, sizeof memory);
    tg_free(memory);
}

char *tg_strdup(const char *text) {
    size_t bytes = strlen(text) + 1;
    char *copy = tg_alloc(bytes, 1);
    return copy ? memcpy(copy, text, bytes) : NULL;
}

static size_t mapped_bytes(size_t bytes) {
    return (size_t)tg_round_up(tg_max((int64_t)bytes, 1),
                               bytes >= TG_HUGE_PAGE_BYTES / 2 ? TG_HUGE_PAGE_BYTES : SMALL_PAGE);
}

void *tg_alloc_pages(size_t bytes) {
    if (!may_allocate(bytes)) return NULL;
    size_t kept = mapped_bytes(bytes);
    size_t slack = kept >= TG_HUGE_PAGE_BYTES ? TG_HUGE_PAGE_BYTES : 0;
    char *mapping = mmap(NULL, kept + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return refuse((double)bytes);
    tg_memory_budget_take((int64_t)kept);
    if (!slack) return mapping;
    size_t head = distance_to_huge_page(mapping);
    if (head) munmap(mapping, head);
    munmap(mapping + head + kept, slack - head);
    madvise(mapping + head, kept, MADV_HUGEPAGE);
    return mapping + head;
}

void tg_free_pages(void *memory, size_t bytes) {
    if (!memory) return;
    tg_memory_budget_take(-(int64_t)mapped_bytes(bytes));
    munmap(memory, mapped_bytes(bytes));
}

bool tg_list_reserve(void *items_pointer, int32_t count, int32_t *capacity, size_t item_bytes) {
    if (count < *capacity) return true;
    if (count > INT32_MAX / 2) return refuse(2.0 * count * (double)item_bytes) != NULL;
    int32_t larger = count ? 2 * count : 4;
    void *old_items = NULL;
    void *new_items = tg_alloc((size_t)larger, item_bytes);
    if (!new_items) return false;
    memcpy(&old_items, items_pointer, sizeof old_items);
    if (count) memcpy(new_items, old_items, (size_t)count * item_bytes);
    tg_free(old_items);
    memcpy(items_pointer, &new_items, sizeof new_items);
    *capacity = larger;
    return true;
}

struct tg_heap_chunk {
    struct tg_heap_chunk *older;
    size_t used, capacity;
    alignas(max_align_t) char bytes[];
};

void *tg_heap_alloc(tg_heap *heap, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4)
        return refuse((double)count * (double)size);
    bytes = (size_t)tg_round_up((int64_t)bytes, alignof(max_align_t));
    struct tg_heap_chunk *chunk = heap->newest;
    if (!chunk || chunk->capacity - chunk->used < bytes) {
        /* Most heaps hold little, and there may be one for each of thousands of files or layers. */
        int64_t usual = chunk ? tg_min(2 * (int64_t)chunk->capacity, HEAP_CHUNK) : FIRST_HEAP_CHUNK;
        size_t capacity = (size_t)tg_max((int64_t)bytes, usual);
        chunk = tg_alloc(sizeof *chunk + capacity, 1);
        if (!chunk) return NULL;
        chunk->older = heap->newest;
        chunk->capacity = capacity;
        heap->newest = chunk;
    }
    chunk->used += bytes;
    return chunk->bytes + chunk->used - bytes;
}

void *tg_heap_copy(tg_heap *heap, const void *source, size_t bytes) {
    void *copy = tg_heap_alloc(heap, bytes, 1);
    return copy && bytes ? memcpy(copy, source, bytes) : copy;
}

char *tg_heap_format(tg_heap *heap, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)tg_max(vsnprintf(NULL, 0, format, arguments), 0) + 1;
    va_end(arguments);
    char *text = tg_heap_alloc(heap, bytes, 1);
    if (!text) return NULL;
    va_start(arguments, format);
    vsnprintf(text, bytes, format, arguments);
    va_end(arguments);
    return text;
}

tg_status tg_heap_keep_text(tg_heap *heap, const char **text) {
    if (!*text) return TG_OK;
    *text = tg_heap_copy(heap, *text, strlen(*text) + 1);
    return *text ? TG_OK : TG_NO_MEMORY;
}

void tg_heap_release(tg_heap *heap) {
    while (heap->newest) {
        struct tg_heap_chunk *chunk = heap->newest;
        heap->newest = chunk->older;
        tg_free(chunk);
    }
}
