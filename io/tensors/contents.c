#include "io/tensors/contents.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/shape.h"

enum { LARGEST_HEAP_BLOCK = 16 << 10 };

static void release_block(tg_contents_block block) {
    if (block.is_file)
        munmap(block.memory, block.bytes);
    else
        tg_free_pages(block.memory, block.bytes);
}

void tg_contents_release(tg_contents *contents) {
    for (int32_t i = 0; i < contents->part_count; i++) tg_contents_release(&contents->parts[i]);
    for (int32_t i = 0; i < contents->blocks.count; i++) release_block(contents->blocks.items[i]);
    tg_free(contents->blocks.items);
    tg_free(contents->left_out.items);
    tg_free(contents->metadata.items);
    tg_free(contents->entries.items);
    tg_heap_release(&contents->heap);
}

static tg_status keep_block(tg_contents *contents, tg_contents_block block) {
    tg_status status = TG_PUSH(contents->blocks, block);
    if (status != TG_OK) release_block(block);
    return status;
}

tg_status tg_contents_allocate(tg_contents *contents, int64_t bytes, void **out_memory) {
    bool is_small = bytes <= LARGEST_HEAP_BLOCK;
    *out_memory = is_small ? tg_heap_alloc(&contents->heap, (size_t)bytes, 1) : tg_alloc_pages((size_t)bytes);
    if (!*out_memory) return TG_NO_MEMORY;
    return is_small ? TG_OK
                    : keep_block(contents, (tg_contents_block){*out_memory, (size_t)bytes, false, NULL});
}

tg_status tg_contents_map(tg_contents *contents, int descriptor, int64_t bytes, const uint8_t **out_memory) {
    void *memory = mmap(NULL, (size_t)bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (memory == MAP_FAILED && errno == ENOMEM)
        return tg_fail(TG_NO_MEMORY,
                       "cannot map its %" PRId64 " MiB: they take no memory, but count against ulimit -v, "
                       "and each file against vm.max_map_count; raise that",
                       bytes >> 20);
    if (memory == MAP_FAILED) return tg_fail(TG_IO_ERROR, "cannot map it: %s", strerror(errno));
    *out_memory = memory;
    return keep_block(contents, (tg_contents_block){memory, (size_t)bytes, true, NULL});
}

/* It is watched by its path, since a data set may have more files than a process may keep open. */
tg_status tg_contents_watch(tg_contents *contents, int descriptor) {
    struct stat about;
    char path[PATH_MAX];
    if (fstat(descriptor, &about) != 0 || !realpath(contents->origin, path)) return TG_OK;
    tg_file_stamp stamp = {tg_heap_format(&contents->heap, "%s", path), about.st_dev, about.st_ino,
                           about.st_size, about.st_mtim};
    tg_contents_block *block = &contents->blocks.items[contents->blocks.count - 1];
    block->stamp = stamp.path ? tg_heap_copy(&contents->heap, &stamp, sizeof stamp) : NULL;
    return block->stamp ? TG_OK : TG_NO_MEMORY;
}

/* A file that was removed or replaced stays mapped as it was. */
tg_status tg_data_shard_check(const tg_data_shard *shard) {
    const tg_file_stamp *stamp = shard->file;
    struct stat now;
    if (!stamp || stat(stamp->path, &now) != 0 || now.st_dev != stamp->device || now.st_ino != stamp->inode)
        return TG_OK;
    if (now.st_size == stamp->bytes && now.st_mtim.tv_sec == stamp->modified.tv_sec &&
        now.st_mtim.tv_nsec == stamp->modified.tv_nsec)
        return TG_OK;
    return tg_fail(TG_IO_ERROR, "%s was changed while it was in use; save new data under another name",
                   shard->origin);
}

tg_status tg_dataset_entry_check(const tg_dataset_entry *entry) {
    for (int32_t i = 0; i < entry->shard_count; i++) TG_TRY(tg_data_shard_check(&entry->shards[i]));
    return tg_data_shard_check(&(tg_data_shard){.origin = entry->origin, .file = entry->file});
}

static const tg_contents_block *file_at(const tg_contents *contents, const void *address) {
    for (int32_t i = 0; i < contents->blocks.count; i++) {
        const tg_contents_block *block = &contents->blocks.items[i];
        if (block->is_file && (uintptr_t)address - (uintptr_t)block->memory < block->bytes) return block;
    }
    return NULL;
}

bool tg_contents_maps(const tg_contents *contents, const void *address) {
    return file_at(contents, address) != NULL;
}

tg_status tg_contents_own(tg_contents *contents, tg_array *array) {
    if (!file_at(contents, array->data)) return TG_OK;
    int64_t bytes = tg_shape_bytes(&array->shape, array->type);
    void *copy = NULL;
    TG_TRY(tg_contents_allocate(contents, bytes, &copy));
    array->data = memcpy(copy, array->data, (size_t)bytes);
    return TG_OK;
}

void tg_contents_drop_pages(const tg_contents *contents) {
    for (int32_t i = 0; i < contents->blocks.count; i++) {
        const tg_contents_block *block = &contents->blocks.items[i];
        if (block->is_file) madvise(block->memory, block->bytes, MADV_DONTNEED);
    }
}

tg_status tg_contents_add(tg_contents *contents, const tg_array *array) {
    const tg_contents_block *file = file_at(contents, array->data);
    tg_dataset_entry entry = {.array = *array, .origin = contents->origin, .file = file ? file->stamp : NULL};
    TG_TRY(tg_heap_keep_text(&contents->heap, &entry.array.name));
    return TG_PUSH(contents->entries, entry);
}

tg_status tg_contents_add_metadata(tg_contents *contents, const char *key, const char *value) {
    tg_metadata pair = {tg_heap_format(&contents->heap, "%s", key),
                        tg_heap_format(&contents->heap, "%s", value)};
    return pair.key && pair.value ? TG_PUSH(contents->metadata, pair) : TG_NO_MEMORY;
}

const char *tg_contents_metadata(const tg_contents *contents, const char *key) {
    for (int32_t i = 0; i < contents->metadata.count; i++)
        if (strcmp(contents->metadata.items[i].key, key) == 0) return contents->metadata.items[i].value;
    return NULL;
}

tg_status tg_contents_take_metadata(tg_contents *contents, json_t *object) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        if (json_is_string(value)) TG_TRY(tg_contents_add_metadata(contents, key, json_string_value(value)));
    }
    return TG_OK;
}

tg_status tg_contents_leave_out(tg_contents *contents, const char *name) {
    tg_metadata pair = {tg_heap_format(&contents->heap, "%s", name),
                        tg_heap_format(&contents->heap, "%s", tg_last_error())};
    if (!contents->is_quiet) tg_log(TG_LOG_NOTICE, "%s: leaving out %s", contents->origin, tg_last_error());
    return pair.key && pair.value ? TG_PUSH(contents->left_out, pair) : TG_NO_MEMORY;
}

tg_status tg_contents_check_shape(const tg_shape *shape) {
    if (shape->rank < 0 || shape->rank > TG_MAX_RANK)
        return tg_fail(TG_INVALID, "it has %d dimensions, and the limit is %d", shape->rank, TG_MAX_RANK);
    if (tg_shape_is_valid(shape)) return TG_OK;
    return tg_fail(TG_INVALID, "its shape %s is negative or past the limit of %" PRId64 " elements",
                   tg_shape_text(shape).text, TG_MAX_ELEMENTS);
}
