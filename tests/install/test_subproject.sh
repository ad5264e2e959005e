#!/usr/bin/env bash
# A project that takes Tegula with FetchContent keeps its own build type, tests and installation.
# With the argument "build" it is compiled and run too, which takes minutes.
# shellcheck source=tests/cli/common.sh
source "$(dirname "$0")/../cli/common.sh"
grep -q '^TEGULA_SANITIZE:STRING=.' "$TEGULA_BUILD/CMakeCache.txt" && exit 77
command -v git >/dev/null && git -C "$TEGULA_SOURCE" ls-files --error-unmatch CMakeLists.txt &>/dev/null || exit 77

# A repository of the files as they are now, committed or not.
touch out err
git init -q origin
git -C "$TEGULA_SOURCE" ls-files -z --cached --others --exclude-standard |
    tar -C "$TEGULA_SOURCE" --null --ignore-failed-read -T - -c | tar -C origin -x
git -C origin add .
git -C origin -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false commit -qm Tegula
git -C origin tag --no-sign tested

mkdir parent
cp "$TEGULA_SOURCE/examples/spirals.c" parent
cat >parent/CMakeLists.txt <<EOF
cmake_minimum_required(VERSION 3.18)
project(parent C)
enable_testing()
include(FetchContent)
FetchContent_Declare(tegula GIT_REPOSITORY "file://$PWD/origin" GIT_TAG tested)
FetchContent_MakeAvailable(tegula)
add_executable(spirals spirals.c)
target_link_libraries(spirals tegula::tegula m)
install(FILES spirals.c TYPE DATA)
EOF
onnx_proto=$(sed -n 's/^TEGULA_ONNX_PROTO:[A-Z]*=//p' "$TEGULA_BUILD/CMakeCache.txt")
cmake -S parent -B built -G 'Unix Makefiles' -DTEGULA_MPI=OFF -DTEGULA_ONNX_PROTO="$onnx_proto" "${@:2}" >out

grep -qx 'CMAKE_BUILD_TYPE:STRING=' built/CMakeCache.txt || fail "the parent's build type was set"
holds built/_deps/tegula-build/CMakeFiles/tegula_plain.dir/flags.make -O3
! grep -E -- '-O3|-W|-std|-D' built/CMakeFiles/spirals.dir/flags.make || fail "the parent got Tegula's flags"
[[ ! -e built/compile_commands.json && ! -e built/CPackConfig.cmake ]] || fail "the parent's build has Tegula's files"
(cd built && ctest -N) >out
holds out 'Total Tests: 0'
cmake --install built --prefix prefix >out
[[ $(find prefix -type f) == prefix/share/spirals.c ]] || fail "the parent installs more than its own"

[[ ${1:-} == build ]] || exit 0
cmake --build built --parallel "$(nproc)" >out
built/spirals >out
tegula=built/_deps/tegula-build/tegula
exits 0 train mlp --data synthetic --steps 20 --json
true_that "$(field loss) < 2"
OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0 refuses "built without MPI" train tiny --data synthetic --replicas 2
