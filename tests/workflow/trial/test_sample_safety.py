"""A sample's name and content stay out of the verdict, and its decoded size is limited."""

import io
import json
import os
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

from tests.workflow.trial.graphs import compare, encoder, save
from tests.workflow.trial.texts import CLS, SEP, tokenizer, write
from workflow.trial.inputs import limits, samples
from workflow.trial.inputs.text import tokenize

IMAGE_MODEL = "(float[n, 3, 4, 4] x) => (float[n, 3, 4, 4] y) { y = Tanh(x) }"
VECTOR_MODEL = "(float[n, t] x) => (float[n, t] y) { y = Tanh(x) }"
CROP_CONFIG = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 224}, "crop_size": 4}


def test_a_verdict_holds_neither_the_name_nor_the_content_of_a_sample(tmp_path, caplog):
    model, mask = encoder(tmp_path / "m.onnx"), np.ones((1, 3), int)
    write(tmp_path, tokenizer() | {"samples/customer_text.txt": b"w5 w6\nw7\n", "samples/customer_photo.png": b""})
    np.savez(tmp_path / "samples/customer_valid.npz", ids=[[1, 2, 3]], mask=mask)
    np.savez(tmp_path / "samples/customer_invalid.npz", ids=[[1, 2, 55501234]], mask=mask)
    np.savez(tmp_path / "samples/customer_unrelated.npz", other=mask)
    (tmp_path / "check.py").write_text("def check(inputs, old, new):\n    raise KeyError(55501234)\n")
    verdict, failure = compare(model, model), compare(model, model, accept=f"{tmp_path}/check.py:check")
    assert {"sample 3", "text samples, batch 1"} < set(verdict.cases)
    assert "running Gather node" in " ".join(verdict.notes)
    assert "failed with KeyError" in failure.reason
    for secret in ("customer", "55501234"):
        assert secret not in verdict.model_dump_json() + failure.model_dump_json()
        assert secret in caplog.text


@pytest.mark.parametrize(
    ("dtype", "shape"), [("<f4", (2**15, 2**13)), ("|b1", (2**14, 2**13)), ("<U0", (2**14, 2**13))]
)
def test_an_archive_over_the_limit_is_refused_from_its_header(tmp_path, dtype, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    model = save(tmp_path / "m.onnx", VECTOR_MODEL)
    assert "over the limit of 256 MiB" in compare(model, model).reason


def test_a_tensor_file_over_the_limit_is_refused(tmp_path):
    tensor = onnx.TensorProto(name="x", data_type=onnx.TensorProto.BOOL, dims=[2**14, 2**13])
    write(tmp_path, {"test_data_set_0/input_0.pb": tensor.SerializeToString()})
    model = save(tmp_path / "m.onnx", VECTOR_MODEL)
    assert "its arrays would take 512 MiB" in compare(model, model).reason
    os.truncate(tmp_path / "test_data_set_0/input_0.pb", 2**30)
    assert "its files would take 1,024 MiB" in compare(model, model).reason


def test_the_total_size_of_the_samples_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_TOTAL_BYTES", limits.MIB)
    for index in range(3):
        np.savez_compressed(tmp_path / f"{index}.npz", x=np.zeros((1, 2**17), "f"))
    model = save(tmp_path / "m.onnx", VECTOR_MODEL)
    assert "sample 3 cannot be read (it and the samples before it" in compare(model, model).reason


@pytest.mark.parametrize(
    ("size", "config", "expected"),
    [
        ((1, 6000), CROP_CONFIG, "the preprocessor would give it 301,056,000 pixels"),
        ((9000, 9000), CROP_CONFIG, "it has 81,000,000 pixels"),
        ((5000, 5000), CROP_CONFIG | {"do_resize": False}, "the preprocessor would give it 25,000,000 pixels"),
        ((8, 8), {"image_processor_type": "Swin2SRImageProcessor", "size_divisor": 30_000}, "needs over 1,536 MiB"),
    ],
)
def test_an_image_over_a_limit_is_refused(tmp_path, size, config, expected):
    write(tmp_path, {"preprocessor_config.json": json.dumps(config).encode(), "samples/a.png": b""})
    Image.new("1", size).save(tmp_path / "samples/a.png")
    model = save(tmp_path / "m.onnx", IMAGE_MODEL)
    assert expected in compare(model, model).reason


def test_a_sound_over_the_limit_is_refused_from_its_header(tmp_path):
    config = {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}
    write(tmp_path, {"preprocessor_config.json": json.dumps(config).encode(), "samples/a.flac": b""})
    soundfile.write(path := tmp_path / "samples/a.flac", np.zeros((16, 8)), 655_350)
    content = bytearray(path.read_bytes())
    content[22:26] = (2**30).to_bytes(4)  # the frame count in the STREAMINFO block
    path.write_bytes(content)
    model = save(tmp_path / "m.onnx", VECTOR_MODEL)
    assert "the decoded sound would take 400 MiB" in compare(model, model).reason


def test_a_long_line_of_text_is_not_held_in_memory(tmp_path):
    write(tmp_path, tokenizer() | {"samples.txt": b"w5 " * 2**23 + b"\nw7\n"})
    tracemalloc.start()
    texts = tokenize({"sample 1": tmp_path / "samples.txt"}, tmp_path, 4).texts
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sorted(text.ids for text in texts) == [[CLS, 5, 5, SEP], [CLS, 7, SEP]]
    assert peak_bytes < 12 * limits.MIB


def test_an_io_error_is_not_taken_for_an_absent_sample(tmp_path):
    model = save(tmp_path / "m.onnx", VECTOR_MODEL)
    (tmp_path / "samples").symlink_to("samples")
    with pytest.raises(OSError, match="symbolic links"):
        compare(model, model)


def test_an_io_error_in_a_sample_is_retried_by_the_next_run(tmp_path):
    model = save(tmp_path / "m.onnx", VECTOR_MODEL)
    (tmp_path / "test_data_set_0/input_0.pb").mkdir(parents=True)
    verdict = compare(model, model)
    assert (verdict.status, verdict.lasting) == ("failed", False)
    assert "an I/O error occurred while sample 1 was read" in verdict.reason
