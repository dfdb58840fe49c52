"""Where weights may lie, and what is said of a file that is no usable model."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import fusions
from fusions import ModelError, Recipe
from fusions.graph import files
from tests.fusions.graphs import Graph
from tests.fusions.models import point_at, save, two_products
from tests.fusions.running import FP32_TOLERANCE, assert_close, check, runner

MODEL, FEEDS = two_products()
WHOLE = MODEL.SerializeToString()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
EXTERNAL = {"save_as_external_data": True, "size_threshold": 0}


def copy():
    return onnx.ModelProto.FromString(WHOLE)


def refusal(source):
    """The message; nothing may be left behind."""
    destination = source.parent / "results" / "model.onnx"
    with pytest.raises(ModelError) as raised:
        fusions.build(source, destination, Recipe())
    assert not list(destination.parent.glob("*"))
    return str(raised.value)


def assert_stands_alone(source, model, feed, tmp_path):
    """Only the reported files are kept, in another folder, and the source's are gone."""
    report = fusions.build(source, tmp_path / "built" / "result.onnx", Recipe())
    assert sorted(path.name for path in (tmp_path / "built").iterdir()) == sorted(report.files)
    shutil.rmtree(source.parent)
    moved = (tmp_path / "built").rename(tmp_path / "moved")
    assert fusions.weight_files(moved / report.files[0]) == report.files[1:]
    assert_close(runner(moved / report.files[0])(feed)[0], runner(model)(feed)[0], FP32_TOLERANCE)
    return report


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (bytes(1000), "not an ONNX model"),
        (b"\xff" * 1000, "not an ONNX model"),
        (MODEL.graph.initializer[0].SerializeToString(), "not an ONNX model"),
        *((WHOLE[:length], "truncated") for length in (1, 2, 100, len(WHOLE) // 2, len(WHOLE) - 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_file_that_is_no_model_is_named_with_the_cause(tmp_path, content, cause):
    (source := tmp_path / "broken.onnx").write_bytes(content)
    assert "broken.onnx" in refusal(source) and cause in refusal(source)
    with pytest.raises(ModelError, match=cause):
        fusions.weight_files(source)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    assert "cannot be read" in refusal(tmp_path / "absent.onnx")
    (tmp_path / "folder.onnx").mkdir()
    assert "folder.onnx" in refusal(tmp_path / "folder.onnx")


def test_a_changed_byte_gives_a_model_or_a_clear_error(tmp_path):
    g = Graph()
    x = g.Reshape(g.input("batch", 4) @ g.matrix(4, 4) * g.weight(4), [-1, 2, 2]).permute(0, 2, 1)
    whole = g.model(g.LayerNormalization(g.Softmax(x, axis=1) + x, g.weight(2))).SerializeToString()
    refused = 0
    for place in range(0, len(whole), 2):
        changed = whole[:place] + bytes([whole[place] ^ 1 << g.rng.integers(8)]) + whole[place + 1 :]
        (tmp_path / "model.onnx").write_bytes(changed)
        try:
            fusions.build(tmp_path / "model.onnx", tmp_path / "result.onnx", Recipe())
        except ModelError:
            refused += 1
    assert refused > len(whole) / 8


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph: graph.node[1].input.__setitem__(0, "nowhere"), "nothing produces 'nowhere'"),
        (lambda graph: setattr(graph.output[0], "name", "nowhere"), "nothing produces its output 'nowhere'"),
        (lambda graph: graph.node[0].input.__setitem__(0, graph.node[1].output[0]), "cycle"),
        (lambda graph: graph.node.append(graph.node[0]), "not a valid"),
        (lambda graph: graph.initializer[0].dims.append(2), "constant"),
        (lambda graph: setattr(graph.initializer[0], "raw_data", b"1234"), "constant"),
    ],
    ids=["input", "output", "cycle", "name_used_twice", "large_weight_too_short", "small_weight_too_short"],
)
def test_an_invalid_graph_is_refused(tmp_path, damage, cause):
    damage((model := copy()).graph)
    assert cause in refusal(save(model, tmp_path / "model.onnx"))


def test_nodes_may_come_in_any_order():
    model = copy()
    model.graph.node.reverse()
    assert check(model, FEEDS).operators_after == {"MatMul": 2, "Relu": 1}


@pytest.mark.parametrize(
    "location", ["../outside", "a/../../outside", "..\\outside", "C:\\outside", "{folder}/outside", ""]
)
def test_a_weight_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "outside").write_bytes(MODEL.graph.initializer[0].raw_data)
    point_at((model := copy()).graph.initializer[0], location.format(folder=tmp_path))
    source = save(model, tmp_path / "source" / "model.onnx")
    assert "outside the model's folder" in refusal(source)
    with pytest.raises(ModelError, match="outside the model's folder"):
        fusions.weight_files(source)


def test_a_link_to_a_weight_outside_the_folder_is_refused(tmp_path):
    source = save(MODEL, tmp_path / "source" / "model.onnx", location="weights", **EXTERNAL)
    (source.parent / "weights").symlink_to((source.parent / "weights").rename(tmp_path / "outside"))
    assert "link that points outside" in refusal(source)


def test_a_model_and_its_weights_may_both_link_into_a_cache(tmp_path):
    save(MODEL, tmp_path / "blobs" / "model.onnx", location="weights", **EXTERNAL)
    (tmp_path / "snapshot").mkdir()
    for index, name in enumerate(("model.onnx", "weights")):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(index)))
    assert_stands_alone(tmp_path / "snapshot" / "model.onnx", MODEL, FEEDS[0], tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "missing"), (POINTER, "Git LFS"), (bytes(30_000), "truncated")],
    ids=["missing", "pointer", "short"],
)
def test_a_bad_weight_file_is_named_with_the_cause(tmp_path, content, cause):
    source = save(MODEL, tmp_path / "model.onnx", location="weights.bin", **EXTERNAL)
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    assert fusions.weight_files(source) == ["weights.bin"]
    assert "weights.bin" in refusal(source) and cause in refusal(source)


@pytest.mark.parametrize("entries", [{"offset": -4}, {"offset": "four"}, {"offset": 2**70}, {"length": 8}], ids=str)
def test_a_weight_in_an_impossible_place_is_refused(tmp_path, entries):
    (tmp_path / "weights").write_bytes(bytes(100_000))
    point_at((model := copy()).graph.initializer[0], "weights", **entries)
    assert refusal(save(model, tmp_path / "model.onnx"))


def test_a_file_past_two_gigabytes_is_refused(tmp_path):
    with (source := tmp_path / "model.onnx").open("wb") as file:
        file.truncate(2**31)
    assert "external data" in refusal(source)


def test_the_limit_on_nodes_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_NODES", len(MODEL.graph.node))
    assert check(MODEL, FEEDS).operators_after["MatMul"] == 2
    monkeypatch.setattr(files, "MAX_NODES", len(MODEL.graph.node) - 1)
    assert "which is the limit" in refusal(save(MODEL, tmp_path / "model.onnx"))


def nested_loops(depth):
    """Each loop changes the shape of the value that it carries, which inference has to find out."""
    g = Graph()
    x = g.input(1)

    def loop(level):
        def step(_, going, y):
            return [going, g.Concat(y, loop(level - 1) if level > 1 else x, axis=0)]

        body = g.body(step, step=(np.int64, []), going=(bool, []), y=(np.float32, None))
        result = g.Loop(g.constant(1), g.constant(True), x, body=body)
        result.dtype = x.dtype
        return result

    return g.model(loop(depth))


def test_the_limit_on_nesting_is_exact(tmp_path):
    deepest = save(nested_loops(files.MAX_NESTING), tmp_path / "deepest.onnx")
    arguments = [sys.executable, "-m", "workflow", "fuse", deepest, tmp_path / "result.onnx"]
    subprocess.run(arguments, check=True, timeout=60)  # work that doubled with each level would take days
    assert "which is the limit" in refusal(save(nested_loops(files.MAX_NESTING + 1), tmp_path / "model.onnx"))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 0),
        (EXTERNAL | {"location": "all weights é.bin"}, 1),
        (EXTERNAL | {"location": "inner/weights"}, 1),
        (EXTERNAL | {"all_tensors_to_one_file": False}, 2),
    ],
    ids=["inline", "one_file", "subfolder", "a_file_for_each"],
)
@pytest.mark.parametrize("width", [80, 1100], ids=["small", "large"])
def test_weights_are_read_wherever_they_lie(tmp_path, options, count, width):
    model, feeds = two_products(width)
    (tmp_path / "source" / "inner").mkdir(parents=True)
    source = save(model, tmp_path / "source" / "model.onnx", **options)
    assert len(fusions.weight_files(source)) == count
    report = assert_stands_alone(source, model, feeds[0], tmp_path)
    assert report.files == ["result.onnx", "result.onnx.data"][: 1 + (width > 1000)]


@pytest.mark.parametrize("options", [{}, EXTERNAL | {"convert_attribute": True}], ids=["inline", "external"])
def test_weights_are_read_from_nodes_subgraphs_and_functions(tmp_path, options):
    g = Graph()
    x = g.input("batch", 80)

    def product():
        matrix = g.matrix(80, 80)
        g.nodes.append(helper.make_node("Constant", [], [matrix.name], value=g.initializers.pop()))
        return [x @ matrix]

    called = product()[0]
    opsets = [helper.make_opsetid("", g.opset)]
    g.functions.append(helper.make_function("local", "Product", [x.name], [called.name], g.nodes, opsets))
    g.nodes = [helper.make_node("Product", [x.name], [called.name], domain="local")]
    (chosen,) = g.branch(lambda: [x @ g.matrix(80, 80)], product)
    next(a for a in g.nodes[-1].attribute if a.name == "then_branch").g.initializer.append(g.initializers.pop())
    model = g.model(called + chosen + product()[0])
    assert_stands_alone(save(model, tmp_path / "source" / "model.onnx", **options), model, g.feeds()[0], tmp_path)


def test_a_weight_may_be_a_list_of_numbers():
    tensor = (model := copy()).graph.initializer[0]
    tensor.float_data.extend(onnx.numpy_helper.to_array(tensor).ravel())
    tensor.ClearField("raw_data")
    assert check(model, FEEDS, Recipe(precision="fp16")).lowered


def test_a_sparse_weight_is_refused(tmp_path):
    dense = (model := copy()).graph.initializer.pop()
    values, places = (
        onnx.numpy_helper.from_array(np.ones(1, np.float32), dense.name),
        onnx.numpy_helper.from_array(np.array([3])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, dense.dims))
    assert "save them as dense" in refusal(save(model, tmp_path / "model.onnx"))


def test_a_model_may_be_rebuilt_in_place(tmp_path):
    model, feeds = two_products(1100)
    source = save(model, tmp_path / "model.onnx", location="model.onnx.data", **EXTERNAL)
    for _ in range(2):
        fusions.build(source, source, Recipe())
    assert_close(runner(source)(feeds[0])[0], runner(model)(feeds[0])[0], FP32_TOLERANCE)


@pytest.mark.slow
def test_a_model_of_over_two_gigabytes_is_built(tmp_path):
    """Nine weights of 8192 by 8192. They are zeros, which take no disk in the source, but for one number each."""
    g, side = Graph(), 8192
    y = g.input(1, side)
    with (tmp_path / "weights").open("wb") as file:
        for index in range(9):
            y = y @ g.constant(0.0)
            g.initializers[-1].dims.extend([side, side])
            point_at(g.initializers[-1], "weights", offset=index * 4 * side**2, length=4 * side**2)
            file.seek((index + 1) * 4 * side**2 - 4)
            file.write(np.float32(index + 1).tobytes())
    report = fusions.build(save(g.model(y), tmp_path / "model.onnx"), tmp_path / "result.onnx", Recipe())
    try:
        weights = fusions.load(tmp_path / "result.onnx").graph.initializers.values()
        assert [weight.const_value.numpy()[-1, -1] for weight in weights] == list(range(1, 10))
        assert report.operators_after == {"MatMul": 9}
    finally:
        (tmp_path / "result.onnx.data").unlink()


def test_folding_does_not_inflate_a_model(tmp_path):
    g = Graph()
    model = g.model(g.input(1) + g.Tile(g.weight(16, 16), [512, 512]) * 2.0)
    report = fusions.build(save(model, tmp_path / "model.onnx"), tmp_path / "result.onnx", Recipe())
    assert report.files == ["result.onnx"] and (tmp_path / "result.onnx").stat().st_size < 2 * model.ByteSize()


@pytest.mark.parametrize("error_number", [errno.EIO, errno.EACCES])
def test_io_error_on_a_linked_destination_does_not_overwrite_the_source(error_number, tmp_path, monkeypatch):
    source = save(two_products()[0], tmp_path / "source" / "model.onnx", save_as_external_data=True, location="weights")
    (link := tmp_path / "link").symlink_to(source.parent)
    weights_before, lstat = (source.parent / "weights").read_bytes(), os.lstat

    def fail_on_link(path, **options):
        if os.fspath(path) == str(link):
            raise OSError(error_number, os.strerror(error_number))
        return lstat(path, **options)

    monkeypatch.setattr(os, "lstat", fail_on_link)
    with pytest.raises(OSError, match=os.strerror(error_number)):
        fusions.build(source, link / "weights", fusions.Recipe())
    assert (source.parent / "weights").read_bytes() == weights_before
