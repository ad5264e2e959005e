#!/usr/bin/env bash
# What goes wrong on one rank ends the whole job, with the cause, and leaves the last checkpoint whole.
# shellcheck source=tests/mpi/common.sh
source "$TEGULA_SOURCE/tests/mpi/common.sh"
need_mpi

one_hot_rows 40 200 images labels
one_hot_rows 20 200 fewer-images fewer-labels
pair=("$tegula" train --replicas 2 --micro-batch 2 --steps 3)
data=(--data x=images --data y=labels)

# as_rank NUMBER COMMAND... sets what that rank of start_pair runs. mpirun's own colon crashes Open MPI 5.0.7.
as_rank() {
    echo "exec $(printf '%q ' "${@:2}")" >"rank.$1"
}

start_pair() {
    # shellcheck disable=SC2016  # each rank expands it
    start -n 2 bash -c 'source "./rank.$OMPI_COMM_WORLD_RANK"'
}

# differ CAUSE ARGUMENTS... gives rank 1 other arguments than rank 0.
differ() {
    as_rank 0 "${pair[@]}" tiny "${data[@]}"
    as_rank 1 "${pair[@]}" "${@:2}"
    start_pair
    ends 2
    says_once "$1"
    [[ ! -s out ]] || fail "a refusal printed a result"
}

differ "rank 1: absent: cannot open it" tiny --data x=absent --data y=labels
differ "disagree on --lr: rank 0 has no such flag, but rank 1 has 0.5" tiny "${data[@]}" --lr 0.5
differ "rank 0 has 40 rows, but rank 1 has 20 rows" tiny --data x=fewer-images --data y=fewer-labels
one_hot_rows 40 100 other-images other-labels
differ "rank 1 has other rows than rank 0" tiny --data x=other-images --data y=labels
differ "rank 1: " tiny "${data[@]}" --no-such-flag
as_rank 0 "${pair[@]}" tiny --data synthetic
as_rank 1 "${pair[@]}" mlp --data synthetic
start_pair
ends 2
says_once "disagree on the model"
exits 0 topology
if ! grep -qw plain out; then
    as_rank 0 "${pair[@]}" tiny "${data[@]}"
    as_rank 1 env TEGULA_ISA=plain "${pair[@]}" tiny "${data[@]}"
    start_pair
    ends 2
    says_once "disagree on the instruction set"
fi

on 3 2 train tiny --data synthetic --replicas 2
says_once "tegula: 3 ranks cannot share 2 replicas x 1 devices"
on 2 1 train tiny "${data[@]}" --replicas 2 --micro-batch 2 --steps 50 --lr 1e38
says_once "tegula: the loss is"
# Rank 0 fails alone, while the other waits for its messages.
echo x >taken
on 2 2 train tiny --data synthetic --replicas 2 --checkpoint taken
says_once "rank 0: taken exists"
on 2 1 train tiny --data synthetic --replicas 2 --steps 5000 --log /dev/full --save w.npz
says_once "rank 0: cannot write /dev/full"
[[ -s w.npz ]] || fail "the log cost the training"
ln -s /dev/full full.npz
on 2 1 train tiny --data synthetic --replicas 2 --steps 5 --save full.npz
says_once "is in full.step-5.safetensors"

# A signal to one rank, with --save alone; and checkpoints by the clock.
start -n 2 "${noting_pid[@]}" "$tegula" train tiny --data synthetic --replicas 2 --steps 1e15 --log log --save kept.npz
await_file log
kill -HUP "$(<pid.1)"
ends 75
says_once "is in kept.step-$(wc -l <log).safetensors"
start -n 2 "${noting_pid[@]}" "$tegula" train tiny --data synthetic --replicas 2 --steps 1e15 --checkpoint timed --checkpoint-every 0.2s
await_file timed
kill -TERM "$(<pid.0)"
ends 75

# A rank that can write neither its tensors nor its receipt is not waited for until the timeout.
start -n 2 "${noting_pid[@]}" "$tegula" train tiny --data synthetic --replicas 2 --steps 1e15 --checkpoint limited --checkpoint-every 100 --timeout 0
await_file limited
prlimit --pid "$(<pid.1)" --fsize=0
ends 1
holds err "File too large"
exits 0 train tiny --data synthetic --checkpoint limited --resume --steps 1
holds err "resuming from limited"

endless=("$tegula" train "$small_gpt" --data synthetic --devices 4 --accumulate 4 --micro-batch 1 --checkpoint run)
# lose_rank SIGNAL
lose_rank() {
    rm -f run
    start -n 4 "${noting_pid[@]}" "${endless[@]}" --steps 1000000 --checkpoint-every 2 --timeout 3
    await_file run
    kill "-$1" "$(<pid.2)"
    ends failure
    cp err cause
    exits 0 "${endless[@]:1}" --resume --steps 1
    holds err "resuming from run"
}

# Ranks that wait for a stopped one sleep, and go on when it does.
cpu_ticks() {
    awk '{ ticks += $14 + $15 } END { print ticks }' "/proc/$(<pid.0)/stat" "/proc/$(<pid.3)/stat"
}
start -n 4 "${noting_pid[@]}" "${endless[@]}" --steps 1000000 --checkpoint-every 2
await_file run
kill -STOP "$(<pid.2)"
sleep 0.3
before=$(cpu_ticks)
sleep 1
used=$(($(cpu_ticks) - before))
kill -CONT "$(<pid.2)"
kill -USR1 "$(<pid.0)"
ends 75
true_that "$used < 0.3 * $(getconf CLK_TCK)"

# A job that is suspended as a whole has not timed out, though a rank was waiting.
rm -f run
start -n 4 "${noting_pid[@]}" "${endless[@]}" --steps 1000000 --checkpoint-every 2 --timeout 3
await_file run
kill -STOP "$(<pid.2)"
sleep 0.2
kill -STOP "$(<pid.0)" "$(<pid.1)" "$(<pid.3)"
sleep 3.5
kill -CONT "$(<pid.0)" "$(<pid.1)" "$(<pid.3)"
sleep 0.2
kill -CONT "$(<pid.2)"
kill -USR1 "$(<pid.0)"
ends 75

lose_rank KILL
holds cause "rank 2"
lose_rank STOP
holds cause "rank 2 does not answer"
grep -qE "rank [013] waits (for|to send) .* (from|to) rank 2" cause || fail "nobody says that it waits for rank 2"
