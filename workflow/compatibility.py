"""Which onnxruntime may serve a model. An older one than verified it can lack an operator, or compute it wrongly."""

import re

FIRST_RELEASE = "1.32"
"""0.1.0 ran on nothing older, so this stands in where no version is recorded."""

Release = tuple[int, int]


def release(version: str) -> Release:
    """Without the patch number, which changes no operator. Raises `ValueError`."""
    if not (numbers := re.match(r"v?(\d+)\.(\d+)(\D|$)", version.strip())):
        raise ValueError(f"'{version}' is not a version such as 1.23")
    return int(numbers[1]), int(numbers[2])


def too_old(server: str, version: str, verified_on: str | None) -> str | None:
    """Why a server with that onnxruntime must not be given an optimized model, and what to do."""
    verified_on = verified_on or FIRST_RELEASE
    if release(version) >= release(verified_on):
        return None
    major, minor = release(version)
    return (
        f"it was optimized for onnxruntime {verified_on}, and could fail or be wrong on the {version} of {server}; "
        f'build it with `runtime: "{major}.{minor}"` in its target, or serve it with a newer onnxruntime'
    )
