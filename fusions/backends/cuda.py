"""onnxruntime's CUDA provider."""

from fusions.backends import Backend, Kernel, PartialType
from fusions.variant import Variant

# Every attention kernel but cuDNN's (bit 8), which compiles a plan for each new shape.
_WITHOUT_CUDNN_ATTENTION = {"sdpa_kernel": "119"}
# By default cuDNN times all its algorithms at each new shape of each convolution.
_WITHOUT_CONVOLUTION_SEARCH = {"cudnn_conv_algo_search": "HEURISTIC"}

_BFLOAT16_BY_OPSET = {
    14: "Abs Add Cast Clip Concat Div Erf Expand Flatten Gather GatherElements GatherND Gemm IsNaN MatMul Max Min Mul "
    "Neg Pad ReduceMean Relu Reshape Sigmoid Slice Softmax Split Squeeze Sub Sum Tanh Tile Transpose Unsqueeze "
    "LayerNormalization SimplifiedLayerNormalization ms::Attention ms::BiasGelu ms::FastGelu ms::FusedMatMul ms::Gelu "
    "ms::MultiHeadAttention ms::QuickGelu ms::RotaryEmbedding ms::SkipLayerNormalization "
    "ms::SkipSimplifiedLayerNormalization ms::SwiGLU ms::GroupQueryAttention",
    17: "Where",
    20: "Gelu",
    22: "AveragePool Conv Cos HardSigmoid HardSwish Sin",
    23: "RMSNormalization",
}
_BFLOAT16 = PartialType(
    since=(1, 32), first_opsets={name: opset for opset, names in _BFLOAT16_BY_OPSET.items() for name in names.split()}
)

BACKEND = Backend(
    ort_provider="CUDAExecutionProvider",
    runtime_package="onnxruntime-gpu[cuda,cudnn]",
    on_gpu=True,
    kernels={
        "SimplifiedLayerNormalization": Kernel(),
        "ms::Attention": Kernel(takes_empty_since=None),
        "ms::BiasAdd": Kernel(widths=(320, 640, 1280), takes_empty_since=None),
        "ms::BiasGelu": Kernel(),
        "ms::BiasSplitGelu": Kernel(widths=(2560, 5120, 6144, 10240, 12288), takes_empty_since=None),
        "ms::EmbedLayerNormalization": Kernel(takes_empty_since=None),
        "ms::FastGelu": Kernel(),
        "ms::FusedMatMul": Kernel(),
        "ms::Gelu": Kernel(),
        "ms::GroupNorm": Kernel(largest_group=512, takes_empty_since=None),
        # Before that it refuses a batch that adds several tokens to its cache.
        "ms::GroupQueryAttention": Kernel(
            since=(1, 32), types=("FLOAT16", "BFLOAT16"), largest_head=256, takes_empty_since=None
        ),
        "ms::MatMulNBits": Kernel(since=(1, 23)),  # Its 8 bits are no older than the CPU's.
        "ms::MultiHeadAttention": Kernel(
            largest_head=512,
            fewest_keys=2,  # No kernel takes none, and cuDNN's may not take one: PyTorch never gives it one.
            # At these queries onnxruntime picks its memory-efficient kernel, which then fails on other keys.
            key_alignment=4,
            query_alignment={"FLOAT": 16, "FLOAT16": 8, "BFLOAT16": 8},
            overflows_on_huge_bias=True,
            packed_head_multiple={"FLOAT16": 8, "BFLOAT16": 8},
            takes_empty_since=None,
        ),
        "ms::NhwcConv": Kernel(),
        "ms::QuickGelu": Kernel(),
        "ms::RotaryEmbedding": Kernel(largest_head=1024, takes_short_tables=True, takes_empty_since=None),
        "ms::SkipGroupNorm": Kernel(largest_group=512, takes_empty_since=None),
        # Up to about 1.27 these two summed in fp16, and gave zeros where the sum overflowed.
        "ms::SkipLayerNormalization": Kernel(since=(1, 28)),
        "ms::SkipSimplifiedLayerNormalization": Kernel(since=(1, 28)),
        "ms::SwiGLU": Kernel(since=(1, 32)),
    },
    partial_types={"BFLOAT16": _BFLOAT16},
    checks_indices=False,
    launch_bound=True,
    plans_per_shape=True,
    fast_halves=True,
    variants={"default": Variant(projects_inside_attention=True)},
    switches=("group_query",),
    tuning_options=(
        {
            "Conv": {"fuse_conv_bias": "1", "prefer_nhwc": "1"},
            "ConvTranspose": {"prefer_nhwc": "1"},
            # Beside these, prefer_nhwc has little left to do, and it can put a node on the CPU, which bars replay.
            "NhwcConv": {"fuse_conv_bias": "1"},
        },
        dict.fromkeys(("Conv", "ConvTranspose", "NhwcConv"), _WITHOUT_CONVOLUTION_SEARCH),
        dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), _WITHOUT_CUDNN_ATTENTION),
    ),
    replay_option="enable_cuda_graph",
    exact_options={"use_tf32": "0"},
)
