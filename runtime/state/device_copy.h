/* A variable's copy on one device of each replica, and moving its elements. Every program whose store has
 * that layout on the same devices binds to it, whichever executor it belongs to.
 *
 * One lock guards all the lists of copies, and their filling. A step whose copies are fresh does not take it.
 */
#ifndef TG_RUNTIME_STATE_DEVICE_COPY_H
#define TG_RUNTIME_STATE_DEVICE_COPY_H

#include "compiler/compile.h"
#include "runtime/state/pages.h"
#include "runtime/state/site.h"

/* What two executors must have alike to share memory. */
typedef struct tg_devices {
    tg_mesh mesh;
    bool is_isolated;
    int32_t tile_count, panel_width;
    tg_isa isa;
} tg_devices;

/* The memory of the copies that were made together. It is freed with the last of them. */
typedef struct tg_copy_memory {
    int32_t references;
    char *pages; /* or else, for offloaded copies: */
    tg_large_memory *large_memory;
    int64_t bytes;
} tg_copy_memory;

typedef struct tg_device_copy {
    tg_variable *variable;
    _Atomic int64_t version;         /* 0 until it is filled */
    _Atomic int64_t rounded_version; /* the last that it was given in more digits than it holds */
    int32_t references;              /* the bindings' */
    bool is_for_training;
    /* Each replica has only its own shard up to date, until the ranks gather them. It is alike on all ranks,
     * so it changes only in what they do together, under their lock. */
    bool is_scattered;
    bool is_counted; /* while the copies of several programs are added up */
    tg_devices devices;
    tg_store_layout layout;
    tg_tensor tensor;
    int64_t tile_bytes; /* on its fullest tile */
    tg_copy_memory *memory;
    /* Of this rank's first pipeline. The others follow; NULL if the device is another rank's. */
    char *elements;
    int64_t large_offset; /* in place of that, if it is offloaded */
    int64_t replica_bytes;
    uint64_t number; /* by which other ranks ask for it, or 0 */
    struct tg_device_copy *next_shared;
    int64_t offsets[]; /* by arena, and then as many zeros */
} tg_device_copy;

void tg_copies_lock(void);
void tg_copies_unlock(void);

/* One with no memory yet, which is not in the variable's list. It retains the variable. NULL when memory runs
 * out. */
tg_device_copy *tg_device_copy_new(tg_variable *variable, const tg_devices *devices,
                                   const tg_store_layout *layout, const tg_program *program, int32_t tensor);
/* Under the lock. It leaves the list, and if it had the only fresh elements the host's become the newest.
 * Over ranks its memory stays until their next vote, since another may yet ask for it. */
void tg_device_copy_free(tg_device_copy *copy);
tg_site tg_device_copy_site(const tg_device_copy *copy, int32_t pipeline);

/* After copying through its site: whether its large memory has failed. */
static inline tg_status tg_device_copy_check(const tg_device_copy *copy) {
    return tg_large_memory_check(copy->memory ? copy->memory->large_memory : NULL);
}

static inline bool tg_device_copy_is_fresh(const tg_device_copy *copy) {
    return atomic_load_explicit(&copy->version, memory_order_acquire) == copy->variable->version;
}

static inline bool tg_device_copy_is_rounded(const tg_device_copy *copy) {
    return copy->rounded_version == copy->version;
}

/* A fresh copy other than `except`, or NULL; one that is rounded only if all are. All ranks find the same
 * one. */
tg_device_copy *tg_variable_fresh_copy(const tg_variable *variable, const tg_device_copy *except);

/* The copy to read the variable from; NULL for the host's. A weight that training has not changed, such as a
 * frozen one, keeps there the digits that a narrow copy lacks. */
const tg_device_copy *tg_variable_best_copy(const tg_variable *variable);

/* Both take the elements in the variable's own shape. A reader that does not want
 * the elements gives NULL. Writing makes the copy fresh; NULL writes zeros. */
tg_status tg_device_copy_read(const tg_device_copy *copy, float *out_elements);
tg_status tg_device_copy_write(tg_device_copy *copy, const float *elements);
/* Whether it has these bits. It must not lie over ranks. */
tg_status tg_device_copy_compare(const tg_device_copy *copy, const float *elements, bool *out_is_same);

/* Reading in two parts: a plain copy of the elements as they lie, by member and then by shard, and later
 * their unpacking and joining. */
int64_t tg_device_copy_count(const tg_device_copy *copy);
/* Where one device's piece starts among them. */
int64_t tg_device_copy_position(const tg_device_copy *copy, int32_t replica, int32_t member);
tg_status tg_device_copy_read_stored(const tg_device_copy *copy, float *out_stored);
/* The stored elements where they lie, if this process has them all in one dense run of f32; or NULL. */
float *tg_device_copy_in_place(const tg_device_copy *copy);
/* Unpacking a copy that is not split, some indices of its first axis at a time. The first of them must be a
 * multiple of the unit. */
int64_t tg_unpacking_unit(const tg_packing *packing);
void tg_unpack_rows(const tg_packing *packing, tg_isa isa, const float *stored, int64_t first, int64_t count,
                    float *out_rows);
/* Unpacks each part of a split copy where it lies, for tg_split_join. `count` is that of the stored elements.
 */
tg_status tg_unpack_parts(const tg_store_layout *layout, tg_isa isa, float *stored, int64_t count);

/* Under the lock, for a copy that lies over ranks. Each binding gives it a new number, which all ranks have
 * alike since they bind between the same two votes. */
void tg_ranks_number(tg_device_copy *copy, int32_t binding);
/* On all ranks together, for a scattered copy. */
tg_status tg_device_copy_gather(tg_device_copy *copy);
void tg_ranks_retire(tg_device_copy *copy);

#endif
