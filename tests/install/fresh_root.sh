#!/usr/bin/env bash
# The README's two commands work in a clone of the last commit on a minimal Debian root.
# It needs root, debootstrap and a Debian mirror, so it is no test of CTest's.
set -euo pipefail

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
debootstrap --variant=minbase "${TEGULA_DEBIAN:-stable}" "$root" >/dev/null
git clone --quiet "$TEGULA_SOURCE" "$root/root/tegula"
cp /etc/hosts "$root/etc"

# The mounts go away with their namespace.
# shellcheck disable=SC2016  # the inner shell expands it
unshare --mount bash -ec '
    for folder in proc sys dev; do mount --rbind "/$folder" "$0/$folder"; done
    chroot "$0" env -i HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin \
        bash -ec "cd /root/tegula; scripts/demo; scripts/test"' "$root"
