/* Reading data in any format. */
#include <string.h>

#include "cell.h"

static tg_status add(const cell *self, tg_dataset *data) {
    tg_table_options table;
    tg_table_options_init(&table);
    if (strstr(self->path, "tokens.bin"))
        return tg_dataset_add_tokens(data, &self->path, 1, TG_TOKENS_U16, TOKEN_CONTEXT);
    if (tg_path_names_shards(self->path)) return tg_dataset_add_shards(data, "x", self->path, NULL, NULL);
    return tg_dataset_add_file_or_table(data, "x", self->path, &table);
}

/* With the CPU's widest vectors, as the peer's `max` has. */
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static uint32_t
or_of_words(const char *bytes, size_t count) {
    uint32_t bits = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, bytes + i * sizeof word, sizeof word);
        bits |= word;
    }
    return bits;
}

/* Mapping a file reads none of it, so every element is looked at. */
static tg_status read_all(cell *self) {
    tg_dataset *data = NULL;
    TG_TRY(tg_dataset_create(&data));
    tg_status status = add(self, data);
    tg_array shard;
    for (int32_t index = 0; status == TG_OK && tg_dataset_shard(data, "x", index, &shard); index++) {
        size_t words = (size_t)tg_shape_count(&shard.shape) * tg_dtype_bytes(shard.type) / sizeof(uint32_t);
        self->bits_read |= or_of_words(shard.data, words);
    }
    tg_dataset_destroy(data);
    return status;
}

const feature DATA_FEATURES[] = {{"read", .run = read_all}, {0}};
