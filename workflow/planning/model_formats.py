"""The side files that transformers, sentence-transformers, diffusers and timm load with a model.

A file is selected by its exact name or because such a file references it, and never by a pattern: any other file
beside a model may be private.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from posixpath import basename, dirname, join, normpath
from typing import Any

from workflow.spec.config_globs import is_graph

MODULE_INDEX, PIPELINE_INDEX = "modules.json", "model_index.json"
CONFIG_FILES = frozenset(
    {
        "config.json",  # transformers, diffusers and timm
        "generation_config.json",
        "preprocessor_config.json",
        "video_preprocessor_config.json",
        "processor_config.json",
        "audio_tokenizer_config.json",
        "chat_template.json",
        "chat_template.jinja",
        "open_clip_config.json",
        "genai_config.json",
        "labels.json",
        "labels.txt",
        # sentence-transformers
        MODULE_INDEX,
        "config_sentence_transformers.json",
        "sentence_bert_config.json",
        "sentence_albert_config.json",
        "sentence_camembert_config.json",
        "sentence_distilbert_config.json",
        "sentence_roberta_config.json",
        "sentence_xlm-roberta_config.json",
        "sentence_xlnet_config.json",
        "router_config.json",
        "cnn_config.json",
        "lstm_config.json",
        "wordembedding_config.json",
        "whitespacetokenizer_config.json",
        "phrasetokenizer_config.json",
        # diffusers
        PIPELINE_INDEX,
        "scheduler_config.json",
        "guider_config.json",
    }
)
TOKENIZER_FILES = frozenset(
    {
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "vocab.txt",
        "merges.txt",
        "normalizer.json",
        "bpe.codes",
        "tekken.json",
        "tiktoken.model",
        "tokenizer.model",
        "spiece.model",
        "spm.model",
        "spm_char.model",
        "sentencepiece.model",
        "sentencepiece.bpe.model",
        "source.spm",
        "target.spm",
    }
)
RARE_TOKENIZER_FILES = frozenset(
    {
        "byte_maps.json",
        "dict.txt",
        "emoji.json",
        "entity_vocab.json",
        "prophetnet.tokenizer",
        "target_vocab.json",
        "vocab-src.json",
        "vocab-tgt.json",
        "word_pronunciation.json",
        "word_shape.json",
    }
)
"""Selected only beside a `tokenizer_config.json`, since some of these names are generic."""
WEIGHT_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
"""In the order in which the libraries prefer them."""
CHAT_TEMPLATE_DIRECTORY = "additional_chat_templates"
EXTRA_TOKENIZER_DIRECTORIES = ("qformer_tokenizer", "decoder_tokenizer")
CUSTOM_CODE_CONFIGS = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+(\w+))", re.MULTILINE)
EXPORTED_MODULES = ("Transformer", "MLMTransformer", "CLIPModel")
"""The sentence-transformers modules whose weights are in the graph."""
ROUTER_MODULES = ("Router", "Asym")


class ModelFormats:
    def __init__(self, names_by_directory: Mapping[str, Collection[str]], read_file: Callable[[str], bytes]) -> None:
        self._names_by_directory, self._read_file = names_by_directory, read_file

    def find_side_files(self, graph: str) -> set[str]:
        """Return their keys. An error of `read_file` propagates."""
        side_files = set(self._filter_present(dirname(graph), [f"{basename(graph)}.json"]))  # Piper's voice config.
        model_directories = get_model_directories(graph)
        for directory in model_directories:
            side_files.update(self._iter_directory_files(directory))
        for index in self.list_index_files(graph):
            root = dirname(index)
            if basename(index) == PIPELINE_INDEX:
                side_files.update(self._iter_directory_files(root), self._iter_pipeline_files(root))
                continue
            modules = list(self._iter_modules(root))
            if root in model_directories or any(directory in model_directories for directory, _ in modules):
                side_files.update(self._iter_directory_files(root), self._iter_module_files(root, modules))
        return side_files

    def list_index_files(self, graph: str) -> list[str]:
        """Return the keys of the `modules.json` and `model_index.json` files that may describe `graph`."""
        directories = get_model_directories(graph)
        roots = dict.fromkeys([*directories, dirname(directories[-1])])
        return [key for root in roots for key in self._filter_present(root, (MODULE_INDEX, PIPELINE_INDEX))]

    def _iter_directory_files(self, directory: str) -> Iterator[str]:
        names = self._get_names(directory)
        yield from self._filter_present(directory, CONFIG_FILES | TOKENIZER_FILES)
        if "tokenizer_config.json" in names:
            yield from self._filter_present(directory, RARE_TOKENIZER_FILES)
            templates = join(directory, CHAT_TEMPLATE_DIRECTORY)
            yield from (join(templates, name) for name in self._get_names(templates) if name.endswith(".jinja"))
            for name in EXTRA_TOKENIZER_DIRECTORIES:
                yield from self._filter_present(join(directory, name), TOKENIZER_FILES)
        if "config.json" in names or "tokenizer_config.json" in names:
            yield from self._find_custom_code(directory, self._iter_auto_classes(directory))

    def _iter_modules(self, root: str) -> Iterator[tuple[str, str]]:
        """Yield the directory and the class of each module of a sentence-transformers model."""
        for module in self._read_json(join(root, MODULE_INDEX), list):
            if isinstance(module, dict):
                yield from self._expand_module(root, module.get("path"), module.get("type"), is_nested=False)

    def _expand_module(self, parent: str, path: Any, class_path: Any, is_nested: bool) -> Iterator[tuple[str, str]]:
        directory = _join_inside(parent, path)
        if directory is None or not isinstance(class_path, str) or (is_nested and directory == parent):
            return
        yield directory, class_path
        if class_path.rpartition(".")[2] in ROUTER_MODULES:
            for key in self._filter_present(directory, ("router_config.json", "config.json"))[:1]:
                for name, inner_class in _get_mapping(self._read_json(key, dict), "types").items():
                    yield from self._expand_module(directory, name, inner_class, is_nested=True)

    def _iter_module_files(self, root: str, modules: list[tuple[str, str]]) -> Iterator[str]:
        for directory, class_path in modules:
            yield from self._iter_directory_files(directory)
            is_builtin = class_path.startswith("sentence_transformers.")
            if not is_builtin:
                yield from self._find_custom_code(root, [class_path])
            # A custom module in the root wraps the transformer.
            is_exported = class_path.rpartition(".")[2] in (*EXPORTED_MODULES, *ROUTER_MODULES)
            if not is_exported and (is_builtin or directory != root):
                yield from self._filter_present(directory, WEIGHT_FILES)[:1]

    def _iter_pipeline_files(self, root: str) -> Iterator[str]:
        index = self._read_json(join(root, PIPELINE_INDEX), dict)
        classes = {name: value[1] for name, value in index.items() if isinstance(value, list) and len(value) == 2}
        if classes.get("vae"):  # Optimum exports this component as two.
            classes |= dict.fromkeys(("vae_encoder", "vae_decoder"), classes["vae"])
        # Only diffusers' own ONNX pipelines run PyTorch components beside the graphs.
        loads_checkpoints = "OnnxRuntimeModel" in classes.values()
        for name, class_name in classes.items():
            if class_name and (directory := _join_inside(root, name)) is not None:
                yield from self._iter_directory_files(directory)
                if loads_checkpoints and not any(map(is_graph, self._get_names(directory))):
                    yield from self._filter_present(directory, WEIGHT_FILES)[:1]

    def _iter_auto_classes(self, directory: str) -> Iterator[Any]:
        """Yield the `module.Class` values of each `auto_map`, except those of the model, which the graph replaces."""
        if not any(name.endswith(".py") for name in self._get_names(directory)):
            return
        for key in self._filter_present(directory, CUSTOM_CODE_CONFIGS):
            for auto_class, value in _get_mapping(self._read_json(key, dict), "auto_map").items():
                if not auto_class.startswith("AutoModel"):
                    yield from value if isinstance(value, list) else [value]

    def _find_custom_code(self, directory: str, class_paths: Iterable[Any]) -> set[str]:
        """Return the Python files that `trust_remote_code` imports for `class_paths`."""
        pending = [class_path.rpartition(".")[0] for class_path in class_paths if isinstance(class_path, str)]
        keys: set[str] = set()
        while pending:
            for key in set(self._filter_present(directory, [f"{pending.pop()}.py"])) - keys:
                keys.add(key)
                pending += map("".join, RELATIVE_IMPORT.findall(self._read_file(key).decode(errors="replace")))
        return keys

    def _read_json[T: (list, dict)](self, key: str, expected_type: type[T]) -> T:
        """A malformed file references nothing. The library cannot load the source directory either."""
        try:
            document = json.loads(self._read_file(key))
        except ValueError, RecursionError:
            return expected_type()
        return document if isinstance(document, expected_type) else expected_type()

    def _get_names(self, directory: str) -> Collection[str]:
        return self._names_by_directory.get(directory, ())

    def _filter_present(self, directory: str, names: Iterable[str]) -> list[str]:
        present_names = self._get_names(directory)
        return [join(directory, name) for name in names if name in present_names]


def get_model_directories(graph: str) -> list[str]:
    """Return the graph's directory and, in the Hugging Face layout, the one above `onnx/`."""
    directory = dirname(graph)
    return [directory, dirname(directory)] if basename(directory) == "onnx" else [directory]


def is_format_file(key: str, graph: str) -> bool:
    """Return whether some directory's contents could make `key` a side file of `graph`."""
    name = basename(key)
    known_names = (CONFIG_FILES, TOKENIZER_FILES, RARE_TOKENIZER_FILES, WEIGHT_FILES)
    return key == f"{graph}.json" or name.endswith((".py", ".jinja")) or any(name in names for names in known_names)


def _get_mapping(document: dict[str, Any], key: str) -> dict[str, Any]:
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def _join_inside(directory: str, path: Any) -> str | None:
    """Return None unless `path` is a relative path that stays in `directory`."""
    if not isinstance(path, str) or path.startswith("/") or ".." in path.split("/"):
        return None
    joined = normpath(join(directory, path))
    return "" if joined == "." else joined
