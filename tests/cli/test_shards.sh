#!/usr/bin/env bash
# Folders and patterns of shards, and flat files of tokens, each against the same rows in one file.
# shellcheck source=tests/cli/common.sh
source "$TEGULA_SOURCE/tests/cli/common.sh"

# No shard has all the classes, and the odd ones have their columns in another order.
mkdir parts
names=(owl cat dog)
echo a,b,kind >whole.csv
for ((shard = 0; shard < 60; shard++)); do
    printf -v file 'parts/%02d.csv' $shard
    if ((shard % 2)); then echo b,a,kind; else echo a,b,kind; fi >"$file"
    for ((row = 0; row < 2 + shard % 3; row++)); do
        a=0.$((shard + 1)) b=$row.5 kind=${names[shard % 3]}
        echo "$a,$b,$kind" >>whole.csv
        if ((shard % 2)); then echo "$b,$a,$kind"; else echo "$a,$b,$kind"; fi >>"$file"
    done
done
touch parts/_SUCCESS parts/README.md
train=(train "tiny:width=2,classes=3" --label-column kind --micro-batch 8 --workers 1)
exits 0 "${train[@]}" --data whole.csv --steps 50 --save whole.safetensors
(
    ulimit -n 20
    exits 0 "${train[@]}" --data parts --steps 50 --save folder.safetensors
)
holds err "parts has 180 rows in 60 shards"
holds err "such as parts/README.md"
same whole.safetensors folder.safetensors
exits 0 "${train[@]}" --data 'parts/*.csv' --steps 27 --checkpoint run
exits 0 "${train[@]}" --data parts/ --steps 50 --checkpoint run --resume --save resumed.safetensors
same whole.safetensors resumed.safetensors
refuses "rows was 180" "${train[@]}" --data 'parts/[0-4]*.csv' --steps 60 --checkpoint run --resume
for data in whole.csv parts; do
    exits 0 run tiny:width=2,classes=3 --load whole.safetensors --data $data --output "$data.npz"
done
same whole.csv.npz parts.npz

refuses "no file matches parts/*.npz" "${train[@]}" --data 'parts/*.npz'
refuses "would write over parts/07.csv" "${train[@]}" --data parts --log parts/07.csv
refuses "give their folder" "${train[@]}" --data parts/00.csv --data parts/02.csv
mv parts/00.csv parts/train.csv
mv parts/01.csv parts/val.csv
refuses "different splits" "${train[@]}" --data parts
mkdir images labels
for shard in 1 2; do one_hot_rows 20 $shard images/$shard labels/$shard; done
exits 0 train tiny --data x=images --data 'y=labels/?' --micro-batch 4 --json
true_that "$(field steps) == 10"
refuses "images/1 holds one array without a name" train tiny --data images
cp labels/1 images/3
refuses "but uint8 [20] in images/3" train tiny --data x=images --data y=labels

# Two files of tokens, and the windows that they make: 3 tokens are left at the end of the first, and 1 of the second.
mkdir narrow wide
tokens=()
for ((i = 0; i < 148; i++)); do tokens+=($((i * i * 7 % 31 + 1))); done
for file in 0:83 83:65; do
    for token in "${tokens[@]:${file%:*}:${file#*:}}"; do
        bytes "$token" 0 >>"narrow/${file%:*}.bin"
        bytes "$token" 0 0 0 >>"wide/${file%:*}.bin"
    done
done
{ idx 18 8 && bytes "${tokens[@]:0:80}" "${tokens[@]:83:64}"; } >x.idx
{ idx 18 8 && bytes "${tokens[@]:1:80}" "${tokens[@]:84:64}"; } >y.idx
train=(train "gpt:layers=1,width=8,heads=1,context=8,classes=32" --micro-batch 4 --steps 9 --workers 1)
exits 0 "${train[@]}" --data x=x.idx --data y=y.idx --eval x=x.idx --eval y=y.idx --json
expected="$(field loss) $(field eval_loss)"
exits 0 "${train[@]}" --tokens narrow/0.bin --tokens narrow/83.bin --eval-tokens narrow --json
[[ "$(field loss) $(field eval_loss)" == "$expected" ]] || fail "u16 tokens train otherwise than their windows"
exits 0 "${train[@]}" --tokens 'wide/*' --eval-tokens wide --token-type u32 --json
[[ "$(field loss) $(field eval_loss)" == "$expected" ]] || fail "u32 tokens train otherwise than their windows"

refuses "give --token-type u32" "${train[@]}" --tokens wide
refuses "not a whole number of uint32 tokens" "${train[@]}" --tokens narrow --token-type u32
refuses "it is text" "${train[@]}" --tokens whole.csv
bytes 1 0 2 0 >short.bin
refuses "needs a file of at least 9" "${train[@]}" --tokens short.bin
bytes 1 0 1 0 1 0 1 0 1 0 1 0 1 0 1 0 40 0 >narrow/9.bin
refuses "narrow/9.bin, row 0" "${train[@]}" --tokens narrow
refuses "not both" "${train[@]}" --tokens narrow --data synthetic
refuses "gpt:context=16" "${train[@]}" --tokens narrow --context 16
refuses "--token-type is for --tokens" "${train[@]}" --data synthetic --token-type u16
refuses "rows of token ids" train tiny --tokens narrow
