/* Flat files of token ids, as a language model's rows. The windows of a file follow each other, so they are a
 * dense array where they lie, and their labels are the same array one token further on. */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "base/number.h"
#include "base/shape.h"
#include "base/size.h"
#include "io/datasets/dataset.h"
#include "io/datasets/shards.h"

/* The files of llm.c start with 256 words: a number that tells the type, a version, and the count of tokens.
 */
enum { LLMC_HEADER_BYTES = 1024, LLMC_U16 = 20240520, LLMC_U32 = 20240801 };
enum { SAMPLE_BYTES = 8192, FEWEST_TELLING_BYTES = 128, LARGEST_HIGH_HALF = 15 };

static tg_status check_stated(tg_dtype own, tg_token_type stated) {
    tg_dtype type = stated == TG_TOKENS_U32 ? TG_U32 : TG_U16;
    if (stated == TG_TOKENS_AUTO || tg_dtype_bytes(own) == tg_dtype_bytes(type)) return TG_OK;
    return tg_fail(TG_INVALID, "its header says that its tokens are %s, not %s; leave --token-type out",
                   tg_dtype_name(own), tg_dtype_name(type));
}

static tg_status check_whole(int64_t stated_count, int64_t count) {
    if (count >= stated_count) return TG_OK;
    return tg_fail(TG_INVALID,
                   "it is cut off: its header gives %" PRId64 " tokens, and it holds %" PRId64
                   "; copy or download it again",
                   stated_count, count);
}

/* Read as u16, either would be tokens that a large vocabulary has, and nothing would show the mistake. */
static tg_status check_guess(const uint8_t *bytes, int64_t size) {
    int64_t count = tg_min(size, SAMPLE_BYTES);
    if (count < FEWEST_TELLING_BYTES) return TG_OK;
    int64_t letters = 0;
    int64_t most[2] = {0};
    for (int64_t i = 0; i < count; i++) letters += bytes[i] >= ' ' || isspace(bytes[i]);
    for (int64_t i = 0; i < count / 2; i++)
        most[i % 2] = tg_max(most[i % 2], tg_load_integer(bytes, TG_U16, i));
    if (letters == count)
        return tg_fail(TG_INVALID,
                       "it is text, not token ids; tokenise it, and save the ids with numpy.save");
    if (most[0] > 0 && (most[1] == 0 || (most[1] <= LARGEST_HIGH_HALF && most[0] > UINT8_MAX)))
        return tg_fail(TG_INVALID,
                       "its tokens seem to be wider than u16; give --token-type u32 or u16, or save "
                       "them with numpy.save, which records their type");
    return TG_OK;
}

static tg_status read_raw(tg_source *source, tg_token_type stated, tg_contents *contents) {
    if (source->head_bytes == 0) return tg_fail(TG_INVALID, "it is empty");
    if (!source->mapped || tg_npz_matches(source))
        return tg_fail(TG_INVALID, "tokens must be a .npy file or a plain file of raw ids; unpack it");
    tg_array array = {.type = stated == TG_TOKENS_U32 ? TG_U32 : TG_U16, .data = (void *)source->mapped};
    int64_t bytes = source->size;
    int64_t magic = bytes >= LLMC_HEADER_BYTES ? tg_load_integer(source->mapped, TG_U32, 0) : 0;
    if (magic == LLMC_U16 || magic == LLMC_U32) {
        array = (tg_array){.type = magic == LLMC_U16 ? TG_U16 : TG_U32,
                           .data = (char *)array.data + LLMC_HEADER_BYTES};
        bytes -= LLMC_HEADER_BYTES;
        TG_TRY(check_stated(array.type, stated));
        TG_TRY(check_whole(tg_load_integer(source->mapped, TG_U32, 2),
                           bytes / (int64_t)tg_dtype_bytes(array.type)));
    } else if (stated == TG_TOKENS_AUTO) {
        TG_TRY(check_guess(source->mapped, bytes));
    }
    int64_t width = (int64_t)tg_dtype_bytes(array.type);
    if (bytes % width)
        return tg_fail(TG_INVALID,
                       "its %" PRId64
                       " bytes are not a whole number of %s tokens; check --token-type, and that "
                       "the file is complete",
                       bytes, tg_dtype_name(array.type));
    array.shape = TG_SHAPE(bytes / width);
    TG_TRY(tg_contents_check_shape(&array.shape));
    return tg_contents_add(contents, &array);
}

static tg_status read_npy(tg_source *source, tg_token_type stated, tg_contents *contents) {
    TG_TRY(tg_npy_read(source, contents));
    const tg_array *array = &contents->entries.items[0].array;
    if (tg_dtype_is_float(array->type) || tg_shape_squeezed(&array->shape, 0).rank > 1)
        return tg_fail(
            TG_INVALID,
            "it holds %s %s, where tokens are one flat array of integers; save them so, or give rows "
            "with --data",
            tg_dtype_name(array->type), tg_shape_text(&array->shape).text);
    return check_stated(array->type, stated);
}

static tg_status read_windows(tg_contents *contents, tg_token_type stated, int64_t context) {
    tg_source source;
    tg_status status = tg_source_open(contents->origin, contents, &source);
    if (status == TG_OK) status = (tg_npy_matches(&source) ? read_npy : read_raw)(&source, stated, contents);
    tg_source_close(&source);
    TG_TRY(tg_explain(status, "%s", contents->origin));
    tg_array *inputs = &contents->entries.items[0].array;
    inputs->name = "x";
    inputs->shape = TG_SHAPE(tg_max(tg_shape_count(&inputs->shape) - 1, 0) / context, context);
    tg_dataset_entry labels = contents->entries.items[0];
    labels.array.name = "y";
    if (inputs->shape.size[0] > 0) labels.array.data = (char *)inputs->data + tg_dtype_bytes(inputs->type);
    return TG_PUSH(contents->entries, labels);
}

static tg_status read_tokens(const char *const *paths, int32_t count, tg_token_type type, int64_t context,
                             tg_contents *whole) {
    TG_SCOPED(tg_shard_list_release) tg_shard_list list = {0};
    for (int32_t i = 0; i < count; i++) {
        TG_REQUIRE(paths[i]);
        TG_TRY(tg_shard_list_add(&list, paths[i]));
    }
    const char *origin =
        tg_heap_format(&list.heap, "%s%s", paths[0], count > 1 ? " and the other tokens" : "");
    TG_TRY(origin ? tg_shards_begin(&list, origin, whole) : TG_NO_MEMORY);
    for (int32_t i = 0; i < whole->part_count; i++) TG_TRY(read_windows(&whole->parts[i], type, context));
    TG_TRY(tg_shards_join(whole));
    const tg_array *inputs = &whole->entries.items[0].array;
    if (inputs->shape.size[0] == 0)
        return tg_fail(TG_INVALID,
                       "%s: a window of %" PRId64 " tokens and their labels needs a file of at least %" PRId64
                       "; join the files, or use a shorter context",
                       origin, context, context + 1);
    tg_log(TG_LOG_NOTICE, "%s: %" PRId64 " windows of %" PRId64 " %s tokens, in %d file%s", origin,
           inputs->shape.size[0], context, tg_dtype_name(inputs->type), whole->part_count,
           whole->part_count == 1 ? "" : "s");
    return TG_OK;
}

tg_status tg_dataset_add_tokens(tg_dataset *dataset, const char *const *paths, int32_t path_count,
                                tg_token_type type, int64_t context) {
    TG_REQUIRE(dataset);
    TG_REQUIRE(paths);
    if (path_count < 1 || context < 1 || context > INT32_MAX || (unsigned)type > TG_TOKENS_U32)
        return tg_fail(TG_INVALID,
                       "%s needs at least one path, a tg_token_type and a context of 1 to %d tokens",
                       __func__, INT32_MAX);
    tg_contents whole = {0};
    return tg_dataset_adopt(dataset, &whole, read_tokens(paths, path_count, type, context, &whole));
}
