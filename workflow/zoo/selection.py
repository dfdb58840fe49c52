"""Selects models by the globs of `--only`."""

from collections.abc import Collection, Sequence

from workflow.spec.config_globs import matches
from workflow.spec.errors import RefusedError


def is_selected(model: str, globs: Sequence[str] | None) -> bool:
    """Whether any of `globs` matches the id `model`. With no globs, every model is selected."""
    return not globs or any(matches(glob, model) for glob in globs)


def require_matches(globs: Sequence[str] | None, models: Collection[str]) -> None:
    """Raise RefusedError for the first of `globs` that matches none of the ids in `models`."""
    for glob in globs or ():
        if not any(matches(glob, model) for model in models):
            suggestion = min((model for model in models if matches(f"**/{glob}", model)), default=None)
            example = f", as in '{suggestion}'" if suggestion else ""
            raise RefusedError(f"--only '{glob}' matches no model; an id is <store>/<path>{example}")
