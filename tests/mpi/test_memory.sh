#!/usr/bin/env bash
# A rank needs no more memory to draw, save or resume its tensors than to train them, however large one is.
# shellcheck source=tests/mpi/common.sh
source "$TEGULA_SOURCE/tests/mpi/common.sh"
need_mpi
command -v python3 >/dev/null || exit 77
# A sanitizer has memory of its own, and keeps what is freed.
if grep -qa '__[at]san_init' "$tegula"; then exit 77; fi

# peak ARGUMENTS... gives the larger of two ranks' peaks, in MiB.
peak() {
    start -n 2 python3 -Sc 'import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
os.write(1, b"peak %d\n" % (usage.ru_maxrss >> 10))
sys.exit(status != 0)' "$tegula" train "$@" --data synthetic --replicas 2 --micro-batch 1 --workers 1
    ends 0
    awk '$1 == "peak" && $2 > most { most = $2 } END { print most }' out
}

# Of its 76 MiB, one weight has 64. A rank holds them, their gradients and half of two moments.
model=mlp:layers=2,width=4096
allowed=$((3 * 77 + 60))
for flags in "--steps 1 --save weights.safetensors --checkpoint run" "--steps 3 --checkpoint run --checkpoint-every 1 --resume"; do
    # shellcheck disable=SC2086
    used=$(peak "$model" $flags)
    ((used > 3 * 76 && used <= allowed)) || fail "a rank took $used MiB with $flags, and may take $allowed"
done
