"""onnxruntime's CPU provider."""

from fusions.backends import Backend, Kernel
from fusions.variant import Variant

BACKEND = Backend(
    ort_provider="CPUExecutionProvider",
    kernels={
        "SimplifiedLayerNormalization": Kernel(),
        "ms::Attention": Kernel(),
        "ms::BiasGelu": Kernel(),
        "ms::EmbedLayerNormalization": Kernel(),
        "ms::FastGelu": Kernel(),
        "ms::FusedMatMul": Kernel(),
        "ms::Gelu": Kernel(),
        "ms::MatMulIntegerToFloat": Kernel(),
        "ms::MatMulNBits": Kernel(since=(1, 22)),  # Before that it takes 4 bits only.
        "ms::MultiHeadAttention": Kernel(largest_head=512, takes_empty_since=(1, 29), shares_bias_since=(1, 21)),
        "ms::QLinearAdd": Kernel(),
        "ms::QuickGelu": Kernel(),
        "ms::RotaryEmbedding": Kernel(),
        "ms::SkipLayerNormalization": Kernel(),
        "ms::SkipSimplifiedLayerNormalization": Kernel(),
    },
    variants={
        "default": Variant(),
        "lean": Variant(avoids_slow_kernels=True, projects_inside_attention=True, winograd=True),
    },
)
