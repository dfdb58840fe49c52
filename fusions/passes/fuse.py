"""Applies each fusion at each of its anchors. A fault in one costs that rewrite alone."""

from collections.abc import Mapping

import onnx_ir as ir

from fusions.algebra.contents import Unknown
from fusions.algebra.dims import SHAPE, shape
from fusions.catalog import Fusion, load_fusion
from fusions.graph.edit import redirect, remove_unused
from fusions.graph.nodes import kind, walk
from fusions.lower.builder import Builder
from fusions.report import Applied, Declined, Fault, Refusal, Report

_FAULTS = (Exception, SystemExit)


class Fuser:
    def __init__(self, builder: Builder, report: Report, limit: int | None) -> None:
        """`limit` stops after that many rewrites, which is how a faulty one is searched for."""
        self.builder, self.report, self.limit = builder, report, limit
        self.left_out = set(builder.recipe.skip)

    def apply(self, name: str) -> None:
        try:
            fusion = load_fusion(name)
            for _ in range(fusion.rounds):
                if not self._one_round(name, fusion):
                    break
        except _FAULTS as error:
            self.report.faults.append(Fault.of(name, "", error))

    def _one_round(self, name: str, fusion: Fusion) -> bool:
        """Returns whether anything changed."""
        applied, before = self.report.applied, len(self.report.applied)
        for node in [node for node in walk(self.builder.model.graph) if kind(node) in fusion.anchors]:
            rewrite = Applied(name, f"{name}@{node.outputs[0].name}")
            if node.graph is not None and rewrite.id not in self.left_out and len(applied) != self.limit:
                self._try(rewrite, fusion, node)
        return len(applied) > before

    def _try(self, rewrite: Applied, fusion: Fusion, anchor: ir.Node) -> None:
        builder, report = self.builder, self.report
        builder.begin(anchor, rewrite.fusion)
        try:
            if replacements := fusion.rewrite(anchor, builder):
                builder.check(replacements)
                _replace(replacements)
                report.applied.append(rewrite)
        except Refusal as refusal:
            report.declined.append(Declined(rewrite.fusion, rewrite.at, str(refusal)))
        except Unknown:
            report.declined.append(Declined(rewrite.fusion, rewrite.at, "a shape or an axis is known only at run time"))
        except _FAULTS as error:
            report.faults.append(Fault.of(rewrite.fusion, rewrite.at, error))
            self.left_out.add(rewrite.id)
        builder.end()


def _replace(replacements: Mapping[ir.Value, ir.Value]) -> None:
    for old, new in replacements.items():
        new.type = new.type or old.type
        if shape(new) is None:
            SHAPE.set(new, shape(old))
        redirect(old, new)
    remove_unused([old.producer() for old in replacements])
