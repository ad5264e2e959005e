/* The checkpoint file: safetensors, with a version and a checksum of every byte in its metadata. */
#ifndef TG_RUNTIME_CHECKPOINT_FILE_H
#define TG_RUNTIME_CHECKPOINT_FILE_H

#include <zlib.h>

#include "base/checksum.h"
#include "base/hash_index.h"
#include "io/tensors/contents.h"
#include "runtime/executor/record.h"

#include "tegula/checkpoint.h"

#define TG_CHECKPOINT_VERSION "2"
#define TG_KEY_VERSION "format_version"
#define TG_KEY_RECORD "run"
#define TG_KEY_NOTE "note"

/* The checksum is that of the file with these zeros in its place. It is the first thing in the header. */
#define TG_KEY_CHECKSUM "checksum"
#define TG_CHECKSUM_METHOD "crc32:"
#define TG_CHECKSUM_ZEROS "00000000"
#define TG_HEADER_START "{\"__metadata__\":{\"" TG_KEY_CHECKSUM "\":\"" TG_CHECKSUM_METHOD
enum { TG_CHECKSUM_OFFSET = sizeof(int64_t) + sizeof TG_HEADER_START - 1, TG_CHECKSUM_DIGITS = 8 };

/* A CRC is linear, so the file's is the exclusive or of its parts' shares. */
static inline uint32_t tg_checksum_share(uint32_t of_part, int64_t bytes_after) {
    return (uint32_t)crc32_combine64(of_part, 0, bytes_after);
}

/* A weight's slot is the tensor "tegula/SLOT/WEIGHT". The record's "parameters" gives each trained weight's
 * "slots" and "steps". */
#define TG_SLOT_NAME_FORMAT TG_CHECKPOINT_PREFIX "%s/%s"
#define TG_ATTACHMENT "attachment"

/* Where the elements of one tensor come from: the variable, or without one its array's own data. */
typedef struct tg_image_source {
    const tg_variable *variable;
    const tg_weight *weight; /* if the variable is its own */
    bool must_be_finite;
    bool is_own;    /* this process writes it */
    int64_t offset; /* in the file, after the header */
    /* Of the elements as they are stored, if those are a device's. */
    tg_store_layout layout;
    int64_t stored_count;
    tg_isa isa;
} tg_image_source;

/* What a file will hold. It starts as {0}. */
typedef struct tg_image {
    const tg_model *model;
    int64_t steps;
    bool has_slots, has_checksum;
    TG_LIST(tg_array) arrays;
    TG_LIST(tg_image_source) sources; /* by array */
    TG_LIST(tg_metadata) metadata;
    tg_heap heap;
} tg_image;

/* Lists the executor's state. No element is read yet. */
tg_status tg_image_describe(tg_image *image, tg_executor *executor, const char *note, bool leads);
/* For a file of the weights alone. */
tg_status tg_image_describe_weights(tg_image *image, const tg_model *model);
/* Adds a tensor, named as a slot would be if `slot` is not NULL. The elements must last until the image is
 * written. */
tg_status tg_image_add(tg_image *image, const char *slot, const tg_array *array);
void tg_image_release(tg_image *image);
/* TG_INVALID unless a checkpoint could be written there. */
tg_status tg_checkpoint_check_path(const char *path);

struct tg_checkpoint {
    bool is_first_version;
    const char *path;
    tg_contents contents;
    tg_hash_index names; /* of its entries */
    json_t *root;
    tg_record record;
};

/* The tensor of that name, or with a slot that of the weight's slot; or NULL. */
const tg_array *tg_checkpoint_find(const tg_checkpoint *checkpoint, const char *slot, const char *name);

/* The two halves of tg_checkpoint_restore, for an executor that is made between them. */
tg_status tg_checkpoint_restore_model(const tg_checkpoint *checkpoint, tg_model *model);
tg_status tg_checkpoint_restore_run(const tg_checkpoint *checkpoint, tg_executor *executor);

#endif
