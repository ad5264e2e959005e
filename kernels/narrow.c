/* Which narrow products a CPU has, and what they gain. */
#include "kernels/narrow.h"

#include <stdatomic.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

typedef struct features {
    bool avx512_vnni, avx_vnni, vaes, amx_bf16, sse4a;
} features;

static features read_features(void) {
    features found = {0};
#ifdef __x86_64__
    enum { VAES = 1 << 9, AVX512_VNNI = 1 << 11, AMX_BF16 = 1 << 22, AVX_VNNI = 1 << 4, SSE4A = 1 << 6 };
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return found;
    found = (features){.avx512_vnni = ecx & AVX512_VNNI, .vaes = ecx & VAES, .amx_bf16 = edx & AMX_BF16};
    if (eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx)) found.avx_vnni = eax & AVX_VNNI;
    if (__get_cpuid(0x80000001, &eax, &ebx, &ecx, &edx)) found.sse4a = ecx & SSE4A;
#endif
    return found;
}

const char *tg_method_name(tg_method method) {
    static const char *const names[TG_METHOD_COUNT] = {"f32", "int16", "bf16", "amx-bf16"};
    return names[method];
}

bool tg_isa_has_vnni(tg_isa isa) {
    const features cpu = read_features();
    return isa == TG_ISA_AVX512 ? cpu.avx512_vnni : isa == TG_ISA_AVX2 && cpu.avx_vnni;
}

/* For 256 bits, all cores with AVX-VNNI have three or four adders. For 512 only AMD's do, which have SSE4a.
 */
bool tg_isa_gains_by_winograd(tg_isa isa) {
    return tg_isa_has_vnni(isa) && (isa == TG_ISA_AVX2 || read_features().sse4a);
}

static bool start_amx(void) {
#ifdef __x86_64__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return read_features().amx_bf16 && tg_isa_is_available(TG_ISA_AVX512) &&
           syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0 &&
           tg_amx_gives_known_answer();
#else
    return false;
#endif
}

/* Threads that race here come to the same answer. */
bool tg_amx_is_ready(void) {
    enum { UNKNOWN, READY, UNUSABLE };
    static atomic_int state;
    if (atomic_load(&state) == UNKNOWN) atomic_store(&state, start_amx() ? READY : UNUSABLE);
    return atomic_load(&state) == READY;
}

double tg_method_speedup(tg_method method, tg_isa isa) {
    const features cpu = read_features();
    /* A quarter of its published peak, since its operands must come through the same caches. */
    if (method == TG_METHOD_AMX) return isa == TG_ISA_AVX512 && cpu.amx_bf16 ? 4 : 0;
    /* The cores that have AMX run vdpbf16ps at half the rate of f32. */
    if (method == TG_METHOD_BF16) return tg_isa_multiplies_bf16(isa) && !cpu.amx_bf16 ? 2 : 0;
    if (method == TG_METHOD_F32) return 1;
    if (tg_isa_has_vnni(isa)) return 2;
    /* vpmaddwd needs an addition, so it gains only with two multipliers and a third port. All cores with VAES
     * have those, from Zen 3 and Ice Lake on, for 256 bits. */
    return isa == TG_ISA_AVX2 && cpu.vaes ? 1.5 : 0;
}
