"""The last additions to a build, for the inputs that its rewrites would otherwise not take."""

import onnx_ir as ir

from fusions.lower.builder import Builder
from fusions.passes.safeguards.empty import avoid_empty_launches
from fusions.passes.safeguards.reshapes import allow_several_zeros
from fusions.passes.safeguards.ties import check_ties


def add_safeguards(model: ir.Model, build: Builder) -> None:
    allow_several_zeros(model, build)
    avoid_empty_launches(model, build)
    check_ties(model, build)
