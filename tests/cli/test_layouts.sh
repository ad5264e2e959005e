#!/usr/bin/env bash
# Each flag of the machine, the pipeline and the optimiser has its effect, and those that must change no bit do not.
# shellcheck source=tests/cli/common.sh
source "$(dirname "$0")/common.sh"

model=mlp:layers=4,width=16,image=4
train=(train "$model" --data synthetic --steps 3 --micro-batch 3 --accumulate 4 --optimizer sgd --lr 0.1 --devices 2)

# same_weights_with|other FLAGS... compares the weights with those of the first run.
same_weights_with() {
    exits 0 "${train[@]}" "$@" --save end.safetensors
    cmp -s first.safetensors end.safetensors || fail "$* changed the weights"
}
other() {
    exits 0 "${train[@]}" "$@" --save end.safetensors
    ! cmp -s first.safetensors end.safetensors || fail "$* changed nothing"
}

# profiled TEXT FLAGS... also finds the flags' effect in the profile.
profiled() {
    same_weights_with "${@:2}" --profile profile
    tr -d ' \n' <profile/profile.json >flat
    holds flat "$1"
}

train+=(--split 5)
exits 0 "${train[@]}" --save first.safetensors
exits 0 schedule zb-h2 --devices 2 --micro-batches 4 --csv order.csv
profiled '"worker_count":1,' --workers 1
profiled '"own_workers":true' --workers 2 --steal device
profiled '"own_workers":false' --workers 2 --steal all
profiled '"recompute":true' --recompute
profiled '"schedule":"gpipe"' --schedule gpipe
profiled '"schedule":"order.csv"' --schedule order.csv
profiled '"schedule":"auto"' --schedule auto --costs profile/costs.json
same_weights_with --exchange isolated --iterations 2
same_weights_with --precision f32 --target host --seed 0 --momentum 0 --clip-norm 0 --loss cross-entropy
same_weights_with --freeze '*' --train '*'
for change in --precision=bf16 --precision=f16 --momentum=0.9 --clip-norm=0.01 --optimizer=adam --optimizer=adamw \
    --optimizer=lamb --optimizer=rmsprop \
    --loss=nll --freeze='1.*' --replicas=2 --lr=0.2; do
    other "$change"
done

plan=(plan "$model" --devices 2 --accumulate 4 --json)
echo '{"version": 1, "name": "mine", "base": "ipu-mk1", "tile_count": 5}' >mine.json
exits 0 "${plan[@]}" --target mine.json --chunks 2 --split 3,5,7
holds out '"tile_bytes_limit": 262144,'
holds out '"target": "mine", "tile_count": 5,'
[[ $(grep -o '"device": [0-9]*, "layers": \["[^"]*"' out | tr -dc '0-9\n' | xargs) == '00 13 05 17' ]] ||
    fail "the stages are not those that were asked for"
exits 0 "${plan[@]}" --target mine.json --tiles 3 --tile-memory 1M --schedule auto --memory 1.5
holds out '"tile_bytes_limit": 1048576,'
holds out '"tile_count": 3,'
[[ $(grep -o '"stashes": [0-9]*' out | sed -n 1p) == '"stashes": 1' ]] || fail "the schedule holds more than --memory"

exits 0 "${train[@]}" --memory 2
holds err 'warning: --memory limits only --schedule auto'
refuses '--memory must be more than 0' "${train[@]}" --schedule auto --memory 0
refuses 'for 4 micro-batches, not 3' "${train[@]}" --schedule order.csv --accumulate 3
refuses "no layer 'nonesuch'" "${train[@]}" --split nonesuch
refuses "no target 'ipu-mk3'" "${train[@]}" --target ipu-mk3
refuses 'does not fit' "${train[@]}" --target ipu-mk1 --tiles 1 --tile-memory 64

# A model that leaves its batch open takes the usual one for synthetic data.
exits 0 train "$model" --steps 0 --save open.onnx
exits 0 run open.onnx --data synthetic --json
holds out '"shape": [128, 10]'
refuses 'such as --loss' train open.onnx --data synthetic
exits 0 train open.onnx --data synthetic --steps 2 --loss cross-entropy --save default.safetensors
exits 0 train open.onnx --data synthetic --steps 2 --loss cross-entropy --optimizer sgd --lr 0.01 --save sgd.safetensors
cmp default.safetensors sgd.safetensors
