import json
import re
from pathlib import Path

from click.testing import CliRunner

from workflow.cli import cli
from workflow.spec.config import load_config


def init(path):
    return CliRunner().invoke(cli, ["init", str(path)])


def test_the_new_config_loads_with_and_without_its_commented_keys(tmp_path):
    path = tmp_path / "new/zoo.yaml"
    assert init(path).exit_code == 0
    assert load_config(path).sources == ["hub"]
    path.write_text(re.sub(r"(?m)^( *)# (?= *\w+:)", r"\1", path.read_text()))
    config = load_config(path)
    assert (config.models[0].require, config.cluster.wait) == ({"attention": 6}, 600)


def test_an_existing_config_is_kept(tmp_path):
    (tmp_path / "zoo.yaml").write_text("mine")
    assert init(tmp_path / "zoo.yaml").exit_code == 2
    assert (tmp_path / "zoo.yaml").read_text() == "mine"


def test_the_examples_schema_is_current(tmp_path):
    init(tmp_path / "zoo.yaml")
    folders = (tmp_path, Path(__file__).parents[3] / "configs")
    new, kept = (json.loads((folder / "zoofuse.schema.json").read_text()) for folder in folders)
    assert kept == new, "zoofuse init --schema > configs/zoofuse.schema.json"
