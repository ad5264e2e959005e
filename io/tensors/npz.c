/* NumPy's .npz: a ZIP archive of .npy files, read and written through libzip. */
#include "io/tensors/arrays.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <zip.h>

#include "base/checksum.h"
#include "base/file.h"
#include "base/json.h"
#include "base/number.h"
#include "base/shape.h"
#include "base/size.h"

/* Checking a larger stored member's checksum would read a file whole that is mapped to avoid just that. */
enum { LARGEST_CHECKED_MEMBER = 64 << 20 };

/* Metadata is a JSON object under this key in the archive's comment, where numpy.load does not show it among
 * the arrays. What a comment is too short for is in a member of this name. */
#define METADATA "tegula.metadata"
enum { LONGEST_COMMENT = UINT16_MAX };

typedef struct archive {
    zip_t *zip;
    zip_source_t *bytes; /* over the mapping; the archive owns it */
    const tg_source *file;
} archive;

static tg_status refuse_archive(zip_error_t *error) {
    int code = zip_error_code_zip(error);
    if (code == ZIP_ER_MEMORY) return tg_fail_no_memory();
    if (code == ZIP_ER_COMPNOTSUPP || code == ZIP_ER_NOPASSWD || code == ZIP_ER_ENCRNOTSUPP)
        return tg_fail(TG_INVALID, "%s; save it with numpy.savez", zip_error_strerror(error));
    return tg_fail(TG_INVALID, "the archive is cut off or corrupt (%s); copy or download it again",
                   zip_error_strerror(error));
}

static tg_status pull_member(void *stream, void *into, int64_t bytes, int64_t *out_pulled) {
    zip_int64_t pulled = 1;
    for (*out_pulled = 0; *out_pulled < bytes && pulled > 0; *out_pulled += pulled) {
        pulled = zip_fread(stream, (char *)into + *out_pulled, (zip_uint64_t)(bytes - *out_pulled));
        if (pulled < 0) return refuse_archive(zip_file_get_error(stream));
    }
    return TG_OK;
}

/* The bytes that the archive holds of a member, or NULL. libzip does not say where they start, but reading
 * their head leaves the archive's position just past it. Should a release read ahead, the bytes there will
 * differ. An open member seeks before each read, so this does not disturb it. */
static const uint8_t *find_bytes(const archive *from, const zip_stat_t *about) {
    zip_file_t *raw = zip_fopen_index(from->zip, about->index, ZIP_FL_COMPRESSED);
    if (!raw) return NULL;
    uint8_t head[TG_SOURCE_HEAD_BYTES];
    zip_int64_t count = zip_fread(raw, head, sizeof head);
    int64_t start = zip_source_tell(from->bytes) - count;
    zip_fclose(raw);
    if (count <= 0 || start < 0 || start > from->file->size ||
        about->comp_size > (uint64_t)(from->file->size - start))
        return NULL;
    return memcmp(from->file->mapped + start, head, (size_t)count) == 0 ? from->file->mapped + start : NULL;
}

/* Points `*bytes` at the `size` that they inflate to. libdeflate, which takes a stream only whole, is over
 * twice as fast as the zlib behind libzip. */
static tg_status inflate_whole(const uint8_t **bytes, size_t count, int64_t size, tg_contents *contents) {
    void *whole = NULL;
    TG_TRY(tg_contents_allocate(contents, size, &whole));
    struct libdeflate_decompressor *decompressor = libdeflate_alloc_decompressor();
    if (!decompressor) return tg_fail_no_memory();
    enum libdeflate_result result =
        libdeflate_deflate_decompress(decompressor, *bytes, count, whole, (size_t)size, NULL);
    libdeflate_free_decompressor(decompressor);
    *bytes = whole;
    return result == LIBDEFLATE_SUCCESS
               ? TG_OK
               : tg_fail(TG_INVALID, "it is corrupt: it does not unpack; copy or download it again");
}

/* Lets the member go on from memory, if it is stored or deflated. Any other stays a stream. */
static tg_status leave_stream(const archive *from, const zip_stat_t *about, tg_contents *contents,
                              tg_source *member) {
    bool is_stored = about->comp_method == ZIP_CM_STORE && about->size == about->comp_size;
    const uint8_t *bytes = is_stored || about->comp_method == ZIP_CM_DEFLATE ? find_bytes(from, about) : NULL;
    int64_t position = member->position;
    if (!bytes || about->size != (uint64_t)member->size) return TG_OK;
    if (!is_stored) TG_TRY(inflate_whole(&bytes, about->comp_size, member->size, contents));
    bool checks = !is_stored || (!contents->skips_checksums && member->size <= LARGEST_CHECKED_MEMBER);
    if (checks && tg_crc32(0, bytes, member->size) != about->crc)
        return tg_fail(TG_INVALID, "it is corrupt: its checksum is wrong; copy or download it again");
    *member = tg_source_from_memory(bytes, member->size);
    member->position = position;
    return TG_OK;
}

/* People keep such things as class names beside their data. Damage can pass for a type that we lack, and
 * libzip verifies the checksum only at a member's end. */
static tg_status leave_out(zip_file_t *stream, const char *name, tg_contents *contents) {
    char rest[8192];
    for (int64_t pulled = sizeof rest; pulled == sizeof rest;)
        TG_TRY(pull_member(stream, rest, sizeof rest, &pulled));
    tg_explain(TG_UNSUPPORTED, "%s.npy", name);
    return tg_contents_leave_out(contents, name);
}

static tg_status read_open_member(const archive *from, zip_file_t *stream, const zip_stat_t *about,
                                  tg_contents *contents) {
    uint64_t bound = (uint64_t)tg_min(from->file->size, TG_MAX_ELEMENTS) * TG_DEFLATE_MAX_RATIO;
    tg_source member;
    TG_TRY(tg_source_from_stream(pull_member, stream, (int64_t)(about->size < bound ? about->size : bound),
                                 &member));
    if (!tg_npy_matches(&member)) return tg_fail(TG_INVALID, "it is not a .npy file");
    const char *name =
        tg_heap_format(&contents->heap, "%.*s", (int)(strlen(about->name) - strlen(".npy")), about->name);
    if (!name) return TG_NO_MEMORY;
    tg_npy_layout layout;
    tg_status status = tg_npy_read_layout(&member, &layout);
    if (layout.lacks_type) return leave_out(stream, name, contents);
    TG_TRY(status);
    TG_TRY(leave_stream(from, about, contents, &member));
    layout.array.name = name;
    return tg_npy_read_elements(&member, layout, contents);
}

static bool ends_with(const char *text, const char *ending) {
    return strlen(text) > strlen(ending) && strcmp(text + strlen(text) - strlen(ending), ending) == 0;
}

static tg_status read_metadata(const char *text, tg_contents *contents) {
    json_t *root = text ? json_loads(text, 0, NULL) : NULL;
    tg_status status = tg_contents_take_metadata(contents, json_object_get(root, METADATA));
    json_decref(root);
    return status;
}

static tg_status read_metadata_member(zip_file_t *stream, tg_contents *contents) {
    tg_text text;
    TG_TRY(tg_text_gather(pull_member, stream, 0, TG_JSON_MAX_BYTES, &text));
    tg_status status = read_metadata(text.bytes, contents);
    tg_free(text.bytes);
    return status;
}

static tg_status read_member(const archive *from, zip_uint64_t index, tg_contents *contents) {
    zip_stat_t about;
    if (zip_stat_index(from->zip, index, 0, &about) != 0) return refuse_archive(zip_get_error(from->zip));
    if (ends_with(about.name, "data.pkl"))
        return tg_fail(TG_INVALID, "it is a pickle from torch.save. " TG_PICKLE_REMEDY);
    if (strcmp(about.name, "xl/workbook.xml") == 0)
        return tg_fail(TG_INVALID, "it is an Excel workbook; save the sheet as CSV");
    bool is_metadata = strcmp(about.name, METADATA) == 0;
    if (!is_metadata && (!ends_with(about.name, ".npy") || strstr(about.name, "__MACOSX/"))) return TG_OK;

    zip_file_t *stream = zip_fopen_index(from->zip, index, 0);
    if (!stream) return tg_explain(refuse_archive(zip_get_error(from->zip)), "%s", about.name);
    tg_status status = tg_explain(is_metadata ? read_metadata_member(stream, contents)
                                              : read_open_member(from, stream, &about, contents),
                                  "%s", about.name);
    zip_fclose(stream);
    return status;
}

bool tg_npz_matches(const tg_source *source) {
    return memcmp(source->head, "PK\x03\x04", 4) == 0 || memcmp(source->head, "PK\x05\x06", 4) == 0;
}

static tg_status open_archive(const void *bytes, int64_t size, archive *out_archive) {
    zip_error_t error;
    zip_error_init(&error);
    out_archive->bytes = zip_source_buffer_create(bytes, (zip_uint64_t)size, 0, &error);
    out_archive->zip =
        out_archive->bytes ? zip_open_from_source(out_archive->bytes, ZIP_RDONLY, &error) : NULL;
    tg_status status = out_archive->zip ? TG_OK : refuse_archive(&error);
    if (!out_archive->zip) zip_source_free(out_archive->bytes);
    zip_error_fini(&error);
    return status;
}

tg_status tg_npz_read(tg_source *source, tg_contents *contents) {
    if (!source->mapped)
        return tg_fail(TG_INVALID,
                       "an .npz archive cannot be read gzipped or from a pipe; unpack it to a file");
    archive from = {.file = source};
    TG_TRY(open_archive(source->mapped, source->size, &from));
    tg_status status = read_metadata(zip_get_archive_comment(from.zip, NULL, ZIP_FL_ENC_RAW), contents);
    zip_int64_t member_count = zip_get_num_entries(from.zip, 0);
    for (zip_int64_t i = 0; i < member_count && status == TG_OK; i++)
        status = read_member(&from, (zip_uint64_t)i, contents);
    zip_discard(from.zip);
    if (status == TG_OK && contents->entries.count == 0 && contents->left_out.count == 0)
        return tg_fail(TG_INVALID, "the archive holds no numeric .npy arrays; unpack it, or use numpy.savez");
    return status;
}

static tg_status widen_bf16(tg_heap *heap, tg_array *array) {
    int64_t count = tg_shape_count(&array->shape);
    float *wide = TG_HEAP_NEW(heap, float, count);
    if (!wide) return TG_NO_MEMORY;
    for (int64_t i = 0; i < count; i++) wide[i] = (float)tg_load_real(array->data, TG_BF16, i);
    array->type = TG_F32;
    array->data = wide;
    return TG_OK;
}

/* libzip reads a member when the archive is closed, so its parts must last until then. */
static tg_status add_member(zip_t *zip, const char *name, const zip_buffer_fragment_t *parts,
                            int part_count) {
    zip_source_t *member = zip_source_buffer_fragment(zip, parts, (zip_uint64_t)part_count, 0);
    zip_int64_t index = member ? zip_file_add(zip, name, member, ZIP_FL_ENC_UTF_8) : -1;
    if (index < 0) zip_source_free(member);
    /* A fixed date makes the same arrays give the same bytes. */
    time_t date = mktime(&(struct tm){.tm_year = 80, .tm_mday = 2, .tm_isdst = -1});
    if (index >= 0 && zip_set_file_compression(zip, (zip_uint64_t)index, ZIP_CM_STORE, 0) == 0 &&
        zip_file_set_mtime(zip, (zip_uint64_t)index, date, 0) == 0)
        return TG_OK;
    int code = zip_error_code_zip(zip_get_error(zip));
    if (code == ZIP_ER_EXISTS)
        return tg_fail(TG_INVALID, "two arrays are called '%.*s'", (int)(strlen(name) - strlen(".npy")),
                       name);
    return tg_fail(code == ZIP_ER_MEMORY ? TG_NO_MEMORY : TG_INVALID, "cannot store %s: %s", name,
                   zip_strerror(zip));
}

static tg_status add_array(zip_t *zip, tg_heap *heap, tg_array array) {
    if (array.type == TG_BF16) TG_TRY(widen_bf16(heap, &array));
    tg_npy_header header = tg_npy_make_header(&array);
    zip_buffer_fragment_t parts[] = {{tg_heap_copy(heap, header.bytes, header.size), header.size},
                                     {array.data, (zip_uint64_t)tg_shape_bytes(&array.shape, array.type)}};
    const char *name = tg_heap_format(heap, "%s.npy", array.name);
    return parts[0].data && name ? add_member(zip, name, parts, parts[1].length ? 2 : 1) : TG_NO_MEMORY;
}

static tg_status add_metadata(zip_t *zip, tg_heap *heap, const tg_array_list *list) {
    if (list->metadata_count == 0) return TG_OK;
    json_t *root = json_object();
    tg_status status = tg_array_list_describe_metadata(list, METADATA, root);
    size_t bytes = json_dumpb(root, NULL, 0, JSON_ENSURE_ASCII);
    char *text = status == TG_OK ? TG_HEAP_NEW(heap, char, bytes) : NULL;
    if (status == TG_OK && (!text || bytes == 0 || json_dumpb(root, text, bytes, JSON_ENSURE_ASCII) != bytes))
        status = tg_fail_no_memory();
    json_decref(root);
    TG_TRY(status);
    if (bytes > TG_JSON_MAX_BYTES)
        return tg_fail(TG_INVALID, "the metadata is past the limit of %d bytes", TG_JSON_MAX_BYTES);
    if (bytes > LONGEST_COMMENT)
        return add_member(zip, METADATA, &(zip_buffer_fragment_t){(zip_uint8_t *)text, bytes}, 1);
    return zip_set_archive_comment(zip, text, (zip_uint16_t)bytes) == 0 ? TG_OK : tg_fail_no_memory();
}

/* A source of libzip's that starts empty and writes to a FILE, whose errors its owner finds. */
static zip_int64_t serve_file(void *file, void *data, zip_uint64_t length, zip_source_cmd_t command) {
    switch (command) {
    case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_WRITABLE;
    case ZIP_SOURCE_STAT:
        zip_stat_init(data);
        return sizeof(zip_stat_t);
    case ZIP_SOURCE_WRITE:
        fwrite(data, 1, length, file);
        return (zip_int64_t)length;
    case ZIP_SOURCE_SEEK_WRITE: {
        const zip_source_args_seek_t *seek = data;
        return fseeko(file, seek->offset, seek->whence) == 0 || ferror(file) ? 0 : -1;
    }
    case ZIP_SOURCE_TELL_WRITE:
        return ftello(file);
    case ZIP_SOURCE_ERROR:
        memcpy(data, (int[]){ZIP_ER_SEEK, errno}, 2 * sizeof(int));
        return 2 * sizeof(int);
    default:
        return 0;
    }
}

static tg_status write_archive(FILE *file, void *list) {
    const tg_array_list *arrays = list;
    zip_source_t *target = zip_source_function_create(serve_file, file, NULL);
    zip_t *zip = target ? zip_open_from_source(target, ZIP_TRUNCATE, NULL) : NULL;
    if (!zip) {
        zip_source_free(target);
        return tg_fail_no_memory();
    }
    TG_SCRATCH_HEAP(heap);
    tg_status status = TG_OK;
    for (int32_t i = 0; i < arrays->array_count && status == TG_OK; i++)
        status = add_array(zip, &heap, arrays->arrays[i]);
    if (status == TG_OK) status = add_metadata(zip, &heap, arrays);
    if (status == TG_OK && zip_close(zip) == 0) return TG_OK;
    if (status == TG_OK && !ferror(file))
        status = tg_fail(TG_NO_MEMORY, "cannot build the archive: %s", zip_strerror(zip));
    zip_discard(zip);
    return status;
}

/* libzip seeks as it writes, so the archive for a pipe is built in memory. */
tg_status tg_npz_write(FILE *file, void *list) {
    const tg_array_list *arrays = list;
    if (arrays->array_count == 0) return tg_fail(TG_INVALID, "an .npz file needs at least one array");
    struct stat about;
    if (fstat(fileno(file), &about) == 0 && S_ISREG(about.st_mode)) return write_archive(file, list);
    char *bytes = NULL;
    size_t size = 0;
    tg_status status = tg_file_write_to_memory(write_archive, list, &bytes, &size);
    if (status == TG_OK) fwrite(bytes, 1, size, file);
    free(bytes);
    return status;
}
