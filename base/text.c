#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/size.h"

enum { BYTE_ORDER_MARK = 0xFEFF, END_OF_FILE_MARK = 0x1A, MALFORMED = -1, FIRST_READ_BYTES = 4096 };

typedef enum encoding { UTF8, UTF16_LITTLE, UTF16_BIG, WINDOWS_1252 } encoding;

typedef struct decoder {
    encoding encoding;
    const uint8_t *at, *end;
} decoder;

static int32_t next_utf8(decoder *d) {
    static const int32_t smallest[] = {0, 0x80, 0x800, 0x10000};
    uint8_t first = *d->at++;
    if (first < 0x80) return first;
    int following = first >= 0xF0 ? 3 : first >= 0xE0 ? 2 : 1;
    if (first < 0xC0 || first > 0xF4 || d->end - d->at < following) return MALFORMED;
    int32_t code = first & (0x3F >> following);
    for (int i = 0; i < following; i++) {
        if ((*d->at & 0xC0) != 0x80) return MALFORMED;
        code = code << 6 | (*d->at++ & 0x3F);
    }
    bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code < smallest[following] || code > 0x10FFFF || is_surrogate ? MALFORMED : code;
}

static int32_t next_utf16_unit(decoder *d) {
    if (d->end - d->at < 2) return MALFORMED;
    d->at += 2;
    return d->encoding == UTF16_BIG ? d->at[-2] << 8 | d->at[-1] : d->at[-1] << 8 | d->at[-2];
}

static int32_t next_utf16(decoder *d) {
    int32_t high = next_utf16_unit(d);
    if (high < 0xD800 || high > 0xDFFF) return high;
    int32_t low = next_utf16_unit(d);
    if (high > 0xDBFF || low < 0xDC00 || low > 0xDFFF) return MALFORMED;
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
}

/* It differs from Unicode's first 256 characters only from 0x80 to 0x9F. */
static int32_t next_windows_1252(decoder *d) {
    static const uint16_t differing[32] = {0x20AC, 0x0081, 0x201A, 0x0192, 0x201E, 0x2026, 0x2020, 0x2021,
                                           0x02C6, 0x2030, 0x0160, 0x2039, 0x0152, 0x008D, 0x017D, 0x008F,
                                           0x0090, 0x2018, 0x2019, 0x201C, 0x201D, 0x2022, 0x2013, 0x2014,
                                           0x02DC, 0x2122, 0x0161, 0x203A, 0x0153, 0x009D, 0x017E, 0x0178};
    uint8_t byte = *d->at++;
    return byte >= 0x80 && byte < 0xA0 ? differing[byte - 0x80] : byte;
}

static int32_t next_character(decoder *d) {
    if (d->encoding == UTF8) return next_utf8(d);
    return d->encoding == WINDOWS_1252 ? next_windows_1252(d) : next_utf16(d);
}

/* Steps over printable ASCII, which is most of any file and needs no decoding. */
static int64_t skip_plain(decoder *d) {
    if (d->encoding == UTF16_LITTLE || d->encoding == UTF16_BIG) return 0;
    const uint8_t *start = d->at;
    const uint8_t *at = start;
    while (at < d->end && *at >= ' ' && *at < 0x80) at++;
    d->at = at;
    return at - start;
}

/* Without a mark, UTF-16 shows itself by the zero in its first character, which is nearly always ASCII. */
static encoding detect(const uint8_t *bytes, int64_t count) {
    if (count >= 2 && ((bytes[0] == 0xFF && bytes[1] == 0xFE) || (bytes[0] && !bytes[1])))
        return UTF16_LITTLE;
    if (count >= 2 && ((bytes[0] == 0xFE && bytes[1] == 0xFF) || (!bytes[0] && bytes[1]))) return UTF16_BIG;
    if (count >= 3 && memcmp(bytes, "\xEF\xBB\xBF", 3) == 0) return UTF8;
    for (decoder d = {UTF8, bytes, bytes + count}; d.at < d.end;)
        if (!skip_plain(&d) && next_utf8(&d) == MALFORMED) return WINDOWS_1252;
    return UTF8;
}

static void append_utf8(tg_text *text, int32_t code) {
    static const uint8_t leads[] = {0, 0xC0, 0xE0, 0xF0};
    int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    if (text->bytes) {
        char *to = text->bytes + text->length;
        *to++ = (char)(leads[following] | code >> 6 * following);
        for (int i = following - 1; i >= 0; i--) *to++ = (char)(0x80 | (code >> 6 * i & 0x3F));
    }
    text->length += 1 + following;
}

/* Only measures while `text` has no bytes. Marks are dropped everywhere, since joined files have several. */
static tg_status transcode(decoder d, tg_text *text) {
    int64_t line = 1;
    text->length = 0;
    for (int32_t previous = 0, code = 0; d.at < d.end; previous = code) {
        int64_t plain = skip_plain(&d);
        if (plain) {
            if (text->bytes) memcpy(text->bytes + text->length, d.at - plain, (size_t)plain);
            text->length += plain;
            code = d.at[-1];
            continue;
        }
        code = next_character(&d);
        if (code == MALFORMED || code == 0)
            return tg_fail(TG_INVALID, "line %" PRId64 " is not text, or is cut off; save the file as UTF-8",
                           line);
        if (code == BYTE_ORDER_MARK || (code == '\n' && previous == '\r')) continue;
        if (code == END_OF_FILE_MARK && d.at == d.end) continue;
        line += code == '\n' || code == '\r';
        append_utf8(text, code == '\r' ? '\n' : code);
    }
    return TG_OK;
}

tg_status tg_text_decode(const void *bytes, int64_t count, tg_text *out_text) {
    *out_text = (tg_text){0};
    decoder d = {detect(bytes, count), bytes, (const uint8_t *)bytes + count};
    TG_TRY(transcode(d, out_text));
    out_text->bytes = TG_NEW(char, out_text->length + 1);
    return out_text->bytes ? transcode(d, out_text) : TG_NO_MEMORY;
}

typedef struct buffer {
    char *bytes;
    int64_t length, capacity;
} buffer;

/* A stream may have no size, so the buffer grows until a read leaves room in it. */
static tg_status pull_all(tg_pull pull, void *stream, int64_t size, int64_t max_bytes, buffer *raw) {
    for (; size <= max_bytes; size = raw->length) {
        int64_t capacity = tg_min(size + raw->length + FIRST_READ_BYTES, max_bytes + 1);
        char *larger = tg_alloc_pages((size_t)capacity);
        if (!larger) return TG_NO_MEMORY;
        if (raw->length) memcpy(larger, raw->bytes, (size_t)raw->length);
        tg_free_pages(raw->bytes, (size_t)raw->capacity);
        *raw = (buffer){larger, raw->length, capacity};
        int64_t pulled = 0;
        TG_TRY(pull(stream, larger + raw->length, capacity - raw->length, &pulled));
        raw->length += pulled;
        if (raw->length < capacity) return TG_OK;
    }
    return tg_fail(TG_INVALID, "it is past the limit of %" PRId64 " bytes for such a text file", max_bytes);
}

tg_status tg_text_gather(tg_pull pull, void *stream, int64_t size, int64_t max_bytes, tg_text *out_text) {
    *out_text = (tg_text){0};
    buffer raw = {0};
    tg_status status = pull_all(pull, stream, size, max_bytes, &raw);
    if (status == TG_OK) status = tg_text_decode(raw.bytes, raw.length, out_text);
    tg_free_pages(raw.bytes, (size_t)raw.capacity);
    return status;
}

static tg_status pull_file(void *file, void *into, int64_t bytes, int64_t *out_pulled) {
    *out_pulled = (int64_t)fread(into, 1, (size_t)bytes, file);
    return ferror(file) ? tg_fail(TG_INVALID, "cannot read it: %s", strerror(errno)) : TG_OK;
}

tg_status tg_text_read(const char *path, int64_t max_bytes, tg_text *out_text) {
    *out_text = (tg_text){0};
    FILE *file = fopen(path, "rbe");
    if (!file) return tg_fail(TG_INVALID, "cannot open it: %s", strerror(errno));
    struct stat about;
    int64_t size = fstat(fileno(file), &about) == 0 && S_ISREG(about.st_mode) ? about.st_size : 0;
    tg_status status = tg_text_gather(pull_file, file, size, max_bytes, out_text);
    fclose(file);
    return status;
}
