#!/usr/bin/env bash
# A step's messages grow as the logarithm of the replicas, and its bytes are twice the weights', as Open MPI's own
# monitoring counts them.
# shellcheck source=tests/mpi/common.sh
source "$TEGULA_SOURCE/tests/mpi/common.sh"
need_mpi
[[ $(ompi_info --param pml monitoring 2>/dev/null) == *monitoring* ]] || exit 77

model=mlp:layers=2,width=16
few=${FEW_RANKS:-3}

# count RANKS sets `messages` and `bytes` to the busiest rank's in a step: the difference of two runs.
count() {
    local steps
    for steps in 1 5; do
        start -n "$1" --mca pml ob1,monitoring --mca pml_monitoring_enable 1 --mca pml_monitoring_enable_output 3 \
            --mca pml_monitoring_filename "$PWD/sent-$1-$steps" --mca mpi_yield_when_idle 1 \
            "$tegula" train "$model" --data synthetic --replicas "$1" --micro-batch 1 --steps "$steps" \
            --iterations 1 --workers 1 --clip-norm 1
        ends 0
    done
    read -r messages bytes < <(awk '$1 == "E" { sign = FILENAME ~ /-5\./ ? 1 : -1; b[$2] += sign * $4; m[$2] += sign * $6 }
        END { for (r in b) { if (b[r] > bytes) bytes = b[r]; if (m[r] > messages) messages = m[r] }
              printf "%d %d\n", messages / 4, bytes / 4 }' sent-"$1"-*.prof)
    echo "$1 ranks: $messages messages and $bytes bytes"
}

exits 0 train "$model" --data synthetic --steps 1 --save weights.safetensors
weights=$(wc -c <weights.safetensors)
count "$few"
few_messages=$messages
count $((4 * few))
((few_messages > 0 && messages <= 2 * few_messages)) || fail "the messages went from $few_messages to $messages"
((bytes >= 3 * weights / 2 && 10 * bytes <= 22 * weights)) || fail "$bytes bytes for $weights of weights"
