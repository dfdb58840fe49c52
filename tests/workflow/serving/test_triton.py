import importlib.util
import random
import re
import runpy
from pathlib import Path

import pytest
from google.protobuf import text_format

from tests.manifests import entry, optimized, publish
from workflow.records.verdict import Port, RunOptions
from workflow.serving.triton import model_name

MODEL, NAME = "zoo/bert/model.onnx", "zoo--bert--model"
ODD_NAME = 'é" } \\ \n name: "x'


@pytest.fixture(scope="module")
def parse():
    """With Triton's own schema, loaded by path: importing its package would need gRPC."""
    if not (client := importlib.util.find_spec("tritonclient")):
        pytest.skip("needs tritonclient")
    schema = runpy.run_path(str(Path(client.submodule_search_locations[0], "grpc", "model_config_pb2.py")))
    return lambda path: text_format.Parse(path.read_text(), schema["ModelConfig"]())


def verdict(output="tensor(float16)", **fields):
    takes = [
        Port(name=ODD_NAME, type="tensor(int64)", shape=("batch", None)),
        Port(name="t", type="tensor(bool)", shape=()),
    ]
    return optimized(takes=takes, gives=[Port(name="y", type=output, shape=("batch", 384))], **fields)


def pull(site, entries):
    publish(site, entries)
    return site.command("pull", str(site.folder / "repository"), "--layout", "triton")


def test_the_config_parses_and_names_stay_text(folder_site, parse):
    run = RunOptions(provider="CUDAExecutionProvider", provider_options={"prefer_nhwc": "1", "enable_cuda_graph": "1"})
    assert pull(folder_site, [entry(folder_site, MODEL, verdict=verdict(run=run))]).exit_code == 0
    config = parse(folder_site.folder / "repository" / NAME / "config.pbtxt")
    types = config.input[0].DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    assert (config.name, config.backend, config.max_batch_size) == (NAME, "onnxruntime", 0)
    assert [(port.name, types[port.data_type].name, list(port.dims)) for port in (*config.input, *config.output)] == [
        (ODD_NAME, "TYPE_INT64", [-1, -1]),
        ("t", "TYPE_BOOL", [1]),
        ("y", "TYPE_FP16", [-1, 384]),
    ]
    assert config.instance_group[0].kind == config.instance_group[0].KIND_GPU
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"prefer_nhwc": "1"})


def test_a_model_is_a_file_or_with_weights_a_folder(folder_site):
    site, home = folder_site, folder_site.folder / "repository" / NAME
    inline = entry(site, MODEL, b"inline", side_files={"zoo/bert/vocab.txt": b"words"}, verdict=verdict())
    external = entry(site, MODEL, b"external", {"zoo/bert/data/w.bin": b"w"}, verdict=verdict())
    for _ in range(2):
        pull(site, [inline])
        assert (home / "1/model.onnx").read_bytes() == b"inline"
        assert (home / "side_files/vocab.txt").read_bytes() == b"words"
        pull(site, [external])
        assert (home / "1/model.onnx/model.onnx").read_bytes() == b"external"
        assert (home / "1/model.onnx/data/w.bin").read_bytes() == b"w"


def test_changes_to_the_config_are_never_lost(folder_site):
    site, config = folder_site, folder_site.folder / "repository" / NAME / "config.pbtxt"
    pull(site, [entry(site, MODEL, b"1", verdict=verdict())])
    config.write_text("tuned")
    assert pull(site, [entry(site, MODEL, b"2", verdict=verdict())]).exit_code == 0
    assert "has your changes" in pull(site, [entry(site, MODEL, b"3", verdict=verdict("tensor(float)"))]).stdout
    assert (config.read_text(), (config.parent / "1/model.onnx").read_bytes()) == ("tuned", b"2")


def test_a_type_that_triton_lacks_fails_that_model_alone(folder_site):
    odd = entry(folder_site, "zoo/trees.onnx", verdict=verdict("seq(map(int64,tensor(float)))"))
    result = pull(folder_site, [odd, entry(folder_site, MODEL, verdict=verdict())])
    assert (result.exit_code, "Triton has no type for 'y'" in result.stdout) == (1, True)
    assert [path.name for path in (folder_site.folder / "repository").iterdir() if path.is_dir()] == [NAME]


def test_every_model_gets_a_plain_name_of_its_own():
    generator = random.Random(0)
    models = {"zoo/" + "".join(generator.choices("a-/_ é.", k=generator.randint(1, 6))) + ".onnx" for _ in range(3000)}
    names = {model_name(model) for model in models}
    assert len(names) == len(models)
    assert all(re.fullmatch(r"[A-Za-z0-9_.-]+", name) for name in names)
