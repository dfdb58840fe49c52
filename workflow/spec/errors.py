"""The errors that end a command or a job with a message, and the scrubbing that every such message gets."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches

SECRET_VARIABLE = re.compile(r"SECRET|TOKEN$|PASSWORD|ACCESS_KEY")
URL_SECRETS = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=[?&])[\w-]*(?:signature|credential|token)=[^&\s\"'\\]+", re.I)


class WorkflowError(Exception):
    """The message names the cause and is meant for users."""

    exit_code = 1


class RefusedError(WorkflowError):
    """The call or the set-up is wrong, and nothing was done."""

    exit_code = 2


class ConfigError(RefusedError):
    """Has one line for each mistake in the config."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    return f"unknown {kind} '{name}'{suggestion(name, valid)}"


def suggestion(name: str, valid: Iterable[str]) -> str:
    """The end of a message: the nearest valid name, or else the first few."""
    names = {candidate.casefold(): candidate for candidate in valid}
    if nearest := get_close_matches(name.casefold(), names, n=1):
        return f"; did you mean '{names[nearest[0]]}'?"
    choices = sorted(names.values())
    return f"; choose from {', '.join(choices[:20])}{', ...' if choices[20:] else ''}" if choices else ""


def redact(text: str) -> str:
    """Hide the environment's credentials, and those inside URLs.

    This is only a second defence, for what a crashed child printed. Errors of stores and of Ray are put in our words.
    """
    for name, value in os.environ.items():
        # A short value, such as the `test` of a development server, is also an ordinary word.
        if len(value.strip()) >= 8 and SECRET_VARIABLE.search(name):
            text = text.replace(value.strip(), "***")
    return URL_SECRETS.sub("***", text)
