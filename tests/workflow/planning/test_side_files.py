"""A host receives the files that a model needs, and no others. Each test publishes a directory and pulls it."""

import json

import pytest

from tests import proxy as faults
from tests.manifests import entry
from tests.sites import statuses, tiny_model
from workflow.records.manifest import SourceFile

pytestmark = pytest.mark.usefixtures("untried")

GRAPH = tiny_model().SerializeToString()
PRIVATE_NAMES = ["training_config.json", "deploy_config.json", "config.yaml", "training_args.bin", "train.py", ".env"]


def describe_modules(*modules):
    return [{"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in modules]


def with_empty_content(*names):
    return {name: {} for name in names}


# For each format: the files that a host needs, by path with their JSON content, and the paths that it does not need.
FORMATS = {
    "transformers": (
        with_empty_content(
            "onnx/model.onnx",
            "config.json",
            "generation_config.json",
            "preprocessor_config.json",
            "tokenizer.json",
            "tokenizer_config.json",
            "dict.txt",
            "chat_template.jinja",
            "additional_chat_templates/tools.jinja",
            "qformer_tokenizer/vocab.txt",
        ),
        ["model.safetensors", "README.md", "checkpoint-500/config.json", "additional_chat_templates/notes.txt"],
    ),
    "transformers with custom code": (
        with_empty_content("model.onnx", "configuration_x.py", "helpers.py")
        | {
            "config.json": {"auto_map": {"AutoConfig": "configuration_x.X", "AutoModel": "modeling_x.X"}},
            "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_x.X", None]}},
            "tokenization_x.py": b"from .helpers import split\n",
        },
        ["modeling_x.py"],
    ),
    "timm": (with_empty_content("model.onnx", "config.json", "labels.txt"), ["model.safetensors", "dict.txt"]),
    "piper": (with_empty_content("voice.onnx", "voice.onnx.json"), ["voice.json"]),
    "sentence-transformers": (
        with_empty_content(
            "onnx/model.onnx",
            "config.json",
            "config_sentence_transformers.json",
            "sentence_bert_config.json",
            "1_Pooling/config.json",
            "2_Dense/config.json",
            "2_Dense/model.safetensors",
            "projection/pytorch_model.bin",
        )
        | {
            "modules.json": describe_modules(
                ("", "Transformer"),
                ("1_Pooling", "Pooling"),
                ("2_Dense", "Dense"),
                ("projection", "Dense"),
                ("4_Normalize", "Normalize"),
            )
        },
        ["model.safetensors", "2_Dense/pytorch_model.bin", "2_Dense/optimizer.pt", "3_Dense/model.safetensors"],
    ),
    "sentence-transformers with a router": (
        with_empty_content("query/onnx/model.onnx", "query/tokenizer.json", "dense/model.safetensors")
        | {
            "modules.json": describe_modules(("", "Router")),
            "router_config.json": {
                "types": {"query": "sentence_transformers.Transformer", "dense": "sentence_transformers.Dense"}
            },
        },
        ["query/model.safetensors"],
    ),
    "diffusers from optimum": (
        with_empty_content(
            "unet/model.onnx",
            "unet/config.json",
            "vae_decoder/model.onnx",
            "vae_decoder/config.json",
            "vae_encoder/config.json",
            "scheduler/scheduler_config.json",
            "tokenizer_2/merges.txt",
        )
        | {
            "model_index.json": {"_class_name": "Pipeline", "safety_checker": [None, None]}
            | {name: ["diffusers", "Class"] for name in ("unet", "vae", "scheduler", "tokenizer_2")}
        },
        ["logs/config.json", "safety_checker/config.json", "vae/diffusion_pytorch_model.safetensors"],
    ),
    "diffusers with a PyTorch component": (
        with_empty_content("unet/model.onnx", "checker/config.json", "checker/model.safetensors")
        | {"model_index.json": {"unet": ["diffusers", "OnnxRuntimeModel"], "checker": ["transformers", "Checker"]}},
        ["unet/diffusion_pytorch_model.safetensors"],
    ),
}


def write_files(site, files, prefix=""):
    for path, content in files.items():
        encoded = content if isinstance(content, bytes) else json.dumps(content).encode()
        site.source.write(prefix + path, GRAPH if path.endswith(".onnx") else encoded)


@pytest.mark.parametrize("prefix", ["", "team/model/"])
@pytest.mark.parametrize("format_name", FORMATS)
def test_a_host_receives_exactly_the_files_of_the_format(folder_site, format_name, prefix):
    expected, unneeded = FORMATS[format_name]
    directories = {path[: path.rfind("/") + 1] for path in expected}
    private = [directory + name for directory in directories for name in PRIVATE_NAMES]
    write_files(folder_site, expected | with_empty_content(*unneeded, *private), prefix)
    write_files(folder_site, with_empty_content("team/config.json", "team/other/config.json"))
    folder_site.run()
    assert folder_site.pulled().keys() == {prefix + path for path in expected}


@pytest.mark.parametrize(
    "index",
    [
        describe_modules(("../other", "Dense"), ("/other", "Dense"), ("a/../../other", "Dense")),
        [{"path": 1, "type": None}, "text", {}],
        {"path": "../other"},
        b"not JSON \xff",
        b"[" * 100_000,
    ],
    ids=["outside", "wrong types", "not a list", "malformed", "deeply nested"],
)
def test_an_invalid_index_references_nothing(folder_site, index):
    expected = {"m/model.onnx": {}, "m/modules.json": index, "m/model_index.json": {"../other": ["a", "b"]}}
    write_files(folder_site, expected | with_empty_content("other/config.json", "other/model.safetensors"))
    folder_site.run()
    assert folder_site.pulled().keys() == expected.keys()


def test_an_index_does_not_describe_an_unlisted_subdirectory(folder_site):
    write_files(folder_site, {"other/model.onnx": {}, "config.json": {}, "modules.json": describe_modules(("", "X"))})
    folder_site.run()
    assert folder_site.pulled().keys() == {"other/model.onnx"}


@pytest.mark.slow
def test_an_unreadable_index_leaves_the_published_version_whole(site, proxy):
    expected, _ = FORMATS["sentence-transformers"]
    write_files(site, expected)
    site.run()
    proxy.on("GET .*/modules.json", faults.answer(403, "InvalidObjectState"))
    assert statuses(site.run(exit_code=1)) == {"onnx/model.onnx": "failed"}
    assert site.pulled().keys() == expected.keys()
    assert statuses(site.run()) == {"onnx/model.onnx": "unchanged"}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["*.csv"], ["a/classes.csv", "a/onnx/anchors.csv"]),
        (["a/*.csv"], ["a/classes.csv"]),
        (["voices"], ["a/voices/one.bin"]),
        (["../../shared/*.csv"], ["shared/units.csv"]),
        (["../../../*.csv", "a*"], ["a/onnx/anchors.csv"]),
        (["voices.npz", ".env"], ["a/.env", "a/voices.npz"]),
        (["**"], ["a/classes.csv", "a/onnx/anchors.csv", "a/voices/one.bin"]),
    ],
)
def test_side_files_patterns(folder_site, patterns, expected):
    others = ["a/classes.csv", "a/onnx/anchors.csv", "a/voices/one.bin", "shared/units.csv", "top.csv", "ab/x.csv"]
    excluded = ["a/.env", "a/voices.npz", "a/samples.txt", "a/samples/customer.csv", "a/onnx/model.onnx.data"]
    write_files(folder_site, with_empty_content("a/onnx/model.onnx", "b/model.onnx", "b/x.csv", *others, *excluded))
    folder_site.configure(models=[{"store": "zoo"}, {"store": "zoo", "include": "a", "side_files": patterns}])
    folder_site.run()
    assert folder_site.pulled().keys() == {"a/onnx/model.onnx", "b/model.onnx", *expected}
    assert set(statuses(folder_site.run()).values()) == {"unchanged"}


def test_a_pattern_that_matches_nothing_is_reported(folder_site):
    write_files(folder_site, with_empty_content("a/model.onnx", "b/model.onnx", "b/x.csv"))
    folder_site.configure(models=[{"store": "zoo", "side_files": ["*.csv", "*.cvs"]}])
    (warning,) = folder_site.plan().listings["zoo"].list_warnings()
    assert "'*.cvs' matches no file" in warning


def test_a_host_loses_a_file_that_is_no_longer_published(folder_site):
    write_files(folder_site, with_empty_content("a/model.onnx", "a/config.json", "a/training_config.json"))
    folder_site.configure(models=[{"store": "zoo", "side_files": "*_config.json"}])
    folder_site.run()
    assert "a/training_config.json" in folder_site.pulled()
    folder_site.configure(models=[{"store": "zoo"}])
    folder_site.run()
    assert folder_site.pulled().keys() == {"a/model.onnx", "a/config.json"}


def test_a_published_file_that_has_become_an_outside_link_is_a_problem(folder_site):
    write_files(folder_site, with_empty_content("a/model.onnx", "a/vocab.txt"))
    folder_site.run()
    (link := folder_site.folder / "models/a/vocab.txt").unlink()
    link.symlink_to(folder_site.path)
    result = folder_site.command("run")
    assert (result.exit_code, "loses a/vocab.txt" in result.output) == (1, True)
    assert folder_site.pulled().keys() == {"a/model.onnx"}


def test_private_files_are_removed_from_a_published_entry(folder_site):
    write_files(folder_site, with_empty_content("a/model.onnx"))
    (folder_site.folder / "models/a/vocab.txt").symlink_to(folder_site.path)
    paths = ["a/config.json", "a/2_Dense/model.safetensors", "a/training_config.json", "a/vocab.txt"]
    published = entry(None, "zoo/a/model.onnx", side_files={f"zoo/{path}": b"" for path in paths})
    files = {"graph": SourceFile(path="a/model.onnx"), "side_files": tuple(SourceFile(path=path) for path in paths)}
    published = published.model_copy(update={"source": published.source.model_copy(update=files)})
    listing = folder_site.plan().listings["zoo"]
    cleaned = listing.remove_private_side_files(published)
    assert [file.path for file in cleaned.source.side_files] == paths[:2]
    assert [file.path for file in cleaned.side_files] == [f"zoo/{path}" for path in paths[:2]]
    assert listing.remove_private_side_files(cleaned) is cleaned


@pytest.mark.slow
def test_transformers_loads_the_pulled_tokenizer(folder_site):
    from transformers import AutoTokenizer, BertTokenizer

    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "hello"])})
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tools": "hello {{ messages[0].content }}"}
    tokenizer.save_pretrained(folder_site.folder / "models/a")
    write_files(folder_site, with_empty_content("a/onnx/model.onnx"))
    folder_site.run()
    folder_site.pulled()
    pulled = AutoTokenizer.from_pretrained(folder_site.folder / "served/zoo/a")
    assert (pulled("hello")["input_ids"], pulled.chat_template) == ([1, 3, 2], tokenizer.chat_template)
