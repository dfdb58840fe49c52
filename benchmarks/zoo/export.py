"""Writes the reference zoo: `python -m benchmarks.zoo.export ZOO [MODEL ...] [--random-weights]`.

Each model lands in ZOO/<architecture>-<exporter>/model.onnx, with its samples beside it. One that is there stays.
This needs the packages in benchmarks/zoo/requirements.txt, and nothing of zoofuse.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.zoo.catalog import ARCHITECTURES, MODELS, Architecture
from benchmarks.zoo.inputs import SIZES, Feeds, dynamic_axes, samples


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def load(architecture: Architecture, random_weights: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    if architecture.checkpoint is None:
        from diffusers import UNet2DConditionModel

        return _roughened(UNet2DConditionModel(**architecture.numbers))
    if random_weights:
        config = transformers.AutoConfig.for_model(architecture.model_type, **architecture.numbers)
        model = _roughened(transformers.AutoModel.from_config(config, dtype=torch.float32))
    else:
        model = transformers.AutoModel.from_pretrained(architecture.checkpoint, dtype=torch.float32)
    model.config.use_cache = False
    return model.encoder if model.config.is_encoder_decoder else model


def _roughened(model: torch.nn.Module) -> torch.nn.Module:
    """New biases are all 0 and new scales all 1. Exporters merge or drop those, and a fusion could lose one unseen."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)
    return model


def write_graph(model: torch.nn.Module, feeds: Feeds, exporter: str, path: Path) -> None:
    names, axes = list(feeds), {name: dynamic_axes(name) for name in feeds}
    options: dict[str, Any]
    if exporter == "script":
        options = {"dynamo": False, "opset_version": 14, "dynamic_axes": axes | {"output": {0: "batch"}}}
    else:
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),), "verbose": False}
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    with torch.no_grad():
        wrapped = FirstOutput(model, names).eval()
        torch.onnx.export(wrapped, inputs, path, input_names=names, output_names=["output"], **options)


def export(folder: Path, random_weights: bool, sizes: list[str]) -> None:
    name, _, exporter = folder.name.partition("-")
    architecture = ARCHITECTURES[name]
    inputs = samples(architecture.kind)
    unfinished = folder.with_name(f".{folder.name}")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    write_graph(load(architecture, random_weights), inputs["small"], exporter, unfinished / "model.onnx")
    for size in sizes:
        np.savez(unfinished / f"{size}.npz", allow_pickle=False, **inputs[size])
    unfinished.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--random-weights", action="store_true", help="seeded, and with no download")
    parser.add_argument("--sizes", nargs="+", default=SIZES, choices=SIZES, help="the samples to write")
    options = parser.parse_intermixed_args()
    if unknown := [model for model in options.models if model not in MODELS]:
        parser.error(f"there is no model '{unknown[0]}'; choose from {', '.join(MODELS)}")
    for model in options.models:
        if not (options.zoo / model).exists():
            export(options.zoo / model, options.random_weights, options.sizes)
            print(f"Exported {model} with torch {torch.__version__} and transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
