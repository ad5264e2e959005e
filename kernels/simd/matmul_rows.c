#include "kernels/simd/matmul_rows.h"

#include "kernels/simd/zero_rows.h"

/* Listed terms have to be copied, and listed rows cost a little in each register block. */
enum { TERMS_FOR_ONE_LEFT_OUT = 16, ROWS_FOR_ONE_LEFT_OUT = 64 };

/* A row of A and C, or under a transposed A a term. */
TG_INLINE bool is_zero_row(const product *p, int64_t row) {
    if (p->arguments->transpose_a)
        return is_zeros(element_at(&p->b, row, 0), p->n) || is_zeros(element_at(&p->a, row, 0), p->m);
    return is_zeros(element_at(&p->a, row, 0), p->k);
}

TG_INLINE bool is_masked(const product *p, int64_t row) {
    return p->live && p->live[row] == 0;
}

/* Whether a sample is zeros that the mask does not tell of. */
static bool has_zero_sample(const product *p, int64_t count) {
    for (uint32_t sample = 0; sample < ROW_SAMPLES; sample++) {
        const int64_t row = sampled_row(sample, count);
        if (!is_masked(p, row) && is_zero_row(p, row)) return true;
    }
    return false;
}

double tg_list_live_rows(product *p, int32_t *list) {
    const tg_matmul_arguments *arguments = p->arguments;
    const bool lists_terms = arguments->transpose_a;
    const int64_t count = lists_terms ? p->k : p->m;
    /* Only a B that is copied anyway can be gathered on the way. */
    const bool can_gather =
        !arguments->transpose_b && !arguments->packed_b && tg_matmul_copies_b(arguments, p->m);
    if (p->k == 0 || count > INT32_MAX || (lists_terms && !can_gather)) return 0;
    const bool searches = has_zero_sample(p, count);
    if (!p->live && !searches) return 0;
    int64_t live = 0;
    for (int64_t row = 0; row < count; row++) {
        const bool is_dead = is_masked(p, row) || (searches && is_zero_row(p, row));
        const int64_t place = is_dead ? count - 1 - (row - live) : live++;
        list[place] = (int32_t)row;
    }
    if ((count - live) * (lists_terms ? TERMS_FOR_ONE_LEFT_OUT : ROWS_FOR_ONE_LEFT_OUT) < count) return 0;
    *(lists_terms ? &p->terms : &p->rows) = list;
    *(lists_terms ? &p->k : &p->live_count) = live;
    return 1 - (double)live / (double)count;
}
