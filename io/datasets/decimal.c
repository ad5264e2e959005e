#include "io/datasets/decimal.h"

#include <float.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

#define MINUS_SIGN "\xE2\x88\x92"

enum { LONGEST_NUMBER = 4096 }; /* any double can be written out exactly in 1,100 characters */
enum { LONGEST_USUAL = 64, MOST_EXACT_DIGITS = 19, MOST_EXACT_POWER = 27 }; /* exact in 64 bits */

static pthread_once_t c_locale_once = PTHREAD_ONCE_INIT;
static locale_t c_locale;

static void open_c_locale(void) {
    c_locale = newlocale(LC_ALL_MASK, "C", NULL);
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool may_be_grouped(const char *digits, const char *mark, const char *end) {
    return mark && mark > digits && mark - digits <= 3 && (end - mark == 4) & (*digits != '0');
}

/* Clinger's fast path: where the digits and a power of ten are both exact, their product or quotient is
 * correctly rounded. A long double holds all the digits that NumPy and pandas write, but is rounded again to
 * a double, which can go wrong only from exactly halfway between two. */
static inline bool scale_exactly(uint64_t digits, int exponent, double *out_value) {
    static const double powers[] = {1,    1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    const int last = TG_COUNT_OF(powers) - 1, size = abs(exponent);
    if (digits <= UINT64_C(1) << DBL_MANT_DIG && size <= last) {
        *out_value = exponent > 0 ? (double)digits * powers[size] : (double)digits / powers[size];
        return true;
    }
    if (LDBL_MANT_DIG < 64 || size > MOST_EXACT_POWER) return false;
    long double power = size <= last ? powers[size] : (long double)powers[last] * powers[size - last];
    long double wide = exponent > 0 ? (long double)digits * power : (long double)digits / power;
    *out_value = (double)wide;
    long double mirrored = wide + (wide - *out_value);
    return mirrored == *out_value || mirrored != (double)mirrored;
}

/* Appends to `*digits`, which may wrap, and gives their end. */
static inline const char *read_digits(const char *at, uint64_t *digits) {
    for (; is_digit(*at); at++) *digits = 10 * *digits + (uint64_t)(*at - '0');
    return at;
}

/* What programs write: a minus, digits with a mark, and a small exponent. It is five times as fast as strtod.
 */
static inline __attribute__((always_inline)) bool parse_usual(const char *text, tg_decimal *out_number) {
    const bool is_negative = *text == '-';
    const char *first = text + is_negative;
    uint64_t digits = 0;
    const char *at = read_digits(first, &digits);
    const char *mark = (*at == '.' || *at == ',') && is_digit(at[1]) ? at : NULL;
    if (mark) at = read_digits(mark + 1, &digits);
    if (at == first || at - first > LONGEST_USUAL) return false;
    if (at - first > MOST_EXACT_DIGITS) {
        const char *significant = first + strspn(first, "0.,");
        if (at - significant - (mark && mark > significant) > MOST_EXACT_DIGITS) return false;
    }
    int exponent = mark ? (int)(mark + 1 - at) : 0;
    const bool is_grouped = !*at && may_be_grouped(first, mark, at);
    if (*at == 'e' || *at == 'E') {
        const char *sign = at + 1, *start = sign + (*sign == '-' || *sign == '+');
        uint64_t size = 0;
        at = read_digits(start, &size);
        if (at == start || at - start > 3) return false;
        exponent += *sign == '-' ? -(int)size : (int)size;
    }
    double value = 0;
    if (*at || !scale_exactly(digits, exponent, &value)) return false;
    /* A branch on the sign would be mispredicted for every other number. */
    *out_number = (tg_decimal){value * (1 - 2 * is_negative), .may_be_grouped = is_grouped};
    if (mark) out_number->mark = *mark;
    return true;
}

static bool parse_any(const char *text, tg_decimal *out_number) {
    char plain[LONGEST_NUMBER]; /* as C spells it */
    char *end = plain;
    const char *point = NULL;
    out_number->mark = 0;
    for (const char *at = text; *at; at++, end++) {
        if (end + 1 == plain + sizeof plain) return false;
        *end = *at;
        if (is_digit(*at) || *at == '-' || *at == '+' || *at == 'e' || *at == 'E') continue;
        if (*at == '.' || (*at == ',' && is_digit(at[1]))) {
            out_number->mark = *at;
            *end = '.';
            point = end;
        } else if (strncmp(at, MINUS_SIGN, strlen(MINUS_SIGN)) == 0) {
            *end = '-';
            at += strlen(MINUS_SIGN) - 1;
        } else {
            return false; /* strtod would take spaces, NaN, infinity and hexadecimal */
        }
    }
    *end = '\0';
    const char *digits = plain + (*plain == '+' || *plain == '-');
    out_number->may_be_grouped = may_be_grouped(digits, point, end) && !strpbrk(point, "eE");
    pthread_once(&c_locale_once, open_c_locale);
    char *rest = NULL;
    out_number->value = strtod_l(plain, &rest, c_locale);
    return rest == end && end > plain;
}

bool tg_decimal_parse(const char *text, tg_decimal *out_number) {
    return parse_usual(text, out_number) || parse_any(text, out_number);
}

int32_t tg_decimal_parse_floats(const char *const *texts, int32_t count, char mark, float *out_values) {
    for (int32_t i = 0; i < count; i++) {
        tg_decimal number;
        if (!parse_usual(texts[i], &number) || (number.mark && number.mark != mark) ||
            fabs(number.value) > FLT_MAX)
            return i;
        out_values[i] = (float)number.value;
    }
    return count;
}

/* Spreadsheets also use a no-break space, or a narrow one. */
bool tg_decimal_is_grouped(const char *text) {
    regex_t grouped;
    if (regcomp(&grouped,
                "^([-+]|" MINUS_SIGN ")?[0-9]{1,3}"
                "((,[0-9]{3})+(\\.[0-9]*)?|(\\.[0-9]{3})+(,[0-9]*)?|"
                "(([ ']|\xC2\xA0|\xE2\x80\xAF)[0-9]{3})+([.,][0-9]*)?)$",
                REG_EXTENDED | REG_NOSUB) != 0)
        return false;
    bool matches = regexec(&grouped, text, 0, NULL, 0) == 0;
    regfree(&grouped);
    return matches;
}
