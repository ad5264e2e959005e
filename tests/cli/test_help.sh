#!/usr/bin/env bash
# The names that scripts rely on are in the help, the man page and the completion; and the help lists exactly the
# JSON keys, models and schedules that there are.
# shellcheck source=tests/cli/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=packaging/completion.bash
source "$TEGULA_SOURCE/packaging/completion.bash"

# offers WORDS ARGUMENTS... completes the last argument.
offers() {
    COMP_WORDS=("$tegula" "${@:2}") COMP_CWORD=$(($# - 1))
    _tegula "$tegula" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
    [[ $(printf '%s\n' "${COMPREPLY[@]}" | LC_ALL=C sort | xargs) == "$1" ]] ||
        fail "'${*:2}' completes to '${COMPREPLY[*]}', not '$1'"
}

sh "$TEGULA_SOURCE/packaging/write-manual" "$tegula" roff
sed 's/\\-/-/g' roff >page

# has_flags COMMAND FLAGS...
has_flags() {
    local flag
    exits 0 "$1" --help
    sed -n "/^.SH \"TEGULA ${1^^}\"/,/^.SH /p" page >section
    for flag in "${@:2}" --json; do
        grep -qE -- "^  $flag( |$)" out || fail "the help of $1 lacks $flag"
        grep -qE -- "^.B $flag( |$)" section || fail "the man page of $1 lacks $flag"
        COMP_WORDS=("$tegula" "$1" "$flag") COMP_CWORD=2
        _tegula "$tegula" "$flag" "$1"
        [[ " ${COMPREPLY[*]} " == *" $flag "* ]] || fail "$1 does not complete $flag"
    done
}

layout=(--loss --optimizer --lr --momentum --weight-decay --clip-norm --micro-batch --accumulate --replicas --iterations
    --seed --target --tiles --tile-memory --devices --chunks --schedule --recompute --recompute-layers --split --costs --memory --workers
    --steal --exchange --precision --matmul-precision --load --freeze --train --profile --data --label-column)
has_flags train "${layout[@]}" --eval --epochs --steps --no-shuffle --save --checkpoint --checkpoint-every --resume --log
has_flags plan "${layout[@]}"
has_flags run --data --output --micro-batch
has_flags schedule --devices --micro-batches --chunks --costs --memory --kept --csv --model
has_flags topology --workers

touch model.onnx 'host target.json'
offers train tr
offers tune help tu
offers 'mlp model.onnx' train m
offers 'mlp model.onnx' train --recompute m
offers 'adam adamw' train mlp --optimizer a
offers mse train mlp --loss m
offers 'ipu-bow ipu-mk1 ipu-mk2' plan mlp --target i
offers 'h100 host host target.json' plan mlp --target h
for preset in "$TEGULA_SOURCE"/tiles/presets/*.json; do
    name=$(basename "$preset" .json)
    offers "$name" plan mlp --target "$name"
done
offers synthetic train mlp --data sy
offers 'zb-h1 zb-h2 zb-v' train mlp --schedule z
offers 'all auto' schedule a
offers '' train mlp --save m

# terms COMMAND HEADING prints the lines of the help under the heading that starts so.
terms() {
    "$tegula" "$1" --help | awk -v heading="$2" '/^[^ ]/ { is_in = index($0, heading) == 1 } is_in && /^  [^ ]/'
}

sorted() {
    tr -s ', ' '\n' | sed '/^$/d' | sort -u
}

exits 2 train nonesuch --data synthetic
models=$(terms train MODEL | awk '{ print $1 }' | xargs)
sed 's/,//g; s/ and / /; s/ or / /' err >named
grep -qE "[ (]$models\b" named || fail "the built-in models are not: $models"
while read -r model text; do
    exits 2 plan "$model:nonesuch=1"
    sizes=${text##*(}
    [[ $(sed 's/.*://; s/=[0-9]*//g' err | sorted) == "$(sorted <<<"${sizes%)}")" ]] || fail "$model has other sizes"
done < <(terms train MODEL)

exits 0 schedule all --devices 2 --micro-batches 2 --json
[[ $(grep -o '"schedule": "[^"]*' out | sed 's/.*"//' | sorted) == "$(terms schedule SCHEDULE | awk '{ print $1 }' | sorted)" ]] ||
    fail "the help lists other schedules"

# has_keys ARGUMENTS... must make the command print every key that it has.
has_keys() {
    exits 0 "$@" --json
    [[ $(wc -l <out) == 1 ]] || fail "the result is not one line"
    # Nested lists and objects are taken out, from the innermost.
    sed -E 's/^\{//; s/\}$//; :again; s/[[{][^][{}]*[]}]//g; t again' out | grep -o '"[a-z0-9_]*":' | tr -d '":' |
        sorted >printed
    terms "$1" Keys | sed -E 's/^  //; s/  .*//' | sorted | diff - printed >err || fail "$1's help lists other keys"
}

printf '%s\n' a,b,kind 1,0,left 0,1,right >table.csv
has_keys train tiny:width=2,classes=2 --data table.csv --eval table.csv --label-column kind --save w.safetensors --profile p
has_keys run tiny:width=2,classes=2 --data table.csv --load w.safetensors
has_keys plan tiny --live-memory
has_keys schedule all --model mlp:width=8 --target ipu-mk1 --tiles 4 --devices 2 --micro-batches 2
has_keys tune tiny --target ipu-mk1 --tiles 4
has_keys compare p p
has_keys topology
