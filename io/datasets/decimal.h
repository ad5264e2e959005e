/* Numbers as tables spell them, whatever the locale. */
#ifndef TG_IO_DATASETS_DECIMAL_H
#define TG_IO_DATASETS_DECIMAL_H

#include <stdbool.h>
#include <stdint.h>

typedef struct tg_decimal {
    double value;        /* infinite when it is too large */
    char mark;           /* '.', ',' or 0 */
    bool may_be_grouped; /* as in 1,234, where the mark could set off thousands */
} tg_decimal;

/* Whether all of `text` is a sign, digits with at most one point or comma, and an exponent. So NaN, infinity
 * and hexadecimal are not numbers. */
bool tg_decimal_parse(const char *text, tg_decimal *out_number);

/* The same for many, more quickly. It stops at the first that is spelled unusually, is too large, or has
 * another mark than `mark`, and gives how many came before. */
int32_t tg_decimal_parse_floats(const char *const *texts, int32_t count, char mark, float *out_values);

/* Whether `text` is a number but for separators of thousands, as in 1,234.5, 1.234.567 or 1 234. */
bool tg_decimal_is_grouped(const char *text);

#endif
