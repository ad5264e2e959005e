#include "kernels/fused_map.h"

#include "kernels/binary.h"
#include "kernels/channel_norm.h"
#include "kernels/unary.h"

#define LIST_KERNEL(name) &tg_kernel_##name,

int32_t tg_fusible_index(const tg_kernel *kernel) {
    static const tg_kernel *const kernels[] = {TG_FUSIBLE_KERNELS(LIST_KERNEL) NULL};
    for (int32_t i = 0; kernels[i]; i++)
        if (kernels[i] == kernel) return i;
    return -1;
}
