#!/usr/bin/env bash
# Includes point one way, as docs/architecture.md says.
set -euo pipefail
cd "$TEGULA_SOURCE"

status=0
# may_include FOLDER OTHERS...: besides the public headers, FOLDER includes only those of OTHERS.
may_include() {
    local IFS='|' found
    found=$(grep -rnE --include='*.[ch]' '^\s*#\s*include\s+("|<tegula/)' "$1")
    if grep -vE "include\s+[\"<](tegula|${*:2})/" <<<"$found"; then
        echo "$1 may include only: ${*:2}"
        status=1
    fi
}
may_include include tegula
may_include base base
for folder in kernels tiles scheduler comm; do may_include $folder base $folder; done
may_include cli cli
may_include examples tegula

# only_in HEADER FOLDER
only_in() {
    local users
    users=$(grep -rlE --include='*.[ch]' "^\s*#\s*include\s+<$1>" include base kernels tiles scheduler comm runtime cli)
    if grep -vE "^($2)/" <<<"$users"; then
        echo "only $2 may include $1"
        status=1
    fi
}
only_in mpi.h comm/mpi

if grep -rnE --include='*.[ch]' '#\s*include\s+"(cli|tests|bench)/' runtime; then
    echo "runtime may not include its clients"
    status=1
fi
if grep -rnE --include='*.[ch]' '#\s*include\s+(<pthread\.h>|"base/(alloc|thread)\.h")' kernels; then
    echo "kernels have no threads and no allocation"
    status=1
fi
exit $status
