#!/usr/bin/env bash
# Seeded mixtures of flags: plan and train take or refuse the same ones, and neither crashes.
# TEGULA_FUZZ_SEED and TEGULA_MIXTURES give others, and more.
# shellcheck source=tests/cli/common.sh
source "$(dirname "$0")/common.sh"
RANDOM=${TEGULA_FUZZ_SEED:-1}
count=${TEGULA_MIXTURES:-16}

# Adds one of its arguments to the flags, word by word.
choose() {
    local words choice=$((RANDOM % $# + 1))
    read -ra words <<<"${!choice}"
    flags+=("${words[@]}")
}

taken=0
for ((i = 0; i < count; i++)); do
    flags=()
    choose mlp:layers=4,width=200 cnn:width=8,image=12 resnet20:width=8,image=8 unet:width=8,image=16 \
        {gpt,llama,bert}:layers=2,width=32,heads=2,context=16,classes=100
    choose "--micro-batch "{1,3,8}
    choose "" "--accumulate "{2,4}
    choose "" "--replicas "{2,3} "--replicas 2 --shard weights"
    choose "" "" "--tensor-parallel 2" "--devices 2" "--devices 2 --schedule "{gpipe,zb-h1}
    choose "" "" --recompute "--offload "{optimizer,weights,activations}
    choose "" "" "--precision "{bf16,f16} "--weight-precision bf16" "--matmul-precision medium"
    choose "" "--optimizer "{adamw,lamb} "--clip-norm 1"
    choose "" "" "" "--exchange isolated" "--target "{ipu-mk2,a100}" --tiles 8 --tile-memory 64M"

    status=0
    "$tegula" plan "${flags[@]}" >out 2>err || status=$?
    [[ $status == [02] ]] || fail "tegula plan ${flags[*]} exited with $status"
    rm -rf profile
    exits "$status" train "${flags[@]}" --data synthetic --steps 2 --profile profile --json
    ((status == 0)) || continue
    [[ $(field loss) =~ ^[0-9] ]] || fail "${flags[*]} gives the loss $(field loss)"
    taken=$((taken + 1))
done
true_that "$taken > $count / 2"
