#!/usr/bin/env bash
# What is installed works outside the checkout: the headers, the library, both ways of finding it, the manual, the
# completion and the Debian package.
# shellcheck source=tests/mpi/common.sh
source "$TEGULA_SOURCE/tests/mpi/common.sh"
grep -q '^TEGULA_SANITIZE:STRING=.' "$TEGULA_BUILD/CMakeCache.txt" && exit 77

touch err
cmake --install "$TEGULA_BUILD" --prefix "$scratch/a prefix" >out
ln -s "a prefix" prefix
prefix=$scratch/prefix
library=$(find "$prefix/" -name libtegula.so)

for header in "$prefix"/include/tegula/*.h; do
    name=$(basename "$header")
    [[ $name == tegula.h ]] || holds "$prefix/include/tegula/tegula.h" "tegula/$name"
    cc -std=c11 -Wall -Wextra -Wpedantic -Werror -I"$prefix/include" -fsyntax-only -x c "$header"
done
readelf -d "$library" >out
holds out 'libtegula.so.0'
nm -D --defined-only "$library" | awk '{ print $3 }' >symbols
grep -v '^tg_' symbols >out && fail "symbols without the prefix are exported"

# C++ links to every function that the headers declare.
{
    echo '#include <tegula/tegula.h>'
    echo 'void (*const functions[])() = {'
    sed 's/.*/reinterpret_cast<void (*)()>(\&&),/' symbols
    echo '};'
    echo 'int main(int argc, char **) { return functions[argc] == nullptr; }'
} >all.cpp
export PKG_CONFIG_PATH=${library%/*}/pkgconfig LD_LIBRARY_PATH=${library%/*}
read -ra flags < <(pkg-config --cflags --libs tegula)
c++ -std=c++11 -Wall -Wextra -Werror all.cpp "${flags[@]}" -o all
./all

mkdir project
cp "$prefix"/share/doc/tegula/examples/*.c project
has_mpi=
[[ -e $TEGULA_BUILD/libtegula_mpi.so ]] && command -v mpicc >/dev/null && command -v mpirun >/dev/null && has_mpi=yes
[[ $has_mpi ]] || rm project/mpi_*.c
cat >project/CMakeLists.txt <<'EOF'
cmake_minimum_required(VERSION 3.18)
project(examples C)
find_package(tegula 0.1 REQUIRED)
file(GLOB sources *.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} tegula::tegula m)
  if(name MATCHES "^mpi_")
    find_package(MPI REQUIRED)
    target_link_libraries(${name} MPI::MPI_C)
  endif()
endforeach()
EOF
for source in project/*.c; do
    compiler=cc
    [[ $source != */mpi_* ]] || compiler=mpicc
    "$compiler" "$source" "${flags[@]}" -lm -o "${source%.c}"
done
project/cg >out
cmake -S project -B found -DCMAKE_PREFIX_PATH="$prefix" >out
cmake --build found >out
LD_LIBRARY_PATH='' found/cg >out
if [[ $has_mpi ]]; then
    LD_LIBRARY_PATH='' start -n 4 found/mpi_rates
    ends 0
fi
read -ra flags < <(pkg-config --static --cflags --libs tegula)
cc project/cg.c "${flags[@]/-ltegula/-l:libtegula.a}" -o static
LD_LIBRARY_PATH='' ./static >out

holds "$prefix/share/man/man1/tegula.1" '\-\-micro\-batch'
cmp "$prefix/share/bash-completion/completions/tegula" "$TEGULA_SOURCE/packaging/completion.bash"

if command -v dpkg-shlibdeps >/dev/null && command -v file >/dev/null; then
    cpack --config "$TEGULA_BUILD/CPackConfig.cmake" -B package >out
    dpkg-deb --field package/tegula_*.deb Depends >out
    for package in libc6 libhwloc libjansson libzip zlib libdeflate libprotobuf-c libcsv libunistring ${has_mpi:+mpi}; do
        holds out "$package"
    done
    dpkg-deb --extract package/tegula_*.deb root
    tegula=root/usr/bin/tegula
    exits 0 train mlp --data synthetic --steps 20 --json
    true_that "$(field loss) < 2"
    [[ ! $has_mpi ]] || LD_LIBRARY_PATH='' on 2 0 train tiny --data synthetic --replicas 2
fi
