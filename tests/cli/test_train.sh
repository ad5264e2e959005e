#!/usr/bin/env bash
# Training, evaluating, saving, loading and running, from the outside.
# shellcheck source=tests/cli/common.sh
source "$(dirname "$0")/common.sh"

mkdir 'a set'
one_hot_rows 43 255 'a set/train-images-idx3-ubyte' 'a set/train-labels-idx1-ubyte'
one_hot_rows 13 255 'a set/t10k-images-idx3-ubyte' 'a set/t10k-labels-idx1-ubyte'
gzip 'a set/train-images-idx3-ubyte'
train=(train tiny --data 'a set' --micro-batch 4 --lr 0.3 --json)

exits 0 "${train[@]}" --epochs 5 --log log --save trained.safetensors
holds err 'leaves out 3 of the 43 rows'
true_that "$(wc -l <out) == 1 && $(field steps) == 50 && $(field step_ms) > 0 && $(field compile_ms) > 0"
true_that "$(field eval_accuracy) == 1 && $(field eval_loss) < 0.5"
true_that "$(grep -c '"loss"' log) == 50 && $(grep -c '"eval_loss"' log) == 5"
holds log "{\"step\": 50, \"loss\": $(field loss), \"learning_rate\": 0.3, \"gradient_norm\": 0."
eval_loss=$(field eval_loss)

# How the loop is cut into calls changes nothing; the seed and the order do.
exits 0 "${train[@]}" --steps 50 --iterations 7 --log again --save again.safetensors
same_logs log again
cmp trained.safetensors again.safetensors
for change in --seed=1 --no-shuffle --nesterov --weight-decay=0.1; do
    exits 0 "${train[@]}" --steps 50 "$change"
    [[ $(field eval_loss) != "$eval_loss" ]] || fail "$change changed nothing"
done

# One epoch is the default, and a run that ends inside an epoch is evaluated there.
exits 0 "${train[@]}"
true_that "$(field steps) == 10"
exits 0 "${train[@]}" --steps 13 --log log
holds log '{"step": 13, "epoch": 2, "eval_loss"'

# Bytes are read as they were for training, in every format: a folder's as 0..1, and a lone file's as they are.
one_hot_rows 13 1 ones labels
bright=(--eval 'x=a set/t10k-images-idx3-ubyte' --eval y=labels)
exits 0 train tiny --steps 0 --load trained.safetensors --save trained.npz
exits 0 train tiny --steps 0 --load trained.npz --save trained.onnx
evaluates_alike() {
    exits 0 train "$@" --steps 0 --micro-batch 4 --loss cross-entropy --json
    [[ $(field eval_loss) == "$eval_loss" ]] || fail "the weights evaluate differently: $*"
}
evaluates_alike tiny --load trained.safetensors "${bright[@]}"
evaluates_alike tiny --load trained.npz "${bright[@]}"
evaluates_alike trained.onnx "${bright[@]}"
evaluates_alike trained.onnx --eval x=ones --eval y=labels --byte-range 0..255
echo 0,0,0,0,0,0,0,0,0,255 >pixels.csv
refuses 'trained on bytes scaled to 0..1' run trained.onnx --data pixels.csv
exits 0 train tiny --data x=ones --data y=labels "${bright[@]}" --save lone.npz --json
eval_loss=$(field eval_loss)
exits 0 train tiny --steps 0 --load lone.npz --eval 'a set' --json
[[ $(field eval_loss) == "$eval_loss" ]] || fail "a folder's bytes were scaled for weights that took them as they are"
echo 0,0,0,0,0,0,0,0,0,255,9 >labelled.csv
exits 0 train tiny --data labelled.csv --label-column last --lr 1e-6 --save table.npz
exits 0 run tiny --load table.npz --data 'a set' --output folder.npz
exits 0 run tiny --load table.npz --data 'x=a set/t10k-images-idx3-ubyte' --output file.npz
cmp folder.npz file.npz || fail "a folder's bytes were scaled for weights that were trained on a table of pixels"

# Reals on one scale and bytes on the other are never mixed unasked.
echo 0,0,0,0,0,0,0,0,0.5,1,9 >reals.csv
refuses 'holds reals from 0 to 1' run tiny --load table.npz --data reals.csv --label-column last
exits 0 run tiny --load table.npz --data reals.csv --label-column last --byte-range 0..1
exits 0 train tiny --data reals.csv --label-column last --save reals.npz
refuses 'trained on small reals' train tiny --data reals.csv --label-column last "${bright[@]}"
refuses 'trained on small reals' run tiny --load reals.npz --data pixels.csv
refuses 'trained on small reals' run tiny --load reals.npz --data 'x=a set/t10k-images-idx3-ubyte'
exits 0 run tiny --load reals.npz --data 'x=a set/t10k-images-idx3-ubyte' --byte-range 0..1 --output file.npz
exits 0 run tiny --load reals.npz --data x=ones --output ones.npz
cmp file.npz ones.npz

exits 0 run tiny --load trained.safetensors --data 'a set' --output folder.npz --json
holds out '"shape": [13, 10]'
exits 0 run tiny --load trained.safetensors --data 'x=a set/t10k-images-idx3-ubyte' --output file.npz
cmp folder.npz file.npz
exits 0 run tiny --load lone.npz --data x=ones --micro-batch 4 --output padded.safetensors
holds padded.safetensors '"shape":[13,10]'

# An array is picked by its name.
exits 0 run tiny --load lone.npz --data x=lone.npz:weight --json
holds out '"shape": [10, 10]'
refuses "has no array 'absent'" run tiny --load lone.npz --data x=lone.npz:absent

exits 0 train tiny --data synthetic --json
true_that "$(field steps) == 100"
[[ -z $(field eval_loss) ]] || fail "an evaluation without data"

exits 1 train tiny --data 'a set' --lr 1e38 --weight-decay 1e30 --iterations 20 --log log --save never.safetensors
holds err step
holds log '{"step": 1, "loss"'
[[ ! -e never.safetensors ]] || fail "a diverged model was saved"
! grep -qiE 'nan|inf' log || fail "the log is not JSON"
