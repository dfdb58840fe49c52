"""Follows docs/guide.md from top to bottom, on tiny models and a real S3 server."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from PIL import Image

from tests.workflow.trial import graphs, texts
from workflow.cli import cli

pytestmark = pytest.mark.slow

GUIDE = (Path(__file__).parents[1] / "docs/guide.md").read_text()
STEPS = re.findall(r"^## ([^\n]*)|^```(\w+)\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)
QUICK = {"min_speedup": 0, "time_budget": 0.1}
"""Tiny models gain nothing that a race could show."""
NAMES = [("ids,", "input_ids,"), ("ids)", "input_ids)"), (" mask)", " attention_mask)"), ("(mask)", "(attention_mask)")]
VISION = """(float[n, 3, 8, 8] pixels) => (float[n, 4, 8, 8] y) {
    mixed = Conv(pixels, kernel)  gate = Sigmoid(mixed)  y = Mul(mixed, gate) }"""


@pytest.fixture
def models(tmp_path):
    folder = tmp_path / "models"
    graphs.encoder(folder / "embedder/model.onnx", edits=NAMES)
    texts.decoder(folder / "chat/model.onnx")
    for name in ("embedder", "chat"):
        texts.write(folder / name, texts.tokenizer() | {"samples.txt": texts.sentences(4)})
    graphs.save(folder / "vision/model.onnx", VISION, kernel=(4, 3, 1, 1))
    preprocessor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    texts.write(folder / "vision", {"preprocessor_config.json": json.dumps(preprocessor).encode()})
    (folder / "vision/samples").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(0, 255, (2, 8, 8, 3), np.uint8)):
        Image.fromarray(image).save(folder / f"vision/samples/{number}.jpg")
    return folder


def test_every_command_of_the_guide(models, s3, tried, environment_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    url, service, answers, printed = s3.new_store()["url"], {}, {}, {}

    def ask():
        service["embedder"].refresh()
        return service["embedder"].run({"input_ids": service["ids"], "attention_mask": service["ids"] * 0 + 1})["y"]

    for heading, language, text in STEPS:
        text = text.replace("s3://models/optimized", url)
        if heading == "Recover from a bad night":
            graphs.encoder(models / "embedder/model.onnx", edits=NAMES, half=5.0)
        elif language == "yaml":
            config = yaml.safe_load(text)
            config["models"] = [entry | QUICK for entry in config["models"]]
            Path("zoofuse.yaml").write_text(yaml.safe_dump(config))
        elif language == "python":
            exec(text, service)
        for line in text.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line)
            result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("zoofuse", 0), f"{line}\n{result.output}"
            printed[line] = result.stdout
            if service:
                answers.setdefault(line, ask())
    service["embedder"].close()

    published = json.loads(CliRunner().invoke(cli, ["show", url, "--json"]).stdout)
    verdicts = [entry["verdict"] for entry in published["entries"]]
    assert [(one["status"], one["inputs"], one["versions"]["onnxruntime"][:4]) for one in verdicts] == [
        ("optimized", "samples", "1.23")
    ] * 3
    assert printed["zoofuse show zoofuse.yaml embedder"].startswith("zoo/embedder/model.onnx on cpu: optimized")
    assert len(list(Path("repository").glob("*/config.pbtxt"))) == 3
    first = service["outputs"]["y"]
    assert np.linalg.norm(answers["zoofuse run zoofuse.yaml"]) > 5 * np.linalg.norm(first)
    np.testing.assert_array_equal(answers["zoofuse rollback zoofuse.yaml --only zoo/embedder"], first)
