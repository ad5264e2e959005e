"""How far rounding the products' operands moves a pretrained model's gradients from f32's.

python gradient_errors.py [MODEL ...] [--tokens N] [--runs 256 64 ...]
python gradient_errors.py timm/resnet50.a1_in1k --images FILE ...

Prints the median and the worst error, in norm, of the parameters' gradients: for Tegula, and for PyTorch
with both operands of each layer's three products rounded to TF32, to bf16, or to int16 in runs.
"""

import argparse
import copy
import functools
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

import tegula.torch as poptorch

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"]
TEXT = Path(__file__).with_name("prose.txt")  # only a sample of English: an edit changes the errors
Rounding = Callable[[Tensor], Tensor]  # of a matrix whose rows are summed along


def to_tf32(x: Tensor) -> Tensor:
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def to_int16(x: Tensor, run: int) -> Tensor:
    runs = nn.functional.pad(x, (0, -x.shape[1] % run)).reshape(len(x), -1, run)
    scale = torch.maximum(runs.norm(dim=2, keepdim=True) / 46300, runs.abs().amax(2, keepdim=True) / 32767)
    scale = scale.clamp(min=2**-125)
    return (runs / scale).round_().mul_(scale).flatten(1)[:, : x.shape[1]]


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, rounding: Rounding) -> Tensor:
        context.save_for_backward(x, weight)
        context.rounding = rounding
        return rounding(x) @ rounding(weight).T

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), rounding = context.saved_tensors, context.rounding
        return rounding(upstream) @ rounding(weight.T).T, rounding(upstream.T) @ rounding(x.T).T, None


def rounded_forward(layer: Any, rounding: Rounding, x: Tensor) -> Tensor:
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    y = RoundedProduct.apply(x.flatten(0, -2), weight, rounding).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


def rounded_convolution(layer: Any, rounding: Rounding, x: Tensor) -> Tensor:
    """As a product of patches."""
    patches = nn.functional.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
    y = RoundedProduct.apply(patches.flatten(0, 1), layer.weight.flatten(1), rounding)
    side = math.isqrt(patches.shape[1])
    y = y if layer.bias is None else y + layer.bias
    return y.unflatten(0, (len(x), side, side)).permute(0, 3, 1, 2)


class Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        y = self.model(x)
        return nn.functional.cross_entropy(getattr(y, "logits", y).flatten(0, -2), labels.flatten())


def load_for_images(name: str, files: list[Path]) -> tuple[Loss, tuple[Tensor, Tensor]]:
    model = timm.create_model(f"hf-hub:{name}", pretrained=True)
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB").resize((224, 224))) for file in files])
    mean, deviation = (
        torch.tensor(timm.data.resolve_model_data_config(model)[key]) for key in ("mean", "std")
    )
    x = ((torch.from_numpy(pixels) / 255 - mean) / deviation).permute(0, 3, 1, 2).contiguous()
    return Loss(model), (x, torch.arange(len(files)))


def load_for_text(name: str, count: int) -> tuple[Loss, tuple[Tensor, Tensor]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prose = " ".join(TEXT.read_text().split())
    tokens = tokenizer(prose, return_tensors="pt", truncation=True, max_length=count + 1).input_ids
    if tokens.shape[1] <= count:
        raise SystemExit(f"{TEXT} has only {tokens.shape[1]} tokens; ask for fewer")
    if tokenizer.mask_token_id is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
        return Loss(model), (tokens[:, :-1].clone(), tokens[:, 1:].clone())
    is_masked = torch.arange(count + 1) % 7 == 3
    inputs = tokens.masked_fill(is_masked, tokenizer.mask_token_id), tokens.masked_fill(~is_masked, -100)
    return Loss(transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)), inputs


def pytorch_gradients(model: Loss, inputs: tuple[Tensor, Tensor], rounding: Rounding | None) -> list[Tensor]:
    model = copy.deepcopy(model)
    for layer in model.modules():
        if rounding and isinstance(layer, nn.Linear | transformers.Conv1D):
            layer.forward = functools.partial(rounded_forward, layer, rounding)
        if rounding and isinstance(layer, nn.Conv2d) and layer.groups == 1:
            layer.forward = functools.partial(rounded_convolution, layer, rounding)
    return list(torch.autograd.grad(model(*inputs), list(model.parameters())))


def tegula_gradients(model: Loss, inputs: tuple[Tensor, Tensor]) -> list[Tensor]:
    """From a step so long that rounding the new weights loses nothing of it."""
    trained, rate = copy.deepcopy(model), 2.0**30
    torch.set_float32_matmul_precision("medium")
    poptorch.trainingModel(trained, optimizer=torch.optim.SGD(trained.parameters(), rate))(*inputs)
    torch.set_float32_matmul_precision("highest")
    pairs = zip(model.parameters(), trained.parameters(), strict=True)
    return [(before - after).detach() / rate for before, after in pairs]


def describe(gradients: list[Tensor], exact: list[Tensor]) -> str:
    """A gradient that is zero but for rounding, as a key's bias has, is left out."""
    floor = 1e-4 * statistics.median(float(e.norm()) for e in exact)
    errors = [
        float((g - e).norm() / e.norm()) for g, e in zip(gradients, exact, strict=True) if e.norm() > floor
    ]
    return f"median {statistics.median(errors):.2g}, worst {max(errors):.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, nargs="*", default=[256, 64, 32])
    parser.add_argument("--images", type=Path, nargs="+", help="for a model of timm's")
    args = parser.parse_args()
    roundings: dict[str, Rounding] = {"TF32": to_tf32, "bf16": to_bf16}
    roundings |= {f"int16 in runs of {run}": functools.partial(to_int16, run=run) for run in args.runs}
    for name in args.models:
        model, inputs = (
            load_for_images(name, args.images) if args.images else load_for_text(name, args.tokens)
        )
        exact = pytorch_gradients(model, inputs, None)
        for label, rounding in roundings.items():
            print(
                f"{name}, {label}: {describe(pytorch_gradients(model, inputs, rounding), exact)}", flush=True
            )
        print(f"{name}, Tegula at medium: {describe(tegula_gradients(model, inputs), exact)}", flush=True)


if __name__ == "__main__":
    main()
