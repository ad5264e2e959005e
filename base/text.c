#include "base/text.h"

#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistr.h>

#include "base/alloc.h"
#include "base/size.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define WINDOWS_1252 "WINDOWS-1252"

enum { END_OF_FILE_MARK = 0x1A, FIRST_READ_BYTES = 4096, HEAD_BYTES = 16 };

/* As docs/data.md promises, with NULL for UTF-8. The detectors of ICU, uchardet and libmagic each misread
 * small tables that have one accented letter. */
static const char *encoding_of(const char *bytes, size_t count, bool is_valid_utf8) {
    if (count >= 2 && (memcmp(bytes, "\xFF\xFE", 2) == 0 || (bytes[0] && !bytes[1]))) return "UTF-16LE";
    if (count >= 2 && (memcmp(bytes, "\xFE\xFF", 2) == 0 || (!bytes[0] && bytes[1]))) return "UTF-16BE";
    return is_valid_utf8 || (count >= 3 && memcmp(bytes, BYTE_ORDER_MARK, 3) == 0) ? NULL : WINDOWS_1252;
}

/* The ASCII at the start, in whole words. Most tables have nothing else, and u8_check goes byte by byte. */
static size_t count_ascii(const char *bytes, size_t count) {
    size_t ascii = 0;
    for (uint64_t word; ascii + sizeof word <= count; ascii += sizeof word) {
        memcpy(&word, bytes + ascii, sizeof word);
        if (word & 0x8080808080808080U) break;
    }
    return ascii;
}

/* Converts to UTF-8 as much as is text and fits in `room`, which is at least `count`, and moves `*into` past
 * it. Gives 0 if that was all, or else the errno. */
static int convert(const char *bytes, size_t count, char **into, size_t room) {
    size_t ascii = count_ascii(bytes, count);
    const char *malformed = (const char *)u8_check((const uint8_t *)bytes + ascii, count - ascii);
    const char *encoding = encoding_of(bytes, count, !malformed);
    if (!encoding) {
        *into = mempcpy(*into, bytes, malformed ? (size_t)(malformed - bytes) : count);
        return malformed ? EILSEQ : 0;
    }
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1) return errno;
    int error = 0;
    while (iconv(converter, (char **)&bytes, &count, into, &room) == (size_t)-1) {
        error = room < 2 ? E2BIG : errno;
        if (error != EILSEQ || strcmp(encoding, WINDOWS_1252) != 0) break;
        /* iconv lacks five of its bytes, which Windows reads as the characters of the same numbers. */
        *into += u8_uctomb((uint8_t *)*into, (uint8_t)*bytes++, 2);
        count--;
        room -= 2;
    }
    iconv_close(converter);
    return count ? error : 0;
}

bool tg_text_is_start(const void *bytes, int64_t count) {
    char head[3 * HEAD_BYTES];
    char *end = head;
    convert(bytes, (size_t)tg_min(count, HEAD_BYTES), &end, sizeof head);
    for (const char *at = head; at < end; at++)
        if ((uint8_t)*at < ' ' && *at != '\t' && *at != '\n' && *at != '\r') return false;
    return end > head;
}

/* In place, up to the first NUL. Byte-order marks are dropped everywhere, since joined files have several. */
static void unify_line_ends(tg_text *text) {
    char *to = text->bytes;
    for (const char *at = to; *at;) {
        if (*at == '\r') {
            *to++ = '\n';
            at += at[1] == '\n' ? 2 : 1;
        } else if (strncmp(at, BYTE_ORDER_MARK, 3) == 0) {
            at += 3;
        } else {
            size_t plain = 1 + strcspn(at + 1, "\r\xEF");
            to = (char *)memmove(to, at, plain) + plain;
            at += plain;
        }
    }
    if (to > text->bytes && to[-1] == END_OF_FILE_MARK) to--;
    *to = '\0';
    text->length = to - text->bytes;
}

int64_t tg_text_count_lines(const tg_text *text) {
    int64_t lines = 1;
    for (const char *at = text->bytes; (at = strchr(at, '\n')); at++) lines++;
    return lines;
}

tg_status tg_text_decode(const void *bytes, int64_t count, tg_text *out_text) {
    *out_text = (tg_text){0};
    tg_text text = {0};
    char *end = NULL;
    int error = E2BIG;
    /* Few files grow by much, and none to more than three times its size. */
    for (int64_t room = count + count / 32; error == E2BIG; room = 3 * room + 2) {
        tg_free(text.bytes);
        end = text.bytes = TG_NEW(char, room + 1);
        if (!end) return TG_NO_MEMORY;
        error = convert(bytes, (size_t)count, &end, (size_t)room);
    }
    *end = '\0';
    bool is_whole = !error && text.bytes + strlen(text.bytes) == end;
    unify_line_ends(&text);
    if (is_whole) {
        *out_text = text;
        return TG_OK;
    }
    int64_t line = tg_text_count_lines(&text);
    tg_free(text.bytes);
    return tg_fail(TG_INVALID, "line %" PRId64 " is not text, or is cut off; save the file as UTF-8", line);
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

bool tg_texts_equal(const char *a, const char *b) {
    return a == b || (a && b && strcmp(a, b) == 0);
}
