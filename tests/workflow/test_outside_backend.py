"""A backend and a precision from another package, through the commands that users call."""

import json

import onnx
import pytest

from tests.workflow.trial.graphs import encoder

pytestmark = pytest.mark.slow

PACKAGE = """
import numpy as np
from fusions.backends import Backend, Kernel
from fusions.graph.nodes import kind, operands, walk, weights
from fusions.precisions import Precision, Tolerance

SPARSE = Backend(
    ort_provider="CPUExecutionProvider",
    kernels={"ms::Gelu": Kernel()},
    tuning_options=({"Gelu": {"flavour": "mild"}},),
)

def shorten(model, build, report):
    for node in walk(model.graph):
        if kind(node) == "MatMul" and operands(node)[1].const_value is not None:
            matrix = operands(node)[1]
            build.begin(node, "short")
            node.replace_input_with(1, build.constant(weights(matrix).astype(np.float16), matrix.dtype))
            report.lowered.append(node.outputs[0].name)

SHORT = Precision(apply="outside:shorten", tolerance=Tolerance(1e-2, 1e-1, 0))
"""
ENTRY_POINTS = "[zoofuse.backends]\nsparse = outside:SPARSE\n[zoofuse.precisions]\nshort = outside:SHORT\n"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (home := tmp_path / "site/outside-1.dist-info").mkdir(parents=True)
    (home / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1\n")
    (home / "entry_points.txt").write_text(ENTRY_POINTS)
    (home.parent / "outside.py").write_text(PACKAGE)
    monkeypatch.setenv("PYTHONPATH", str(home.parent), prepend=":")


def test_only_the_kernels_that_a_backend_lists_are_emitted(installed, zoofuse, tmp_path):
    fused = zoofuse("fuse", encoder(tmp_path / "in.onnx"), tmp_path / "out.onnx", "--provider", "sparse", "--explain")
    assert fused.returncode == 0, fused.stderr
    assert {node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node if node.domain} <= {"Gelu"}
    assert "SkipLayerNormalization has no sparse kernel" in fused.stderr


def test_a_run_takes_them_from_the_config_to_the_manifest(installed, zoofuse, folder_site, tmp_path):
    edits = [("left, right = Split", "left, gated_part = Split"), ("z = Div", "right = Relu(gated_part)  z = Div")]
    folder_site.source.write("net/model.onnx", encoder(tmp_path / "in.onnx", edits=edits).read_bytes())
    folder_site.configure(
        targets={"edge": {"provider": "sparse", "precisions": ["short"]}},
        models=[{"store": "zoo", "min_speedup": 0, "time_budget": 0.2}],
    )
    run = zoofuse("run", folder_site.path)
    assert run.returncode == 0, run.stderr
    (entry,) = json.loads(zoofuse("show", folder_site.path, "--json").stdout)["entries"]
    verdict = entry["verdict"]
    assert [verdict["winner"]["recipe"][key] for key in ("provider", "precision")] == ["sparse", "short"]
    assert 1e-4 < verdict["error"] < verdict["tolerance"] == 1e-2
    assert {"flavour": "mild"} in [attempt["provider_options"] for attempt in verdict["entries"]]
