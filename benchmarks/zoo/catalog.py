"""Eleven public architectures, each exported by both of PyTorch's exporters."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["text encoder", "text decoder", "image", "audio", "latent"]


@dataclass(frozen=True)
class Architecture:
    kind: Kind
    checkpoint: str | None
    """On Hugging Face. Without one, the weights are always random."""
    model_type: str
    numbers: dict[str, Any] = field(default_factory=dict)
    """Where the checkpoint differs from its library's defaults for `model_type`."""


ARCHITECTURES = {
    "minilm": Architecture(
        "text encoder",
        "sentence-transformers/all-MiniLM-L6-v2",
        "bert",
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    ),
    "bert": Architecture("text encoder", "google-bert/bert-base-uncased", "bert"),
    "distilbert": Architecture("text encoder", "distilbert/distilbert-base-uncased", "distilbert"),
    "t5enc": Architecture("text encoder", "google-t5/t5-small", "t5"),
    "distilgpt2": Architecture("text decoder", "distilbert/distilgpt2", "gpt2", {"n_layer": 6}),
    "smollm2": Architecture(
        "text decoder",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "llama",
        {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "vocab_size": 49152,
            "max_position_embeddings": 8192,
            "rope_theta": 100_000,
            "rms_norm_eps": 1e-5,
            "initializer_range": 1 / 24,
        },
    ),
    "vit": Architecture("image", "google/vit-base-patch16-224", "vit"),
    "dinov2": Architecture(
        "image", "facebook/dinov2-small", "dinov2", {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
    ),
    "resnet50": Architecture("image", "microsoft/resnet-50", "resnet"),
    "whisperenc": Architecture("audio", "openai/whisper-tiny", "whisper"),
    # Stable Diffusion 1.5's blocks and widths, two levels deep.
    "unet": Architecture(
        "latent",
        None,
        "unet",
        {
            "block_out_channels": (320, 640),
            "down_block_types": ("CrossAttnDownBlock2D",) * 2,
            "up_block_types": ("CrossAttnUpBlock2D",) * 2,
            "layers_per_block": 1,
            "cross_attention_dim": 768,
        },
    ),
}
MODELS = [f"{architecture}-{exporter}" for architecture in ARCHITECTURES for exporter in ("script", "dynamo")]
TEXT_ENCODERS = [model for model in MODELS if ARCHITECTURES[model.partition("-")[0]].kind == "text encoder"]
