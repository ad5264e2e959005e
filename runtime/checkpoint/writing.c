#include "runtime/checkpoint/writing.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/memory_budget.h"
#include "comm/ranks.h"
#include "io/tensors/arrays.h"
#include "runtime/streams/convert.h"

/* A piece is checked, summed and written while it is in the cache. */
enum { PIECE_BYTES = 256 << 10, LARGEST_PAGE_BYTES = 64 << 10 };
static const double SHORTEST_NAP_SECONDS = 2e-4, LONGEST_NAP_SECONDS = 0.05, HURRIED_SECONDS = 2;

/* Zeros until it is written. */
typedef struct receipt {
    uint32_t own_checksum; /* of the rest, so that one that is half written is not taken */
    uint32_t checksum;     /* the writer's share of the file's */
    int32_t status;
    char failure[500];
} receipt;

static uint32_t checksum_of(const receipt *item) {
    return tg_crc32(1, &item->checksum, sizeof *item - sizeof item->own_checksum);
}

static int64_t receipt_offset(const tg_writing *self, int32_t place) {
    return tg_round_up(self->file_bytes, LARGEST_PAGE_BYTES) + place * (int64_t)sizeof(receipt);
}

static int64_t array_bytes(const tg_array *array) {
    return tg_shape_bytes(&array->shape, array->type);
}

static const tg_device_copy *copy_of(const tg_image_source *source) {
    return source->variable ? tg_variable_best_copy(source->variable) : NULL;
}

static void release_pages(tg_pages *pages) {
    tg_free_pages(pages->memory, (size_t)pages->bytes);
}

static tg_status reserve(tg_pages *pages, int64_t bytes) {
    if (pages->memory && bytes <= pages->bytes) return TG_OK;
    release_pages(pages);
    *pages = (tg_pages){tg_alloc_pages((size_t)bytes), bytes};
    return pages->memory ? TG_OK : TG_NO_MEMORY;
}

static tg_array_list list_of(const tg_image *image) {
    return (tg_array_list){image->arrays.items, image->arrays.count, image->metadata.items,
                           image->metadata.count};
}

/* Writing the elements. */

static void put(tg_writing *self, int64_t offset, const char *bytes, int64_t count, uint32_t *checksum) {
    if (self->image.has_checksum) *checksum = tg_crc32(*checksum, bytes, count);
    tg_bulk_write(&self->bulk, offset, bytes, count);
}

static void note_layout(tg_image_source *source, const tg_device_copy *copy) {
    source->layout = copy->layout;
    source->stored_count = tg_device_copy_count(copy);
    source->isa = copy->devices.isa;
}

static bool is_unpacked_by_rows(const tg_image_source *source) {
    return source->layout.is_packed && !tg_is_split(&source->layout.split);
}

static int64_t row_bytes(const tg_image_source *source) {
    const tg_shape *shape = &source->layout.packing.shape;
    return tg_shape_product(shape, 1, shape->rank) * (int64_t)sizeof(float);
}

static int64_t piece_bytes(const tg_array *array, const tg_image_source *source) {
    if (!is_unpacked_by_rows(source)) return PIECE_BYTES;
    int64_t unit = tg_max(tg_unpacking_unit(&source->layout.packing) * row_bytes(source), 1);
    return tg_min(tg_round_up(PIECE_BYTES, unit), array_bytes(array));
}

/* A tensor is in memory only once, as it is stored, and is unpacked or joined a piece at a time. The room has
 * that piece, and then the tensor unless it can be read where it lies. */
static int64_t piece_room(const tg_array *array, const tg_image_source *source) {
    bool is_plain = !source->layout.is_packed && !tg_is_split(&source->layout.split);
    return is_plain ? 0 : tg_round_up(piece_bytes(array, source), TG_CACHE_LINE);
}

static int64_t stored_room(const tg_array *array, const tg_image_source *source) {
    const tg_device_copy *copy = copy_of(source);
    if (!copy) return source->variable ? array_bytes(array) : 0;
    return tg_device_copy_in_place(copy) ? 0 : source->stored_count * (int64_t)sizeof(float);
}

static tg_status find_stored(const tg_image *image, int32_t index, void *room, void **out_stored) {
    const tg_image_source *source = &image->sources.items[index];
    const tg_device_copy *copy = copy_of(source);
    *out_stored = copy               ? tg_device_copy_in_place(copy)
                  : source->variable ? NULL
                                     : (void *)image->arrays.items[index].data;
    if (*out_stored || !source->variable) return TG_OK;
    *out_stored = room;
    return copy ? tg_device_copy_read_stored(copy, room)
                : tg_variable_get(source->variable, image->model, source->weight, room);
}

static const void *plain_piece(const tg_image_source *source, const void *stored, int64_t first_byte,
                               int64_t bytes, void *room) {
    const tg_split_layout *split = &source->layout.split;
    if (tg_is_split(split))
        tg_split_join(split, stored, source->stored_count / split->parts, first_byte / (int64_t)sizeof(float),
                      bytes / (int64_t)sizeof(float), room);
    else if (source->layout.is_packed)
        tg_unpack_rows(&source->layout.packing, source->isa, stored, first_byte / row_bytes(source),
                       bytes / row_bytes(source), room);
    else
        return (const char *)stored + first_byte;
    return room;
}

typedef struct putting {
    tg_writing *writing;
    char *room;
} putting;

static tg_status put_tensor(void *context, int32_t index) {
    const putting *job = context;
    tg_writing *self = job->writing;
    const tg_array *array = &self->image.arrays.items[index];
    const tg_image_source *source = &self->image.sources.items[index];
    if (!source->is_own || self->bulk.error) return TG_OK;
    void *stored = NULL;
    TG_TRY(find_stored(&self->image, index, job->room + piece_room(array, source), &stored));
    if (tg_is_split(&source->layout.split))
        TG_TRY(tg_unpack_parts(&source->layout, source->isa, stored, source->stored_count));
    const int64_t offset = self->header_bytes + source->offset;
    const int64_t each = piece_bytes(array, source);
    uint32_t checksum = 0;
    for (int64_t done = 0; done < array_bytes(array) && !self->bulk.error; done += each) {
        int64_t count = tg_min(each, array_bytes(array) - done);
        const char *piece = plain_piece(source, stored, done, count, job->room);
        if (self->only_if_finite && source->must_be_finite &&
            !tg_all_finite_f32(piece, count / (int64_t)sizeof(float)))
            return tg_fail(TG_FAILED,
                           "'%s' is NaN or infinite after step %" PRId64
                           "; lower the learning rate, or clip the gradients",
                           array->name, self->image.steps);
        put(self, offset + done, piece, count, &checksum);
    }
    self->checksum ^= tg_checksum_share(checksum, self->file_bytes - offset - array_bytes(array));
    return TG_OK;
}

/* One tensor at a time, and if it can, in the memory that a step has for its gradients and activations. */
static tg_status put_own_tensors(tg_writing *self) {
    const tg_image *image = &self->image;
    int64_t largest = 0;
    for (int32_t i = 0; i < image->arrays.count; i++) {
        const tg_array *array = &image->arrays.items[i];
        tg_image_source *source = &image->sources.items[i];
        if (!source->is_own) continue;
        if (copy_of(source)) note_layout(source, copy_of(source));
        largest = tg_max(largest, piece_room(array, source) + stored_room(array, source));
    }
    const tg_executable *active = self->executor ? self->executor->active : NULL;
    char *idle = active ? tg_engine_idle_memory(active->engine, largest) : NULL;
    TG_SCOPED(release_pages) tg_pages own = {0};
    if (!idle) TG_TRY(reserve(&own, largest));
    TG_TRY(reserve(&self->block, TG_BULK_BLOCK_BYTES));
    self->bulk.block = self->block.memory;
    if (self->leads) {
        uint32_t checksum = 0;
        put(self, 0, self->header, self->header_bytes, &checksum);
        self->checksum ^= tg_checksum_share(checksum, self->file_bytes - self->header_bytes);
    }
    tg_array_list list = list_of(image);
    TG_TRY(tg_safetensors_visit(&list, put_tensor, &(putting){self, idle ? idle : own.memory}));
    tg_bulk_flush(&self->bulk);
    return self->bulk.error ? tg_file_fail(self->path, self->bulk.error) : TG_OK;
}

/* Nothing reads the pages again, so they need not push the training data out of the cache. */
static tg_status sync_own_tensors(tg_writing *self) {
    if (self->leads && !self->replacement.temporary[0]) return TG_OK;
    if (fdatasync(self->bulk.descriptor) != 0) return tg_file_fail(self->path, errno);
    posix_fadvise(self->bulk.descriptor, 0, 0, POSIX_FADV_DONTNEED);
    return TG_OK;
}

/* A failure is kept for the receipt. */
static void do_own_part(tg_writing *self, tg_status (*work)(tg_writing *self)) {
    if (self->bulk.descriptor < 0 || self->status != TG_OK) return;
    self->status = work(self);
    if (self->status != TG_OK) tg_message_add(&self->failure, "", "%s", tg_last_error());
}

/* Completing the file. */

static tg_status write_at(const tg_writing *self, int64_t offset, const void *bytes, size_t count) {
    errno = ENOSPC; /* if only a part is written */
    return pwrite(self->bulk.descriptor, bytes, count, offset) == (ssize_t)count
               ? TG_OK
               : tg_file_fail(self->path, errno);
}

static tg_status leave_receipt(const tg_writing *self) {
    receipt own = {.checksum = self->checksum, .status = (int32_t)self->status};
    snprintf(own.failure, sizeof own.failure, "%.*s", (int)sizeof own.failure - 1, self->failure.text);
    own.own_checksum = checksum_of(&own);
    return write_at(self, receipt_offset(self, self->place), &own, sizeof own);
}

/* A network file system shows another host's writes only to one who opens the file again. */
static bool read_receipt(const tg_writing *self, int32_t place, receipt *out) {
    int descriptor = open(self->replacement.temporary, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false;
    bool is_whole = pread(descriptor, out, sizeof *out, receipt_offset(self, place)) == (ssize_t)sizeof *out;
    close(descriptor);
    return is_whole && out->own_checksum == checksum_of(out);
}

/* The naps are counted, and not the clock, so that time for which the job is suspended is no waiting. */
static tg_status await_receipt(tg_writing *self, int32_t place) {
    receipt found;
    double hurried = 0;
    for (double waited = 0; !read_receipt(self, place, &found);) {
        if ((self->timeout > 0 && waited > self->timeout) || hurried > HURRIED_SECONDS ||
            access(self->replacement.temporary, F_OK) != 0)
            return tg_fail(
                TG_IO_ERROR,
                "rank %d has not written its part of %s; raise the timeout (--timeout) if so long a "
                "wait is normal",
                self->writers[place], self->path);
        double nap = fmin(fmax(waited / 8, SHORTEST_NAP_SECONDS), LONGEST_NAP_SECONDS);
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * nap)}, NULL);
        waited += nap;
        hurried += self->is_hurried ? nap : 0;
    }
    self->checksum ^= found.checksum;
    if (found.status == TG_OK) return TG_OK;
    return tg_fail((tg_status)found.status, "%.*s", (int)sizeof found.failure, found.failure);
}

static tg_status complete(tg_writing *self) {
    if (self->status != TG_OK) return tg_fail(self->status, "%s", self->failure.text);
    /* A pipe or a terminal has nothing to sync, so the result is not looked at. */
    if (self->synced_first >= 0) fdatasync(self->synced_first);
    for (int32_t place = 1; place < self->writer_count; place++) TG_TRY(await_receipt(self, place));
    if (self->replacement.temporary[0] && ftruncate(self->bulk.descriptor, self->file_bytes) != 0)
        return tg_file_fail(self->path, errno);
    char digits[TG_CHECKSUM_DIGITS + 1];
    snprintf(digits, sizeof digits, "%0*" PRIx32, TG_CHECKSUM_DIGITS, self->checksum);
    return self->image.has_checksum ? write_at(self, TG_CHECKSUM_OFFSET, digits, TG_CHECKSUM_DIGITS) : TG_OK;
}

/* The leader's file gets its name only if the status is TG_OK. */
static tg_status close_file(tg_writing *self, tg_status status) {
    if (self->replacement.file)
        status = tg_replacement_end(&self->replacement, self->path, status);
    else if (self->bulk.descriptor >= 0 && close(self->bulk.descriptor) != 0 && status == TG_OK)
        status = tg_file_fail(self->path, errno);
    self->bulk.descriptor = -1;
    return status;
}

static tg_status conclude(tg_writing *self) {
    if (self->bulk.descriptor < 0) return TG_OK;
    if (!self->leads || self->bulk.uses_cache) do_own_part(self, sync_own_tensors);
    return close_file(self, self->leads ? complete(self) : leave_receipt(self));
}

tg_status tg_writing_finish(tg_writing *writing) {
    if (writing->has_snapshot) do_own_part(writing, put_own_tensors);
    return conclude(writing);
}

/* The snapshot, which is a plain copy of this rank's tensors as they lie. */

static int64_t snapshot_bytes_of(const tg_image *image, int32_t index) {
    const tg_device_copy *copy = copy_of(&image->sources.items[index]);
    int64_t bytes =
        copy ? tg_device_copy_count(copy) * (int64_t)sizeof(float) : array_bytes(&image->arrays.items[index]);
    return tg_round_up(bytes, TG_CACHE_LINE);
}

static int64_t snapshot_bytes(const tg_image *image) {
    int64_t bytes = 0;
    for (int32_t i = 0; i < image->arrays.count; i++) bytes += snapshot_bytes_of(image, i);
    return bytes;
}

/* Twice its size leaves room to unpack any tensor, and for what training has still to take. */
static bool snapshot_fits(const tg_writing *self) {
    int64_t bytes = snapshot_bytes(&self->image);
    return !tg_executor_outgrows_host(self->executor) &&
           ((self->snapshot.memory && bytes <= self->snapshot.bytes) ||
            tg_memory_budget_check(2 * (double)bytes) == TG_OK);
}

/* After it the image needs neither the executor nor the model. */
static tg_status take_snapshot(tg_writing *self) {
    tg_image *image = &self->image;
    TG_TRY(reserve(&self->snapshot, snapshot_bytes(image)));
    void *memory = self->snapshot.memory;
    for (int32_t i = 0; i < image->arrays.count; i++) {
        tg_array *array = &image->arrays.items[i];
        tg_image_source *source = &image->sources.items[i];
        const tg_device_copy *copy = copy_of(source);
        if (copy) {
            note_layout(source, copy);
            TG_TRY(tg_device_copy_read_stored(copy, memory));
        } else if (source->variable) {
            TG_TRY(tg_variable_get(source->variable, image->model, source->weight, memory));
        } else if (array_bytes(array) > 0) {
            memcpy(memory, array->data, (size_t)array_bytes(array));
        }
        array->data = memory;
        memory = (char *)memory + snapshot_bytes_of(image, i);
        source->variable = NULL;
    }
    image->model = NULL;
    self->executor = NULL;
    self->has_snapshot = true;
    return TG_OK;
}

/* Agreeing on who writes what. */

static tg_status place_tensor(void *context, int32_t index) {
    tg_writing *self = context;
    self->image.sources.items[index].offset = self->file_bytes;
    self->file_bytes += array_bytes(&self->image.arrays.items[index]);
    return TG_OK;
}

/* The receipts' room is taken now, so that a full disk can still be told of. */
static tg_status make_file(tg_writing *self, int32_t saver_count) {
    tg_array_list list = list_of(&self->image);
    TG_TRY(tg_safetensors_make_header(&list, &self->header, &self->header_bytes));
    self->file_bytes += self->header_bytes;
    TG_TRY(tg_replacement_begin(self->path, &self->replacement));
    self->bulk.descriptor = fileno(self->replacement.file);
    if (saver_count == 1 || !self->replacement.temporary[0]) return TG_OK;
    TG_TEMPORARY receipt *blanks = TG_NEW(receipt, saver_count);
    if (!blanks) return TG_NO_MEMORY;
    TG_TRY(write_at(self, receipt_offset(self, 0), blanks, (size_t)saver_count * sizeof *blanks));
    return fdatasync(self->bulk.descriptor) == 0 ? TG_OK : tg_file_fail(self->path, errno);
}

static tg_status prepare(tg_writing *self, const tg_write_request *request, int32_t saver_count) {
    if (!(self->writers = TG_NEW(int32_t, saver_count))) return TG_NO_MEMORY;
    TG_TRY(request->describe(request->context, &self->image, self->leads));
    tg_array_list list = list_of(&self->image);
    TG_TRY(tg_safetensors_visit(&list, place_tensor, self));
    return self->leads ? make_file(self, saver_count) : TG_OK;
}

/* Only a tensor that lies over the ranks is sure to be the same for all. Any other is the leader's. */
static const tg_device_copy *shared_copy_of(const tg_image_source *source) {
    const tg_device_copy *copy = copy_of(source);
    return copy && copy->devices.mesh.ranks ? copy : NULL;
}

/* Of what assign_tensors depends on. It is never 0. */
static uint64_t hash_layout(const tg_image *image) {
    uint32_t hash = 0;
    for (int32_t i = 0; i < image->arrays.count; i++) {
        const tg_device_copy *copy = shared_copy_of(&image->sources.items[i]);
        const int64_t fields[] = {image->sources.items[i].offset, array_bytes(&image->arrays.items[i]),
                                  copy ? (int64_t)copy->number : 0};
        if (copy) hash = tg_crc32(hash, fields, sizeof fields);
    }
    return hash + 1;
}

static tg_status take_from_leader(tg_ranks *ranks, int32_t leader, tg_status status, int64_t *value) {
    TG_TRY(tg_ranks_vote_among_savers(ranks, status, (uint64_t)*value));
    *value = (int64_t)ranks->votes[leader].value;
    return TG_OK;
}

/* A rank that does not see the leader's file, as on a disk of its own, only serves. */
static tg_status find_writers(tg_writing *self, tg_ranks *ranks, int32_t leader, tg_status status) {
    int64_t identity = self->replacement.identity;
    TG_TRY(take_from_leader(ranks, leader, status, &identity));
    TG_TRY(take_from_leader(ranks, leader, TG_OK, &self->header_bytes));
    TG_TRY(take_from_leader(ranks, leader, TG_OK, &self->file_bytes));
    if (!self->leads && self->path) self->bulk.descriptor = tg_replacement_join(self->path, identity);
    TG_TRY(
        tg_ranks_vote_among_savers(ranks, TG_OK, self->bulk.descriptor < 0 ? 0 : hash_layout(&self->image)));
    self->place = -1;
    self->writer_count = 0;
    for (int32_t rank = leader; rank < ranks->count; rank++) {
        const tg_vote *vote = &ranks->votes[rank];
        if (vote->urgency != TG_WRITING || vote->value != ranks->votes[leader].value) continue;
        if (rank == ranks->rank) self->place = self->writer_count;
        self->writers[self->writer_count++] = rank;
    }
    return self->place < 0 ? close_file(self, TG_OK) : TG_OK;
}

/* Each tensor goes to the writer that has the fewest bytes so far, among those that hold its device if any
 * do.
 */
static tg_status assign_tensors(tg_writing *self) {
    TG_TEMPORARY int64_t *loads = TG_NEW(int64_t, self->writer_count);
    if (!loads) return TG_NO_MEMORY;
    for (int32_t i = 0; i < self->image.arrays.count; i++) {
        const tg_device_copy *copy = shared_copy_of(&self->image.sources.items[i]);
        int32_t chosen = 0;
        bool is_held = false;
        for (int32_t place = 0; copy && place < self->writer_count; place++) {
            tg_span devices = tg_mesh_of_rank(&copy->devices.mesh, self->writers[place]).devices;
            bool holds = tg_span_has(devices, copy->layout.device);
            if (holds < is_held || (holds == is_held && loads[place] >= loads[chosen])) continue;
            chosen = place;
            is_held = holds;
        }
        loads[chosen] += array_bytes(&self->image.arrays.items[i]);
        self->image.sources.items[i].is_own = chosen == self->place;
    }
    return TG_OK;
}

/* Gives all the savers the first one's failure, and clears the flag on all unless it is set on all. */
static tg_status agree(tg_ranks *ranks, tg_status status, bool *flag) {
    if (!ranks) return status;
    TG_TRY(tg_ranks_vote_among_savers(ranks, status, *flag));
    for (int32_t rank = 0; rank < ranks->count; rank++)
        *flag &= ranks->votes[rank].urgency != TG_WRITING || ranks->votes[rank].value;
    return TG_OK;
}

static tg_status start(tg_writing *self, const tg_write_request *request, tg_ranks *ranks, bool *goes_on) {
    int32_t leader = 0;
    int32_t saver_count = ranks ? 0 : 1;
    if (ranks)
        TG_TRY(tg_ranks_begin_saving(ranks, request->waits_for_all ? INFINITY : TG_SAVING_PATIENCE, 0));
    for (int32_t rank = ranks ? ranks->count - 1 : -1; rank >= 0; rank--)
        if (ranks->votes[rank].urgency == TG_SAVING) leader = rank, saver_count++;
    self->leads = leader == tg_ranks_rank(ranks);
    tg_status status = prepare(self, request, saver_count);
    TG_TRY(ranks ? find_writers(self, ranks, leader, status) : status);
    status = assign_tensors(self);
    bool takes_snapshot = request->may_go_on && snapshot_fits(self);
    *goes_on = ranks ? request->may_go_on : takes_snapshot;
    TG_TRY(agree(ranks, status, goes_on));
    if (takes_snapshot) return take_snapshot(self);
    /* The cache is not the process's memory, and the system slows a writer down before it runs out. */
    self->bulk.uses_cache = *goes_on;
    /* A failure is told in a vote while there is one, since a rank that cannot write may be unable to leave a
     * receipt too. Those that have written their part go on serving the others in the first. */
    TG_TRY(agree(ranks, self->bulk.descriptor < 0 ? TG_OK : put_own_tensors(self), goes_on));
    if (*goes_on) return TG_OK;
    TG_TRY(agree(ranks, self->leads ? TG_OK : conclude(self), goes_on));
    return agree(ranks, self->leads ? conclude(self) : TG_OK, goes_on);
}

static void forget_file(tg_writing *self) {
    tg_free(self->header);
    tg_free(self->writers);
}

tg_status tg_writing_start(tg_writing *writing, const tg_write_request *request, bool *out_goes_on) {
    tg_ranks *ranks = request->executor->state.devices.mesh.ranks;
    TG_RANKS_LOCKED(ranks);
    forget_file(writing);
    *writing = (tg_writing){writing->image,
                            writing->snapshot,
                            writing->block,
                            request->path,
                            request->executor,
                            .only_if_finite = request->only_if_finite,
                            .writer_count = 1,
                            .synced_first = request->syncs ? request->synced_first : -1,
                            .timeout = ranks ? ranks->timeout : 0,
                            .bulk.descriptor = -1};
    tg_status status = start(writing, request, ranks, out_goes_on);
    if (status == TG_OK) return TG_OK;
    *out_goes_on = false;
    return close_file(writing, status);
}

void tg_writing_release(tg_writing *writing) {
    forget_file(writing);
    tg_image_release(&writing->image);
    release_pages(&writing->snapshot);
    release_pages(&writing->block);
}

tg_status tg_write_image(const tg_write_request *request) {
    tg_writing writing = {0};
    bool goes_on = false;
    tg_status status = tg_writing_start(&writing, request, &goes_on);
    tg_writing_release(&writing);
    return status;
}
