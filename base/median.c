#include "base/median.h"

#include <stdlib.h>

static int compare_reals(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double tg_median(double *values, int32_t count) {
    if (count == 0) return 0;
    qsort(values, (size_t)count, sizeof *values, compare_reals);
    return values[(count - 1) / 2];
}
