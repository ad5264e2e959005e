#!/usr/bin/env bash
# 'pip install' into a new environment gives a package and a command that work away from the checkout.
# It builds the library again and needs a package index, so it is no test of CTest's.
# shellcheck source=tests/mpi/common.sh
source "$TEGULA_SOURCE/tests/mpi/common.sh"

touch out err
python3 -m venv environment
environment/bin/pip install --quiet "$TEGULA_SOURCE"
cat >train.py <<'EOF'
import sys
import tegula

assert tegula.__file__.startswith(sys.prefix), tegula.__file__
trainer = tegula.Executor(tegula.open_model("mlp:width=32"), replicas=2)
batch = {name: array[:256] for name, array in trainer.synthetic_data().items()}
losses = [float(trainer(batch)["loss"].mean()) for _ in range(20)]
assert losses[-1] < losses[0] - 0.1, losses
EOF
python=(env -u TEGULA_BUILD -u PYTHONPATH "$(realpath environment)/bin/python")
"${python[@]}" train.py
tegula=$PWD/environment/bin/tegula
exits 0 train tiny --data synthetic

[[ -e $TEGULA_BUILD/libtegula_mpi.so ]] || exit 0
on 2 0 train tiny --data synthetic --replicas 2
start -n 2 "${python[@]}" train.py
ends 0
