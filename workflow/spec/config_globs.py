"""The patterns of `include`, `exclude` and `--only`.

Glob libraries let `**` cross folders only where it stands alone, so they would misread `zoo/**.onnx`.
"""

import re
from fnmatch import translate
from functools import cache
from unicodedata import normalize

WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
TOKEN = re.compile(r"(?:\*\*/)+|\*\*+|\[!?[^\]/]+\]|.", re.DOTALL)


def matches(pattern: str, path: str) -> bool:
    """Whether the pattern names the path or a folder above it. `*` stays within a folder, and `**` crosses them."""
    return _compile(pattern).match(_normal(path)) is not None


def is_graph(path: str) -> bool:
    """On a disk or in an archive of another system's, macOS keeps a file's attributes in `._name`."""
    return path[-5:].lower() == ".onnx" and not path.rpartition("/")[2].startswith("._")


def reaches(pattern: str, folder: str) -> bool:
    """Whether the pattern could match something inside the folder."""
    for part, name in zip(_tidy(pattern).split("/"), folder.split("/"), strict=False):
        if "**" in part:
            return True
        if not matches(part, name):
            return False
    return True


def _normal(text: str) -> str:
    """A graph's ending counts in any case, as `B.ONNX` is a model too."""
    text = normalize("NFC", text)
    return f"{text[:-5]}.onnx" if text[-5:].lower() == ".onnx" else text


def _tidy(pattern: str) -> str:
    return _normal(pattern).removeprefix("./").strip("/")


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    pattern = _tidy(pattern)
    translated = "".join(map(_translate, TOKEN.findall(pattern)))
    # The pattern also stands for itself, since file names may hold brackets.
    return re.compile(rf"(?:{translated}|{re.escape(pattern)})(?:/|\Z)", re.DOTALL)


def _translate(token: str) -> str:
    if token.startswith("**"):
        return WILDCARDS["**/" if token.endswith("/") else "**"]
    if token.startswith("[") and token.endswith("]"):
        return "(?!/)" + translate(token).removesuffix(r"\Z").removesuffix(r"\z")
    return WILDCARDS.get(token, re.escape(token))
