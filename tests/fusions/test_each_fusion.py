"""Each fusion by itself and left out, and each kernel missing, on a model where that makes a difference."""

from dataclasses import replace

import pytest

import fusions
from fusions.catalog import BUILT_IN
from fusions.lower.emitter import Emitter
from tests.fusions.drafts import draw
from tests.fusions.models import save
from tests.fusions.running import check
from tests.fusions.spellings import FAMILIES

pytestmark = pytest.mark.gpu
BUILDS_ON = {
    "grouped_heads": ("attention",),
    "shared_rotary": ("rotary",),
    "embed_layer_norm": ("layer_norm",),
    "skip_group_norm": ("group_norm", "channels_last", "transpose"),
    "remove_padding": ("attention", "transpose"),
}
FAMILY_OF = {"attention": "self_attention", "batch_norm": "conv_batch_norm", "residual_sum": "skip_layer_norm"}
"""Any other fusion has a family of its own name."""


def respellings(name):
    (family,) = (family for family in FAMILIES if family.__name__ == FAMILY_OF.get(name, name))
    return (draw(family, "respelling", seed) for seed in range(60))


def run(g, model, **changes):
    return check(model, g.feeds(), replace(g.recipe, **changes), tolerances=g.tolerances, compared=g.compared)


def report_of(g, model, folder, **changes):
    return fusions.build(save(model, folder / "a.onnx"), folder / "b.onnx", replace(g.recipe, **changes))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_fusion_is_right_alone_and_can_be_left_out(name, tmp_path):
    alone = (name, *BUILDS_ON.get(name, ()))
    g, model = next(case for case in respellings(name) if report_of(*case, tmp_path, fusions=alone).counts[name])
    assert run(g, model, fusions=alone).counts[name] > 0
    assert name not in run(g, model, fusions=tuple(other for other in BUILT_IN if other != name)).counts


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("layer_norm", "SimplifiedLayerNormalization"),
        ("attention", "ms::Attention"),
        ("attention", "ms::MultiHeadAttention"),
        ("group_query", "ms::GroupQueryAttention"),
        ("rotary", "ms::RotaryEmbedding"),
        ("embed_layer_norm", "ms::EmbedLayerNormalization"),
        ("group_norm", "ms::GroupNorm"),
        ("skip_group_norm", "ms::SkipGroupNorm"),
        ("channels_last", "ms::NhwcConv"),
        ("bias_split_gelu", "ms::BiasSplitGelu"),
        ("fast_gelu", "ms::FastGelu"),
        ("quick_gelu", "ms::QuickGelu"),
        ("gated_mlp", "ms::SwiGLU"),
        ("skip_layer_norm", "ms::SkipLayerNormalization"),
        ("skip_layer_norm", "ms::SkipSimplifiedLayerNormalization"),
        ("bias_add", "ms::BiasAdd"),
        ("winograd", "ms::FusedMatMul"),
        ("grouped_heads", "ms::FusedMatMul"),
        ("gelu", "ms::Gelu"),
        ("gelu", "ms::BiasGelu"),
    ],
)
def test_a_missing_kernel_is_not_used_and_the_result_is_right(name, operator, tmp_path, monkeypatch):
    def gains_it(report):
        return operator.removeprefix("ms::") in report.operators_after.keys() - report.operators_before.keys()

    g, model = next(case for case in respellings(name) if gains_it(report_of(*case, tmp_path)))
    has = Emitter.has
    monkeypatch.setattr(Emitter, "has", lambda build, other: other != operator and has(build, other))
    assert not gains_it(run(g, model))
