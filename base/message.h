/* Building a message, or a list for one, piece by piece. It never allocates, and ends in "..." when it has
 * grown too long. */
#ifndef TG_BASE_MESSAGE_H
#define TG_BASE_MESSAGE_H

#include "base/status.h"

/* Starts as {""}. */
typedef struct tg_message {
    char text[3072];
} tg_message;

/* The separator goes before every item but the first. */
void tg_message_add(tg_message *message, const char *separator, const char *format, ...) TG_PRINTF(3);
/* "first, second, third", kept to a few lines, for a list that a sentence goes on after. */
void tg_message_list(tg_message *message, const char *item);

#endif
