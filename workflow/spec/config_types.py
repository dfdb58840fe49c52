"""The ways in which people type a config's values, each read to one meaning."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from workflow.spec.config_yaml import ConfigFile, Place
from workflow.spec.errors import unknown

SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}
CAUSES = {
    "missing": "this key is required",
    "model_type": "expected `key: value` pairs",
    "dict_type": "expected `key: value` pairs",
    "string_type": "expected text",
    "too_short": "cannot be empty",
    "string_too_short": "cannot be empty",
    "float_parsing": "expected a number",
    "float_type": "expected a number",
    "int_parsing": "expected a whole number",
    "int_type": "expected a whole number",
    "bool_parsing": "expected true or false",
    "byte_size": "expected a size such as 20GiB",
}
SECRET = re.compile("secret|password|token|access.?key|credential", re.IGNORECASE)


class Mistake(ValueError):
    """What is wrong at `at`, which is relative to the value being checked."""

    def __init__(self, at: Place, cause: str):
        super().__init__(cause)
        self.at = at


class Section(BaseModel):
    """A mapping with fixed keys. A key with nothing after it takes its default."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if SECRET.search(key):
                raise Mistake((key,), "credentials come from boto3's usual chain or HF_TOKEN, never from this file")
            if key not in cls.model_fields:
                raise Mistake((key,), unknown("key", key, cls.model_fields))
        return {key: value for key, value in given.items() if value not in (None, "")}


def explain(error: ValidationError, file: ConfigFile) -> str:
    """One line for each mistake."""
    found: dict[Place, str] = {}
    for detail in error.errors():
        cause = detail.get("ctx", {}).get("error")
        at = file.locate(detail["loc"] + getattr(cause, "at", ()))
        if detail["type"] == "missing":
            at = (*at, detail["loc"][-1]) if at[-1:] != detail["loc"][-1:] else at
        # A list whose items are wrong is also reported as empty, and a union once for each of its members.
        if not any(earlier[: len(at)] == at for earlier in found):
            found[at] = str(cause or CAUSES.get(detail["type"]) or detail["msg"].replace("Input should", "must"))
    return "\n".join(file.describe(at, cause) for at, cause in found.items())


def one_or_more(item: Any) -> BeforeValidator:
    """Let one item stand for a list of it."""
    return BeforeValidator(
        lambda given: given if isinstance(given, list | tuple) else [given], json_schema_input_type=item | list[item]
    )


def shorthand(section: type[Section], key: str) -> BeforeValidator:
    """Let plain text stand for a section with only its main key."""
    return BeforeValidator(
        lambda given: {key: given} if isinstance(given, str) else given, json_schema_input_type=section | str
    )


def choice(kind: str, words: Collection[str]) -> BeforeValidator:
    """One of these words, in any case."""

    def read(given: Any) -> str:
        word = str(given).strip().lower().removesuffix("executionprovider")
        if word not in words:
            raise ValueError(unknown(kind, str(given), words))
        return word

    return BeforeValidator(read, json_schema_input_type=Literal[*words])


def _seconds(given: Any) -> Any:
    if match := re.fullmatch(r"([\d.]+) *(s|m|min|h)", str(given)):
        return float(match[1]) * SECONDS[match[2]]
    return given


def _name(name: str) -> str:
    if not name.strip(". ") or not name.isprintable() or "/" in name or "\\" in name:
        raise ValueError("this name is used for a folder, so it needs more than dots, and no slashes")
    return name


Seconds = Annotated[PositiveFloat, BeforeValidator(_seconds, json_schema_input_type=float | str)]
Name = Annotated[str, AfterValidator(_name)]
