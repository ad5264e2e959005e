/* Narrow forms: a product's operands as pairs of 16-bit values, for the instructions that multiply two pairs
 * in each lane.
 *
 * A line is a row of A or a column of B. Its terms are cut into runs, and each run of each line is narrowed
 * by itself. In int16 a run has a scale, which brings its 2-norm under the root of 2^31: by the
 * Cauchy-Schwarz inequality, no sum of two runs' products then overflows an int32. The integers and the
 * scales are the same on every instruction set. The scale of a run with an infinity, or with a value above
 * 2^100, is infinite, and that of any other run with a NaN is NaN.
 *
 * A form is made of int32 words. Word i of a run holds its terms 2i and 2i + 1, and word `run` / 2 its f32
 * scale. All else is zeros.
 *
 *     as rows, for A      [..., runs, lines, tg_narrow_row_words(run)]
 *     as panels, for B    [..., runs, panels, tg_narrow_panel_words(run) * panel], with lines across a panel
 */
#ifndef TG_KERNELS_NARROW_H
#define TG_KERNELS_NARROW_H

#include "kernels/kernel.h"

/* How a product multiplies. Its sums are f32 in any case, and AMX takes the forms of bf16. */
typedef enum tg_method {
    TG_METHOD_F32,
    TG_METHOD_INT16,
    TG_METHOD_BF16,
    TG_METHOD_AMX,
    TG_METHOD_COUNT
} tg_method;

const char *tg_method_name(tg_method method);
/* Its nominal rate on this CPU, by feature bits, as a multiple of f32's; 0 if it gains nothing. */
double tg_method_speedup(tg_method method, tg_isa isa);
/* Whether, under that instruction set, this CPU multiplies and adds pairs of int16 in one instruction. */
bool tg_isa_has_vnni(tg_isa isa);
/* Whether it also has more vector adders than multipliers, which Winograd's inner product needs. */
bool tg_isa_gains_by_winograd(tg_isa isa);
/* Whether AMX may be used. The first call asks Linux for its registers, for the whole process, and checks a
 * known answer. */
bool tg_amx_is_ready(void);
bool tg_amx_gives_known_answer(void);

/* Longer runs convert their sums less often, but an outlier costs more terms their low bits. */
enum { TG_LONGEST_RUN = 256, TG_RUN_GRANULE = 16 };

/* An integer of a panel takes 15 bits, so that it can be added to most of a row's. */
enum { TG_MOST_IN_PANEL = 0x3fff };

/* A row has a cache line for its scale, which also keeps rows from being a power of two apart. */
enum { TG_NARROW_SPARE_WORDS = 16 };
static inline int64_t tg_narrow_row_words(int64_t run) {
    return run / 2 + TG_NARROW_SPARE_WORDS;
}

static inline int64_t tg_narrow_panel_words(int64_t run) {
    return run / 2 + 1;
}

/* MATRIX is f32, f16 or bf16, and may be packed as kernels/matmul.h describes. A block starts at a run and a
 * panel. LIVE is optional: f32, 0 for the rows of MATRIX to leave out. Lines that are left out are zeros.
 * Terms that are left out take no place: those that remain move to the front of their run. */
enum { TG_NARROW_MATRIX, TG_NARROW_LIVE, TG_NARROW_FORM };
typedef struct tg_narrowing {
    tg_method method;
    int32_t run;   /* a multiple of TG_RUN_GRANULE */
    int32_t panel; /* a multiple of 16, or 0 for rows */
    bool terms_are_rows, is_packed;
} tg_narrowing;

extern const tg_kernel tg_kernel_narrow;
/* Where terms are rows, it takes this many lines together. */
enum { TG_NARROW_STRIP = 64 };

/* Takes MATRIX, not packed, and LIVE, and writes f32 [rows]: 0 for a row that is left out or is zeros,
 * else 1. */
extern const tg_kernel tg_kernel_nonzero_rows;

#endif
