import random
import re
import runpy
from pathlib import Path, PurePosixPath

import jsonschema
import numpy as np
import pytest
import yaml

from workflow.spec import config as sections
from workflow.spec.config import Config, load_config
from workflow.spec.config_globs import matches, reaches
from workflow.spec.errors import ConfigError
from workflow.spec.trial import TrialSettings

ROOT = Path(__file__).parents[3]
EXAMPLES = sorted((ROOT / "configs").glob("*.yaml"))
CLEAN = """\
stores:
  zoo: {url: s3://models/raw, endpoint: "http://127.0.0.1:9000"}
  out: {url: ./optimized}
fusion_sets:
  norms: [layer_norm]
targets:
  gpu: {provider: cuda, precisions: [fp16]}
models:
  - store: zoo
    include: ["bert/*.onnx"]
    targets: [gpu]
    tolerance: {fp16: 0.001}
    shapes: [{batch: 8, pixels: [1, 3]}]
    time_budget: 120
publish: {store: out}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_HOST", "127.0.0.1")
    monkeypatch.setenv("BLANK", "")

    def load(text):
        path = tmp_path / "zoo.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path)

    return load


def edited(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new, 1)


def test_settings_reach_the_trial(load, tmp_path):
    extra = "    accept: check.py:same\n    custom_ops: ops.so\n    fusion_sets: [norms, default]\n    timeout: 1h\n"
    config = load(edited("publish:", extra + "publish:"))
    assert config.stores["out"].url == str(tmp_path / "optimized")
    assert config.trial_settings(config.models[0], "gpu") == TrialSettings(
        provider="cuda",
        precisions=("fp16",),
        fusion_sets=(("layer_norm",), None),
        tolerance={"fp16": 0.001},
        shapes=({"batch": 8, "pixels": (1, 3)},),
        custom_ops=(str(tmp_path / "ops.so"),),
        accept=f"{tmp_path / 'check.py'}:same",
        race_seconds=120,
        timeout_seconds=3600,
    )


def test_paths_mean_the_same_on_every_node(load, tmp_path):
    (tmp_path / "check.py").symlink_to("..this-pod/check.py")
    config = load(edited("time_budget: 120", "accept: check.py:same\n    custom_ops: ~nobody-here/$$1.so"))
    assert config.models[0].accept == f"{tmp_path}/check.py:same"
    assert config.models[0].custom_ops == (f"{tmp_path}/~nobody-here/$1.so",)


def test_the_least_config_takes_every_default(load):
    config = load("stores: {no: ./a, été 1.10: ./b}\nmodels: {store: no}\npublish: été 1.10\ntargets:\n")
    assert list(config.stores) == ["no", "été 1.10"]
    assert config.cluster.address == "local"
    assert config.trial_settings(config.models[0], "cpu") == TrialSettings()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n" + CLEAN + "...\n",
        edited("0.001", "1e-3"),
        edited("0.001", '"0.001"'),
        edited("cuda", "CUDA"),
        edited("cuda", "CUDAExecutionProvider"),
        edited("[fp16]", "FP16"),
        edited("{fp16:", "{FP16:"),
        edited("[gpu]", "gpu"),
        edited("[layer_norm]", "layer_norm"),
        edited('["bert/*.onnx"]', "bert/*.onnx"),
        edited("[{batch: 8, pixels: [1, 3]}]", "{batch: 8, pixels: [1, 3]}"),
        edited("s3://models/raw", "S3://models/raw/"),
        edited(":9000", ":9000/"),
        edited("{url: ./optimized}", "optimized/"),
        edited("127.0.0.1", "${ZOO_HOST}"),
        edited("9000", "${ZOO_PORT:-9000}"),
        edited("{url: s3", '{region: "${BLANK:-}", url: s3'),
        edited("120", "2m"),
        edited("{store: out}", "out\ncluster: LOCAL"),
        "x-base: &base {store: zoo, targets: [other]}\n" + edited("store: zoo", "<<: *base"),
    ],
    ids=lambda text: "",
)
def test_ordinary_forms_mean_the_same(load, text):
    assert load(text).model_dump() == load(CLEAN).model_dump()


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("publish:", "pubilsh:", 15, "unknown key 'pubilsh'; did you mean 'publish'?"),
        ("include:", "includes:", 10, "did you mean 'include'?"),
        ("    targets: [gpu]", "    store: zoo", 11, "duplicate key, first given on line 9"),
        ("store: zoo", "store: zo", 9, "unknown store 'zo'; did you mean 'zoo'?"),
        ("{store: out}", "outt", 15, "did you mean 'out'?"),
        ("[layer_norm]", "\n    - gelu\n    - LayerNorm", 7, "unknown fusion 'LayerNorm'; did you mean 'layer_norm'?"),
        ("time_budget: 120", "require: {atention: 1}", 14, "did you mean 'attention'?"),
        ("time_budget: 120", "fusion_sets: norm", 14, "did you mean 'norms'?"),
        ("[gpu]", "[GPU]", 11, "unknown target 'GPU'; did you mean 'gpu'?"),
        ("[gpu]", "[]", 11, "cannot be empty"),
        ("cuda", "tensorrt", 7, "choose from cpu, cuda"),
        ("[fp16]", "[fp61]", 7, "did you mean 'fp16'?"),
        ("cuda, precisions: [fp16]", "cpu, precisions: [bf16]", 7, "no cpu kernels for bf16; that provider takes fp16"),
        ("provider: cuda, ", "", 7, "targets.gpu.provider: this key is required"),
        ("publish: {store: out}", "", 1, "publish: this key is required"),
        ("127.0.0.1", "${ZOO_HOSTS}", 2, "the variable ZOO_HOSTS is not set; did you mean ZOO_HOST?"),
        ("127.0.0.1", "${BLANK}", 2, "the variable BLANK is empty"),
        ("./optimized", "$ZOO_HOST", 3, "write a variable as ${NAME}"),
        ("127.0.0.1", "${ ZOO_HOST }", 2, "write a variable as ${NAME}"),
        ("http://", "", 2, "starts with http://"),
        ("s3://models", "gs://models", 2, "expected s3://bucket/prefix"),
        ("s3://models", "s3:/models", 2, "expected s3://bucket/prefix"),
        ("s3://models/raw", "models/raw", 2, "only a store whose url starts with s3://"),
        ("./optimized", "hf://owner/name", 15, "read only"),
        ("  out:", "  ../out:", 3, "no slashes"),
        ("0.001", "-1", 12, "must be greater than 0"),
        ("0.001", ".nan", 12, "expected a number"),
        ("batch: 8", "batch: many", 13, "expected a whole number"),
        ("time_budget: 120", "accept: check.py", 14, "expected module:function"),
        ('["bert/*.onnx"]', "**/*.onnx", 10, "put quotes around"),
        ('"http://127.0.0.1:9000"', "${ZOO_HOST}", 2, "put quotes around"),
        ("    targets", "\ttargets", 11, "not tabs"),
        ("store: zoo", "store:\N{NO-BREAK SPACE}zoo", 10, "no-break space"),
        ("[gpu]", "&loop [*loop]", 9, "more than 20 levels"),
        (CLEAN, "- a list", 1, "expected `key: value` pairs"),
    ],
)
def test_a_mistake_names_its_line_and_cause(load, old, new, line, cause):
    with pytest.raises(ConfigError, match=rf"^\S+zoo.yaml:{line}: .*{re.escape(cause)}.*\Z"):
        load(edited(old, new))


@pytest.mark.parametrize("new", ['"http://me:hunter2@host"', '"http://host", aws_secret_access_key: hunter2'])
def test_credentials_are_refused_and_not_repeated(load, new):
    with pytest.raises(ConfigError, match="credentials come from") as raised:
        load(edited('"http://127.0.0.1:9000"', new))
    assert "hunter2" not in str(raised.value)


CHAIN = "x-0: &m0 {}\n" + "".join(f"x-{n + 1}: &m{n + 1} {{<<: *m{n}}}\n" for n in range(1500)) + "limits: *m1500\n"


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (CHAIN, "chained 200 times at most"),
        (f"x-a: &a {'a' * 10**6}\nlimits: [{'*a, ' * 5000}]\n", "4,096 characters at most"),
        (f"x-a: &a {'a' * 4000}\nlimits: [{'*a, ' * 5000}]\n", "expands to more than"),
    ],
    ids=["a chain of merges", "a long string", "many aliases"],
)
def test_a_config_that_expands_without_bound_is_refused(load, extra, cause):
    with pytest.raises(ConfigError, match=cause):
        load(CLEAN + extra)


def test_damaged_files_load_or_give_a_config_error(load):
    generator, refused = random.Random(0), 0
    for _ in range(300):
        text = bytearray(CLEAN.encode())
        start = generator.randrange(len(text))
        text[start : start + generator.randrange(12)] = generator.choices(b' \n:-[]{}&*!~,"\0\xe9', k=2)
        try:
            load(bytes(text))
        except ConfigError as error:
            assert re.match(r"\S+zoo.yaml:\d+: ", str(error))
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("publish", "patterns", "read_back"),
    [
        ("zoo", "", True),
        ("zoo/fast", "", True),
        (".", "", False),
        ("zoo-fast", "", False),
        ("zoo/fast", "include: '**/encoder.onnx'", True),
        ("zoo/fast", "include: 'f*'", True),
        ("zoo/fast", "include: 'raw/**'", False),
        ("zoo/fast", "include: '*.onnx'", False),
        ("zoo/fast", "exclude: fast/", False),
        ("zoo/fast", "exclude: 'fast/**'", False),
    ],
)
@pytest.mark.parametrize("root", [".", "s3://bucket"])
def test_the_publish_store_is_never_a_source(load, root, publish, patterns, read_back):
    text = f"stores: {{a: {root}/zoo, b: {root}/{publish}}}\nmodels: {{store: a, {patterns}}}\npublish: b"
    if read_back:
        with pytest.raises(ConfigError, match=r":3: .* would be read back"):
            load(text)
    else:
        assert load(text).sources == ["a"]


def test_a_server_is_the_same_under_another_spelling(load, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://localhost:9000/")
    with pytest.raises(ConfigError, match="would be read back"):
        load(edited("./optimized", "s3://models/raw/out").replace("bert/", "**/"))


def test_the_last_entry_applies_on_its_targets(load):
    config = load("""
        stores: {a: ./a, b: ./b}
        targets: {small: cpu, large: cuda}
        models: [{store: a, exclude: old}, {store: a, include: bert/, targets: large, padding: right}]
        publish: b""")
    chosen = config.select("a", ["bert/model.onnx", "bert/config.json", "old/model.onnx", "vit.onnx"])
    assert {path: {name: entry.padding for name, entry in targets.items()} for path, targets in chosen.items()} == {
        "bert/model.onnx": {"small": "any", "large": "right"},
        "vit.onnx": {"small": "any", "large": "any"},
    }


@pytest.mark.parametrize(
    ("listing", "hint"),
    [
        ([], "which holds none"),
        (["config.json", "model.safetensors"], "model.safetensors must be exported first"),
        (["bart/a.onnx"], "mean 'bart/a.onnx'"),
        (["x/bert/a.onnx"], "mean '**/bert/*.onnx'"),
    ],
)
def test_a_pattern_that_matches_nothing_is_a_mistake(load, listing, hint):
    with pytest.raises(ConfigError, match=rf":10: .*matches no .onnx file.*{re.escape(hint)}"):
        load(CLEAN).select("zoo", listing)


@pytest.mark.parametrize("store", ["s3://models/optimized", "."])
def test_a_store_in_place_of_a_config_is_named_as_the_mistake(store):
    with pytest.raises(ConfigError, match="takes a config file, and no store's URL or folder"):
        load_config(store)


@pytest.mark.parametrize("text", ["", "# stores:\n\n", "---\n", "{}"])
def test_an_empty_config_says_how_to_get_one(load, text):
    with pytest.raises(ConfigError, match=r"is empty; .*`zoofuse init`"):
        load(text)


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("**/*.onnx", "a.onnx", True),
        ("**/*.onnx", "a/b/c.onnx", True),
        ("*.onnx", "a/b.onnx", False),
        ("./a/", "a/b/c.onnx", True),
        ("a", "ab/c.onnx", False),
        ("v[0-9]/?.onnx", "v2/a.onnx", True),
        ("v[!0-9]/a.onnx", "v2/a.onnx", False),
        ("a [old] (1).onnx", "a [old] (1).onnx", True),
        ("caf\u00e9/*", "cafe\u0301/a.onnx", True),
    ],
)
def test_patterns(pattern, path, expected):
    assert matches(pattern, path) == expected


def test_a_pattern_reaches_the_folders_of_all_that_it_matches():
    generator, matched = random.Random(0), 0
    for _ in range(2000):
        pattern = "/".join(generator.choices(["a", "b", "*", "**", "?"], k=generator.randint(1, 3)))
        path = PurePosixPath(*generator.choices("ab", k=generator.randint(2, 4)))
        if matches(pattern, str(path)):
            matched += 1
            assert reaches(pattern, str(path.parent))
    assert matched > 500


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_examples_load_and_fit_the_schema(path, monkeypatch):
    monkeypatch.setenv("ZOO_BUCKET", "models")
    config = load_config(path)
    assert config.trial_settings(config.models[-1], next(iter(config.targets))).precisions
    jsonschema.validate(yaml.safe_load(path.read_text()), Config.model_json_schema())


def test_the_example_check_ignores_padding_but_not_words():
    agree = runpy.run_path(str(ROOT / "configs/checks.py"))["embeddings_agree"]
    inputs, states = [{"attention_mask": np.array([[1, 0]])}], np.array([[[1.0, 0.0], [0.0, 1.0]]])
    original, other_padding, other_word = ([{"last_hidden_state": states * by}] for by in (1, [1, -9], [-1, 1]))
    assert agree(inputs, original, other_padding)
    assert not agree(inputs, original, other_word)


def test_the_manual_has_every_key():
    manual = (ROOT / "docs/config.md").read_text()
    keys = {key for section in sections.Section.__subclasses__() for key in section.model_fields}
    assert {key for key in keys if f"`{key}`" not in manual} == set()
