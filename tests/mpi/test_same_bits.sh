#!/usr/bin/env bash
# One layout gives the same log, weights, checkpoint and outputs on any number of ranks.
# shellcheck source=tests/mpi/common.sh
source "$TEGULA_SOURCE/tests/mpi/common.sh"
need_mpi

# alone ARGUMENTS... trains with no launcher; agrees RANKS ARGUMENTS... must then write the same.
alone() {
    exits 0 train "$@" --json --log alone.log --save alone.safetensors --checkpoint alone.checkpoint --overwrite
    exchanged=$(field exchanged_bytes)
}

agrees() {
    rm -f ranks.*
    on "$1" 0 train "${@:2}" --json --log ranks.log --save ranks.safetensors --checkpoint ranks.checkpoint --overwrite
    same_logs alone.log ranks.log
    for kind in safetensors checkpoint; do same "alone.$kind" "ranks.$kind"; done
    [[ $(wc -l <out) == 1 && $(field exchanged_bytes) == "$exchanged" ]] || fail "rank 0 must print the whole result"
}

layout=("$small_gpt" --data synthetic --eval synthetic --eval-every 2 --steps 4 --devices 2 --replicas 2
    --accumulate 3 --micro-batch 1 --clip-norm 0.5)
alone "${layout[@]}"
for ranks in 1 2 4; do agrees "$ranks" "${layout[@]}"; done
for ranks in 2 4; do OMPI_MCA_btl=self,tcp agrees "$ranks" "${layout[@]}" --iterations 2; done
layout+=(--exchange isolated --recompute --schedule zb-h1 --checkpoint-every 2)
alone "${layout[@]}"
agrees 4 "${layout[@]}"

# A group over ranks, whole and in part, with sizes that it does not divide.
layout=("$small_gpt" --data synthetic --eval synthetic --steps 3 --tensor-parallel 3 --replicas 2 --accumulate 2
    --micro-batch 1 --optimizer lamb --clip-norm 0.5 --recompute)
alone "${layout[@]}"
for ranks in 2 3; do agrees "$ranks" "${layout[@]}"; done
layout=("$small_gpt" --data synthetic --steps 3 --tensor-parallel 4 --devices 2 --accumulate 2 --micro-batch 2)
alone "${layout[@]}"
agrees 4 "${layout[@]}"

# Loading, inference and a whole model.
cp alone.safetensors start.safetensors
inference=(run "$small_gpt" --load start.safetensors --data synthetic --devices 2 --replicas 2 --micro-batch 3)
exits 0 "${inference[@]}" --output alone.npz
on 4 0 "${inference[@]}" --output ranks.npz
same alone.npz ranks.npz
again=(train "$small_gpt" --load start.safetensors --data synthetic --steps 2 --devices 2 --chunks 2 --accumulate 2
    --micro-batch 1 --precision f16 --freeze 'blocks.1.*')
exits 0 "${again[@]}" --save alone.onnx
on 2 0 "${again[@]}" --save ranks.onnx
same alone.onnx ranks.onnx
inference=(run ranks.onnx --data synthetic --devices 2 --micro-batch 1)
exits 0 "${inference[@]}" --output alone.npz
on 2 0 "${inference[@]}" --output ranks.npz
same alone.npz ranks.npz

# Weights of many buckets: in place, with two replicas on a rank, and with three, which divide no round evenly.
layout=("mlp:layers=2,width=600" --data synthetic --steps 2 --replicas 6 --micro-batch 1)
alone "${layout[@]}"
for ranks in 2 3 6; do agrees "$ranks" "${layout[@]}"; done

# More micro-batches than a channel has slots.
layout=("$small_gpt" --data synthetic --steps 2 --devices 2 --accumulate 12 --micro-batch 1)
alone "${layout[@]}"
agrees 2 "${layout[@]}"

# Sharded and offloaded weights, with and without accumulation, have the bits of whole ones.
for more in "--devices 2 --replicas 2 --accumulate 3 --recompute" "--replicas 4 --optimizer lamb"; do
    read -ra layout <<<"$small_gpt --data synthetic --eval synthetic --steps 3 --micro-batch 1 $more"
    exits 0 train "${layout[@]}" --log alone.log --save alone.safetensors
    for offload in optimizer optimizer,weights,activations; do
        on 4 0 train "${layout[@]}" --shard weights --offload "$offload" --log ranks.log --save ranks.safetensors
        same_logs alone.log ranks.log
        same alone.safetensors ranks.safetensors
    done
done

# Ranks that divide the weights take no snapshot, and still complete each checkpoint beside the next step.
layout=("$small_gpt" --data synthetic --steps 3 --replicas 2 --micro-batch 1 --shard weights --checkpoint-every 1)
alone "${layout[@]}"
agrees 2 "${layout[@]}"

# Skips and running statistics, with two replicas on each rank.
layout=(unet --data synthetic --steps 2 --devices 2 --replicas 4 --accumulate 2 --micro-batch 2)
alone "${layout[@]}"
agrees 4 "${layout[@]}"

# Shuffled rows from files, of which each rank reads its own, and an evaluation that does not fill its last step.
one_hot_rows 50 200 images labels
layout=(tiny --data x=images --data y=labels --eval x=images --eval y=labels --epochs 2 --replicas 3 --accumulate 2
    --micro-batch 2 --lr 0.0001)
alone "${layout[@]}"
agrees 3 "${layout[@]}"
says_once "leaves out 2 of the 50 rows"
