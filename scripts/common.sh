# What the scripts share: installing packages, and building. Source it from the project's root.
# shellcheck shell=bash

build=${TEGULA_BUILD:-build}
# shellcheck disable=SC2034  # read by the scripts that need Python
parity=${TEGULA_PARITY:-$HOME/.cache/tegula/parity}
# shellcheck disable=SC2034  # likewise
newest_onnx=${TEGULA_NEWEST_ONNX:-$HOME/.cache/tegula/newest-onnx}
# shellcheck disable=SC2034  # likewise
pytorch_environments=${TEGULA_PYTORCH:-$HOME/.cache/tegula/pytorch}
job_count=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)

build_packages=(build-essential cmake ninja-build pkg-config libhwloc-dev libcmocka-dev zlib1g-dev
    libjansson-dev libzip-dev libdeflate-dev libcsv-dev libunistring-dev libfp16-dev libprotobuf-c-dev
    protobuf-c-compiler libonnx-dev libopenmpi-dev openmpi-bin)

say() {
    printf '== %s\n' "$*" >&2
}

die() {
    say "$@"
    exit 1
}

as_root() {
    if [[ $(id -u) == 0 ]]; then
        "$@"
    else
        command -v sudo >/dev/null && sudo "$@"
    fi
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@" >&2
}

# Installs what the build needs and the packages given, and touches nothing when they are all there. When it
# cannot, it says what is missing and goes on, since the same software may have been installed another way.
install_packages() {
    local wanted=("${build_packages[@]}" "$@") missing=() package
    if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
        say "This is not Debian or Ubuntu. Install your system's equivalents of: ${wanted[*]}"
        return
    fi
    for package in "${wanted[@]}"; do
        [[ $(dpkg-query -W -f '${db:Status-Abbrev}' "$package" 2>/dev/null) == *[ih]i* ]] || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    say "Installing ${missing[*]}"
    apt_get update || true # one broken source need not stop the others
    apt_get install -y --no-install-recommends "${missing[@]}" ||
        say "Could not install them. If what follows fails, run as root: apt-get install ${missing[*]}"
}

# configure FOLDER [CMAKE FLAGS]. A folder that exists keeps its generator.
configure() {
    local folder=$1
    shift
    if [[ ! -e $folder/CMakeCache.txt ]] && command -v ninja >/dev/null; then
        set -- -G Ninja "$@"
    fi
    cmake -S . -B "$folder" --log-level=WARNING "$@" >&2
}

# configure_sanitized FOLDER SANITIZERS [CMAKE FLAGS]. -O1 compiles several times as fast as -O3 under a sanitizer,
# and still runs the kernels' tests quickly.
configure_sanitized() {
    configure "$1" -DTEGULA_SANITIZE="$2" -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1 -DTEGULA_BENCH=OFF "${@:3}"
}

# With Clang, so that one build serves the tests and the fuzzers.
configure_address_sanitized() {
    configure_sanitized "$1" address,undefined -DCMAKE_C_COMPILER=clang -DTEGULA_FUZZ=ON -DTEGULA_WERROR=ON
}

# compile FOLDER [TARGETS]
compile() {
    local folder=$1
    shift
    cmake --build "$folder" --parallel "$job_count" ${1:+--target} "$@" >&2
}

# run_tests FOLDER [CTEST FLAGS]
run_tests() {
    (cd "$1" && ctest --parallel "$job_count" --output-on-failure --no-tests=error "${@:2}")
}

build_command() {
    say "Building in $build"
    configure "$build"
    compile "$build" tegula_cli
}
