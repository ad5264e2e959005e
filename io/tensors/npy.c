/* NumPy's .npy, versions 1 to 3: a magic string, a Python dict of three keys as text, and the elements. */
#include "base/number.h"
#include "io/tensors/arrays.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

#define MAGIC "\x93NUMPY"

/* NumPy refuses longer headers too. */
enum { MAGIC_BYTES = 6, LONGEST_HEADER = 10000, LONGEST_STRING = 31, DATA_ALIGNMENT = 64 };

static const char *const type_codes[TG_DTYPE_COUNT] = {
    [TG_F16] = "f2", [TG_F32] = "f4", [TG_F64] = "f8", [TG_I8] = "i1",  [TG_I16] = "i2", [TG_I32] = "i4",
    [TG_I64] = "i8", [TG_U8] = "u1",  [TG_U16] = "u2", [TG_U32] = "u4", [TG_U64] = "u8", [TG_BOOL] = "b1",
};

typedef struct description {
    char type[LONGEST_STRING + 1];
    bool is_record, column_major, has_order, has_shape;
    tg_shape shape;
} description;

/* Each of these steps over what it accepts. */
static bool accept(const char **text, const char *token) {
    *text += strspn(*text, " \t\r\n");
    bool found = strncmp(*text, token, strlen(token)) == 0;
    if (found) *text += strlen(token);
    return found;
}

static bool accept_string(const char **text, char out_string[LONGEST_STRING + 1]) {
    if (!accept(text, "'") && !accept(text, "\"")) return false;
    const char *end = strchr(*text, (*text)[-1]);
    if (!end) return false;
    snprintf(out_string, LONGEST_STRING + 1, "%.*s", (int)(end - *text), *text);
    *text = end + 1;
    return true;
}

static bool accept_shape(const char **text, tg_shape *out_shape) {
    if (!accept(text, "(")) return false;
    for (out_shape->rank = 0; !accept(text, ")"); out_shape->rank++) {
        if (!isdigit((unsigned char)**text)) return false;
        char *end = NULL;
        int64_t size = strtoll(*text, &end, 10);
        if (out_shape->rank < TG_MAX_RANK) out_shape->size[out_shape->rank] = size;
        *text = end;
        accept(text, "L"); /* Python 2 wrote long integers so */
        accept(text, ",");
    }
    return true;
}

static bool accept_value(const char **text, const char *key, description *found) {
    if (strcmp(key, "descr") == 0) {
        found->is_record = accept(text, "[");
        return accept_string(text, found->type);
    }
    if (strcmp(key, "fortran_order") == 0) {
        found->column_major = accept(text, "True");
        found->has_order = found->column_major || accept(text, "False");
        return found->has_order;
    }
    found->has_shape = strcmp(key, "shape") == 0 && accept_shape(text, &found->shape);
    return found->has_shape;
}

static bool parse_header(const char *text, description *found) {
    if (!accept(&text, "{")) return false;
    while (!accept(&text, "}")) {
        char key[LONGEST_STRING + 1];
        if (!accept_string(&text, key) || !accept(&text, ":") || !accept_value(&text, key, found))
            return false;
        accept(&text, ",");
    }
    return found->type[0] && found->has_order && found->has_shape;
}

static tg_status find_type(const char *text, tg_dtype *out_type) {
    const char *code = text + strspn(text, "<>|=");
    for (*out_type = 0; *out_type < TG_DTYPE_COUNT; (*out_type)++)
        if (type_codes[*out_type] && strcmp(type_codes[*out_type], code) == 0) return TG_OK;
    if (code[0] == 'O') return tg_fail(TG_INVALID, "it holds pickled Python objects. " TG_PICKLE_REMEDY);
    return tg_fail(TG_UNSUPPORTED,
                   "its elements ('%s') are not plain integers or reals; convert them with astype", text);
}

static tg_status read_header(tg_source *source, description *found) {
    uint8_t start[MAGIC_BYTES + 2];
    TG_TRY(tg_source_read(source, start, sizeof start));
    int version = start[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return tg_fail(TG_INVALID, "it is .npy version %d, and versions 1 to 3 are read", version);
    uint32_t length = 0;
    TG_TRY(tg_source_read(source, &length, version == 1 ? 2 : 4));
    if (length > LONGEST_HEADER)
        return tg_fail(TG_INVALID, "its header of %" PRIu32 " bytes is past the limit of %d", length,
                       LONGEST_HEADER);
    char text[LONGEST_HEADER + 1];
    TG_TRY(tg_source_read(source, text, length));
    text[length] = '\0';
    if (parse_header(text, found)) return TG_OK;
    if (found->is_record)
        return tg_fail(TG_UNSUPPORTED, "it holds records; save each field as its own array");
    return tg_fail(TG_INVALID, "its .npy header is corrupt; save it again with numpy.save");
}

bool tg_npy_matches(const tg_source *source) {
    return memcmp(source->head, MAGIC, MAGIC_BYTES) == 0;
}

tg_status tg_npy_read_layout(tg_source *source, tg_npy_layout *out_layout) {
    description found = {0};
    tg_status status = read_header(source, &found);
    *out_layout = (tg_npy_layout){.array.shape = found.shape,
                                  .big_endian = found.type[0] == '>',
                                  .column_major = found.column_major,
                                  .lacks_type = status == TG_OK || found.is_record};
    TG_TRY(status);
    TG_TRY(find_type(found.type, &out_layout->array.type));
    out_layout->lacks_type = false;
    return TG_OK;
}

tg_status tg_npy_read_elements(tg_source *source, tg_npy_layout layout, tg_contents *contents) {
    TG_TRY(tg_source_take_array(source, contents, layout.big_endian, layout.column_major, &layout.array));
    TG_TRY(tg_source_expect_end(source));
    return tg_contents_add(contents, &layout.array);
}

tg_status tg_npy_read(tg_source *source, tg_contents *contents) {
    tg_npy_layout layout;
    TG_TRY(tg_npy_read_layout(source, &layout));
    return tg_npy_read_elements(source, layout, contents);
}

tg_npy_header tg_npy_make_header(const tg_array *array) {
    enum { TEXT_START = MAGIC_BYTES + 4 };
    tg_npy_header header = {.bytes = MAGIC "\x01"};
    char *end = header.bytes + TEXT_START;
    end += sprintf(end, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                   tg_dtype_bytes(array->type) == 1 ? '|' : '<', type_codes[array->type]);
    for (int d = 0; d < array->shape.rank; d++) end += sprintf(end, "%" PRId64 ",", array->shape.size[d]);
    end += sprintf(end, ")}");

    size_t used = (size_t)(end - header.bytes);
    header.size = (size_t)tg_round_up((int64_t)used + 1, DATA_ALIGNMENT);
    memset(end, ' ', header.size - used);
    header.bytes[header.size - 1] = '\n';
    uint16_t length = (uint16_t)(header.size - TEXT_START);
    memcpy(header.bytes + TEXT_START - sizeof length, &length, sizeof length);
    return header;
}
