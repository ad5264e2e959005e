/* Opening a checkpoint, and making sure that it is whole. */
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "comm/ranks.h"
#include "io/tensors/arrays.h"
#include "runtime/checkpoint/file.h"

enum { KEPT_BYTES = 16 << 20 };
static const char opening[] = "the opening of a checkpoint";

/* What follows `prefix` in the text; NULL if the text is NULL or starts otherwise. */
static const char *after(const char *text, const char *prefix) {
    return text && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* A slot has the key of its weight, so that neither is found by putting its name together. */
static uint64_t key_of(const char *name) {
    const char *slot = after(name, TG_CHECKPOINT_PREFIX);
    const char *slash = slot ? strchr(slot, '/') : NULL;
    return tg_hash_text(slash ? slash + 1 : name);
}

static tg_status index_names(tg_checkpoint *checkpoint) {
    for (int32_t i = 0; i < checkpoint->contents.entries.count; i++)
        TG_TRY(tg_hash_index_add(&checkpoint->names, key_of(checkpoint->contents.entries.items[i].array.name),
                                 i));
    return TG_OK;
}

const tg_array *tg_checkpoint_find(const tg_checkpoint *checkpoint, const char *slot, const char *name) {
    if (!checkpoint || !name) return NULL;
    uint64_t key = slot ? tg_hash_text(name) : key_of(name);
    for (int32_t cursor = 0, i; (i = tg_hash_index_next(&checkpoint->names, key, &cursor)) >= 0;) {
        const tg_array *array = &checkpoint->contents.entries.items[i].array;
        const char *rest =
            slot ? after(after(after(array->name, TG_CHECKPOINT_PREFIX), slot), "/") : array->name;
        if (rest && strcmp(rest, name) == 0) return array;
    }
    return NULL;
}

const tg_array *tg_checkpoint_weight(const tg_checkpoint *checkpoint, const char *name) {
    return name && !tg_is_checkpoint_name(name) ? tg_checkpoint_find(checkpoint, NULL, name) : NULL;
}

const tg_array *tg_checkpoint_slot(const tg_checkpoint *checkpoint, const char *weight, const char *slot) {
    return slot ? tg_checkpoint_find(checkpoint, slot, weight) : NULL;
}

const tg_array *tg_checkpoint_attachment(const tg_checkpoint *checkpoint, const char *name) {
    return tg_checkpoint_find(checkpoint, TG_ATTACHMENT, name);
}

/* Version 1 has Adam's two slots at most, and one count of updates for all the weights that have any. */
static tg_status migrate_from_1(tg_checkpoint *checkpoint) {
    json_t *parameters = json_object();
    for (int32_t i = 0; i < checkpoint->contents.entries.count; i++) {
        const char *name = checkpoint->contents.entries.items[i].array.name;
        if (tg_is_checkpoint_name(name)) continue;
        int32_t count = 0;
        while (tg_adam_slots[count] && tg_checkpoint_find(checkpoint, tg_adam_slots[count], name)) count++;
        if (count)
            parameters =
                tg_json_with(parameters, name,
                             json_pack("{sIso}", "steps", (json_int_t)checkpoint->record.progress.updates,
                                       "slots", tg_json_texts(tg_adam_slots, count)));
    }
    return json_object_set_new(checkpoint->root, "parameters", parameters) == 0 ? TG_OK : tg_fail_no_memory();
}

const char *tg_checkpoint_metadata(const tg_checkpoint *checkpoint, const char *key) {
    return checkpoint && key ? tg_contents_metadata(&checkpoint->contents, key) : NULL;
}

/* The share of one of `count` slices. The file may be larger than a rank's memory, so it keeps only a piece
 * at a time. */
static uint32_t sum_slice(const tg_contents *contents, const tg_source *source, int32_t index,
                          int32_t count) {
    const int64_t rest = TG_CHECKSUM_OFFSET + TG_CHECKSUM_DIGITS;
    const int64_t each = tg_ceil_div(source->size - rest, count);
    const int64_t end = tg_min(rest + (index + 1) * each, source->size);
    uint32_t checksum = 0;
    if (index == 0)
        checksum =
            tg_crc32(tg_crc32(0, source->mapped, TG_CHECKSUM_OFFSET), TG_CHECKSUM_ZEROS, TG_CHECKSUM_DIGITS);
    for (int64_t done = rest + index * each; done < end; done += KEPT_BYTES) {
        checksum = tg_crc32(checksum, source->mapped + done, tg_min(KEPT_BYTES, end - done));
        tg_contents_drop_pages(contents);
    }
    return tg_checksum_share(checksum, source->size - end);
}

static tg_status refuse_damaged(void) {
    return tg_fail(
        TG_INVALID,
        "it is damaged: its checksum does not match; restore a copy, or remove it to start afresh");
}

/* Tells the ranks that see one and the same file from those that have copies of it. */
static uint32_t identify_file(const char *path, const tg_source *source) {
    struct stat about = {0};
    stat(path, &about);
    const int64_t fields[] = {(int64_t)about.st_ino, about.st_ctim.tv_sec, about.st_ctim.tv_nsec,
                              source->size};
    uint32_t checksum = tg_crc32(0, source->mapped + TG_CHECKSUM_OFFSET, TG_CHECKSUM_DIGITS);
    return tg_crc32(checksum, fields, sizeof fields);
}

/* The ranks that see one file each sum a slice of it. `status` is that of reading the header. */
static tg_status verify(tg_ranks *ranks, const tg_checkpoint *checkpoint, const tg_source *source,
                        tg_status status) {
    uint64_t file = ranks && status == TG_OK ? identify_file(checkpoint->path, source) : 0;
    TG_TRY(ranks ? tg_ranks_vote(ranks, opening, status, file) : status);
    int32_t index = 0;
    int32_t count = ranks ? 0 : 1;
    for (int32_t rank = 0; ranks && rank < ranks->count; rank++) {
        count += ranks->votes[rank].value == file;
        index += ranks->votes[rank].value == file && rank < ranks->rank;
    }
    uint32_t checksum = sum_slice(&checkpoint->contents, source, index, (int32_t)tg_max(count, 1));
    if (ranks) TG_TRY(tg_ranks_vote(ranks, "the checksum of a checkpoint", TG_OK, file << 32 | checksum));
    for (int32_t rank = 0; ranks && rank < ranks->count; rank++)
        if (rank != ranks->rank && ranks->votes[rank].value >> 32 == file)
            checksum ^= (uint32_t)ranks->votes[rank].value;
    char digits[TG_CHECKSUM_DIGITS + 1];
    snprintf(digits, sizeof digits, "%0*" PRIx32, TG_CHECKSUM_DIGITS, checksum);
    bool matches = memcmp(digits, source->mapped + TG_CHECKSUM_OFFSET, TG_CHECKSUM_DIGITS) == 0;
    return tg_ranks_agree(ranks, matches ? TG_OK : refuse_damaged(), NULL);
}

/* The version comes first, since a later one may have another checksum. */
static tg_status read_header(tg_checkpoint *checkpoint, tg_source *source) {
    if (!source->mapped || !tg_safetensors_matches(source))
        return tg_fail(TG_INVALID,
                       "it is damaged, or is not a checkpoint: it does not start as a safetensors file");
    TG_TRY(tg_safetensors_read(source, &checkpoint->contents));
    TG_TRY(index_names(checkpoint));
    const char *version = tg_checkpoint_metadata(checkpoint, TG_KEY_VERSION);
    const char *record = tg_checkpoint_metadata(checkpoint, TG_KEY_RECORD);
    checkpoint->is_first_version = version && strcmp(version, "1") == 0;
    if (version && !checkpoint->is_first_version && strcmp(version, TG_CHECKPOINT_VERSION) != 0)
        return tg_fail(
            TG_UNSUPPORTED,
            "it has format version %.20s, and this Tegula reads versions up to " TG_CHECKPOINT_VERSION
            "; use the Tegula that wrote it",
            version);
    if (!version && !record)
        return tg_fail(TG_INVALID,
                       "it holds arrays, but is not a checkpoint; load weights with --load or tg_model_load");
    return version && record && source->size >= TG_CHECKSUM_OFFSET + TG_CHECKSUM_DIGITS ? TG_OK
                                                                                        : refuse_damaged();
}

static tg_status read_record(tg_checkpoint *checkpoint) {
    const char *record = tg_checkpoint_metadata(checkpoint, TG_KEY_RECORD);
    json_error_t error;
    if (!(checkpoint->root = json_loads(record, 0, &error)))
        return tg_fail(TG_INVALID, "its record is not valid: %s", error.text);
    TG_TRY(tg_record_read(checkpoint->root, &checkpoint->contents.heap, &checkpoint->record));
    return checkpoint->is_first_version ? migrate_from_1(checkpoint) : TG_OK;
}

static tg_status read_file(tg_ranks *ranks, tg_checkpoint *checkpoint, const char *path) {
    if (!checkpoint || !(checkpoint->path = tg_heap_format(&checkpoint->contents.heap, "%s", path))) {
        if (ranks) tg_ranks_vote(ranks, opening, TG_NO_MEMORY, 0);
        return TG_NO_MEMORY;
    }
    tg_source source;
    tg_status status = tg_source_open(path, &checkpoint->contents, &source);
    if (status == TG_OK) status = read_header(checkpoint, &source);
    status = verify(ranks, checkpoint, &source, status);
    tg_source_close(&source);
    return status == TG_OK ? read_record(checkpoint) : status;
}

tg_status tg_checkpoint_open(const char *path, tg_checkpoint **out_checkpoint) {
    return tg_checkpoint_open_shared(NULL, path, out_checkpoint);
}

tg_status tg_checkpoint_open_shared(tg_ranks *ranks, const char *path, tg_checkpoint **out_checkpoint) {
    TG_REQUIRE(path);
    TG_REQUIRE(out_checkpoint);
    *out_checkpoint = NULL;
    tg_checkpoint *checkpoint = TG_NEW(tg_checkpoint, 1);
    tg_status status = read_file(ranks, checkpoint, path);
    if (status == TG_OK)
        *out_checkpoint = checkpoint;
    else
        tg_checkpoint_close(checkpoint);
    return tg_explain(status, "checkpoint %s", path);
}

void tg_checkpoint_close(tg_checkpoint *checkpoint) {
    if (!checkpoint) return;
    json_decref(checkpoint->root);
    tg_contents_release(&checkpoint->contents);
    tg_hash_index_release(&checkpoint->names);
    tg_free(checkpoint);
}

const tg_options *tg_checkpoint_options(const tg_checkpoint *checkpoint) {
    return checkpoint ? &checkpoint->record.options : NULL;
}

const char *tg_checkpoint_note(const tg_checkpoint *checkpoint) {
    const char *note = tg_checkpoint_metadata(checkpoint, TG_KEY_NOTE);
    return note ? note : "";
}
