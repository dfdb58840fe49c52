"""`zoofuse fuse`, plug-ins, and what the docs say of them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from fusions import catalog
from tests.fusions.graphs import Graph
from tests.fusions.models import encoder, save, two_products
from tests.fusions.running import FP32_TOLERANCE, assert_close, runner
from workflow.cli.fuse import command

DOCS = Path(__file__).parents[2] / "docs"
MODEL, FEEDS = encoder(layers=1)


def fuse(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def python(*arguments, **variables):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | variables)


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_a_file_is_fused_and_its_story_goes_to_standard_error(tmp_path):
    done = python("-m", "workflow", "fuse", save(MODEL, tmp_path / "a.onnx"), tmp_path / "new" / "b.onnx")
    assert (done.returncode, done.stdout) == (0, "") and "1 attention" in done.stderr
    assert_close(runner(tmp_path / "new" / "b.onnx")(FEEDS[0])[0], runner(MODEL)(FEEDS[0])[0], FP32_TOLERANCE)


def test_a_file_may_go_into_a_folder(tmp_path):
    (tmp_path / "out").mkdir()
    assert fuse(save(MODEL, tmp_path / "a.onnx"), tmp_path / "out").exit_code == 0
    assert "Softmax" not in operators(tmp_path / "out" / "a.onnx")


def test_options_choose_the_recipe(tmp_path):
    source, result = save(MODEL, tmp_path / "a.onnx"), tmp_path / "b.onnx"
    assert fuse(source, result, "--fusions", " gelu, layer_norm,").exit_code == 0
    assert {"Softmax", "BiasGelu", "LayerNormalization"} <= operators(result)
    assert fuse(source, result, "--provider", "CUDA", "--precision", "fp16").exit_code == 0
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in onnx.load(result).graph.initializer}


def test_explain_gives_the_reasons(tmp_path):
    g = Graph()
    source = save(g.model(g.Erf(g.input(4) * 0.7)), tmp_path / "a.onnx")
    assert "declined" not in fuse(source, tmp_path / "b.onnx").stderr
    assert "1 gelu declined: its coefficients" in fuse(source, tmp_path / "b.onnx", "--explain").stderr


def test_a_folder_keeps_its_paths_and_one_bad_model_fails_alone(tmp_path):
    good = ["a.onnx", "deep/er/é b.ONNX", "folder.onnx/z.onnx"]
    for name in good:
        save(MODEL, tmp_path / "in" / name, format="protobuf")
    (tmp_path / "in" / "bad\x1b[2J.onnx").touch()
    (tmp_path / "in" / "notes.txt").touch()
    done = fuse(tmp_path / "in", out := tmp_path / "out")
    assert done.exit_code == 1 and "is empty" in done.stderr and "\x1b" not in done.stderr
    assert sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()) == good


def test_results_inside_the_source_folder_are_not_fused_again(tmp_path):
    save(MODEL, tmp_path / "a.onnx")
    assert [fuse(tmp_path, tmp_path / "out").exit_code for _ in range(2)] == [0, 0]
    assert [path.name for path in (tmp_path / "out").rglob("*")] == ["a.onnx"]


def test_a_result_never_replaces_another_source(tmp_path):
    """With OUT the parent of IN, in/in/a.onnx would go to in/a.onnx."""
    source = save(MODEL, tmp_path / "in" / "a.onnx")
    save(two_products()[0], tmp_path / "in" / "in" / "a.onnx")
    fuse(tmp_path / "in", tmp_path)
    assert onnx.load(source) == MODEL


def test_a_result_never_replaces_the_weights_of_its_source(tmp_path):
    model, feeds = two_products(1500)
    source = save(model, tmp_path / "renamed.onnx", save_as_external_data=True, location="model.onnx.data")
    fuse(source, tmp_path / "model.onnx", "--precision", "fp16")
    assert_close(runner(source)(feeds[0])[0], runner(model)(feeds[0])[0], 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.onnx out.onnx", "does not exist"),
        ("in/a.onnx in/a.onnx", "OUT is IN"),
        ("in/a.onnx in", "OUT is IN"),
        ("in ./in/", "OUT is IN"),
        ("in file", "must be one too"),
        ("empty out", "no *.onnx"),
        ("in out --fusions gelo", "did you mean 'gelu'?"),
        ("in out --provider tpu", "tpu"),
        ("in out --precision bf16", "no cpu kernels for bf16"),
    ],
)
def test_a_wrong_call_exits_2_and_does_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    save(MODEL, Path("in/a.onnx"))
    Path("empty").mkdir()
    Path("file").touch()
    before, done = sorted(tmp_path.rglob("*")), fuse(*arguments.split())
    assert done.exit_code == 2 and cause in done.stderr
    assert sorted(tmp_path.rglob("*")) == before and onnx.load("in/a.onnx") == MODEL


def test_a_result_that_cannot_be_written_is_a_message(tmp_path):
    source = save(MODEL, tmp_path / "a.onnx")
    done = python("-m", "workflow", "fuse", source, source / "b.onnx")
    assert done.returncode in (1, 2) and "a.onnx" in done.stderr and "Traceback" not in done.stderr


LOADED = """
import sys, fusions
heavy = lambda: sorted({"ray", "boto3", "workflow", "onnxruntime", "onnx"} & sys.modules.keys())
fusions.available()
print(heavy())
fusions.build(sys.argv[1], sys.argv[2], fusions.Recipe("cuda", "fp16"))
print(heavy())
"""


def test_the_rewriter_imports_only_what_it_uses(tmp_path):
    done = python("-c", LOADED, save(MODEL, tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert done.stdout.splitlines() == ["[]", "['onnx']"], done.stderr


def test_the_docs_give_each_fusion_with_its_summary():
    rows = (DOCS / "fusions.md").read_text(encoding="utf-8").splitlines()
    for name in catalog.BUILT_IN:
        fusion = catalog.load_fusion(name)
        assert any(f"`{name}`" in row and fusion.summary in row for row in rows), f"| `{name}` | {fusion.summary} |"


def test_the_plug_in_in_the_docs_works(tmp_path):
    page = (DOCS / "extending.md").read_text(encoding="utf-8")
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], encoding="utf-8")
    (package := tmp_path / "example-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[{catalog.GROUP}]\nhard_swish = example:HARD_SWISH\n")
    g = Graph()
    x = g.input("batch", 64)
    model = g.model(*(x * g.Clip(x + shift, 0.0, 6.0) / 6.0 for shift in (3.0, 2.5)))
    source, result = save(model, tmp_path / "a.onnx"), tmp_path / "b.onnx"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = python("-m", "workflow", "fuse", source, result, PYTHONPATH=path)
    assert done.returncode == 0 and "1 hard_swish" in done.stderr, done.stderr
    for feed in g.feeds():
        for pair in zip(runner(result)(feed), runner(model)(feed), strict=True):
            assert_close(*pair, FP32_TOLERANCE)
