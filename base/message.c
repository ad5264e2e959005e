#include "base/message.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { SHORT_LIST_BYTES = 320 };

static void append(tg_message *message, size_t limit, const char *separator, const char *item) {
    size_t used = strlen(message->text);
    if (used >= limit) return;
    if ((size_t)snprintf(message->text + used, limit - used, "%s%s", used ? separator : "", item) >=
        limit - used)
        memcpy(message->text + limit - sizeof "...", "...", sizeof "...");
}

void tg_message_add(tg_message *message, const char *separator, const char *format, ...) {
    char item[sizeof message->text + 1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(item, sizeof item, format, arguments);
    va_end(arguments);
    append(message, sizeof message->text, separator, item);
}

void tg_message_list(tg_message *message, const char *item) {
    append(message, SHORT_LIST_BYTES, ", ", item);
}
