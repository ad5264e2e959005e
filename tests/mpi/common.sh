# What the tests over ranks share: starting a job on this machine, and finding its ranks.
# shellcheck shell=bash
# shellcheck source=tests/cli/common.sh
source "$TEGULA_SOURCE/tests/cli/common.sh"

need_mpi() {
    [[ -e $TEGULA_BUILD/libtegula_mpi.so ]] && command -v mpirun >/dev/null || exit 77
}

# Open MPI keeps what it allocates, and by default takes a second to look for networks and to end a job.
export ASAN_OPTIONS=detect_leaks=0 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_odls_base_sigkill_timeout=0
export OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo
mpirun=(mpirun --allow-run-as-root --oversubscribe --bind-to none)

job=
trap '[[ -z $job ]] || kill "$job" 2>/dev/null; rm -rf "$scratch"' EXIT

# start ARGUMENTS... runs mpirun in the background, with its two streams in the files out and err.
start() {
    rm -f pid.*
    timeout -k 5 120 "${mpirun[@]}" "$@" >out 2>err </dev/null &
    job=$!
}

# ends STATUS waits for it. "failure" stands for any status but 0 and that of running out of time.
ends() {
    local status=0
    wait "$job" || status=$?
    job=
    [[ $status == "$1" || ($1 == failure && $status != 0 && $status != 124) ]] ||
        fail "the job exited with $status, not $1"
}

# on RANKS STATUS ARGUMENTS... runs tegula on that many ranks.
on() {
    start -n "$1" "$tegula" "${@:3}"
    ends "$2"
}

# A prefix for a rank's command, which leaves its process's number in pid.RANK.
# shellcheck disable=SC2016,SC2034
noting_pid=(bash -c 'echo $$ >"pid.$OMPI_COMM_WORLD_RANK"; exec "$@"' -)

await_file() {
    local tries
    for ((tries = 0; tries < 1200; tries++)); do
        [[ ! -s $1 ]] || return 0
        sleep 0.05
    done
    fail "$1 did not appear"
}

says_once() {
    [[ $(grep -cF -- "$1" err) == 1 ]] || fail "err does not say once: $1"
}

# Tied weights, so that the first stage and the last share one.
# shellcheck disable=SC2034
small_gpt=gpt:layers=4,width=32,heads=2
