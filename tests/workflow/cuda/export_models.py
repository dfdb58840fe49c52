"""Exports three public checkpoints with PyTorch, at sizes that a CPU verifies quickly: `export_models.py DIRECTORY`.

It runs in the exporter's environment, with the packages of benchmarks/zoo/requirements.txt.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.zoo.catalog import ARCHITECTURES
from benchmarks.zoo.export import load, write_graph

DECODER_LAYER_COUNT = 2


class CachedDecoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache()
        for index in range(DECODER_LAYER_COUNT):
            cache.update(past[2 * index], past[2 * index + 1], index)
        hidden_states = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True).last_hidden_state
        return hidden_states, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export_with_sample(name, feeds, exporter, directory):
    directory.mkdir(parents=True)
    write_graph(load(ARCHITECTURES[name], random_weights=False), feeds, exporter, directory / "model.onnx")
    np.savez(directory / "sample.npz", **feeds)


def export_decoder(directory):
    """The first layers of SmolLM2, with the names of optimum's exports."""
    checkpoint = ARCHITECTURES["smollm2"].checkpoint
    model = transformers.AutoModel.from_pretrained(checkpoint, dtype="float32", num_hidden_layers=DECODER_LAYER_COUNT)
    names = [f"{index}.{part}" for index in range(DECODER_LAYER_COUNT) for part in ("key", "value")]
    past = [torch.randn(2, model.config.num_key_value_heads, 5, model.config.head_dim) for _ in names]
    tokens = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64), torch.arange(5, 8).repeat(2, 1)
    token_axes = [{0: "batch", 1: length} for length in ("length", "total_length", "length")]
    directory.mkdir(parents=True)
    torch.onnx.export(
        CachedDecoder(model).eval(),
        (*tokens, past),
        directory / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["last_hidden_state", *(f"present.{name}" for name in names)],
        dynamic_shapes=(*token_axes, [{0: "batch", 2: "past_length"}] * len(names)),
        verbose=False,
    )


if __name__ == "__main__":
    zoo_directory, rng = Path(sys.argv[1]), np.random.default_rng(0)
    text = {"input_ids": rng.integers(1000, 20000, (2, 32)), "attention_mask": 1 * (np.arange(32) < [[32], [20]])}
    export_with_sample("minilm", text, "script", zoo_directory / "encoder")
    images = {"pixel_values": rng.standard_normal((4, 3, 64, 64), np.float32)}
    export_with_sample("resnet50", images, "script", zoo_directory / "convolutional")
    export_decoder(zoo_directory / "decoder")
