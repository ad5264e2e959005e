#!/usr/bin/env bash
# A stored profile can still be compared.
# shellcheck source=tests/cli/common.sh
source "$(dirname "$0")/../cli/common.sh"

exits 0 compare "$TEGULA_SOURCE/tests/stored/profile-1.json" "$TEGULA_SOURCE/tests/stored/profile-1.json"
holds out step
