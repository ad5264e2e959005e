/* The stored form of a tree: a safetensors file. docs/layers.md describes it. */
#ifndef TG_FRONTEND_LAYERS_STORED_H
#define TG_FRONTEND_LAYERS_STORED_H

#include "frontend/layers/tree.h"

#define TG_STORED_FORMAT "tegula layers"
/* In version 2 a description may be the index of an earlier layer that has the same. Most of a deep tree's
 * are, and JSON takes longer than all the rest. A tree with no such layer is stored as version 1. */
#define TG_STORED_FIRST_VERSION "1"
#define TG_STORED_VERSION "2"

/* The keys of a layer's parts in the description. Gradients are not stored, and have none. */
extern const char *const tg_stored_parts[TG_LAYER_PART_COUNT];
/* An attribute's value in the description is the word for its kind. */
extern const char *const tg_stored_kinds[TG_ATTRIBUTE_POINTER];

/* The arrays are named "LAYER.PART.NAME", and come in the order of the description. */
#define TG_STORED_ARRAY_NAME "%d.%s.%s"
#define TG_STORED_SHIM_NAME "%d.shims.%d"

/* A CRC-32 runs over the description, and then over each array in turn. */
typedef struct tg_stored_checksum {
    uint32_t value;
    char text[16];
} tg_stored_checksum;
tg_stored_checksum tg_stored_checksum_begin(const char *description);
void tg_stored_checksum_add(tg_stored_checksum *checksum, const tg_array *array);

/* Whether a reference is stored. Those that are point back in post-order, so they cannot form a cycle. */
static inline bool tg_stored_ref_is_valid(const tg_tree *tree, int32_t holder, int64_t target) {
    return target >= 0 && target < tree->nodes.count &&
           tree->nodes.items[target].finished <= tree->nodes.items[holder].finished;
}

#endif
