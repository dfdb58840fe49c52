"""Turns images and sounds into arrays, as the model's preprocessor_config.json says. It runs in the child process."""

import resource
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from workflow.trial.errors import SampleError
from workflow.trial.inputs.limits import (
    MAX_DECODED_PIXELS,
    MAX_PREPROCESSED_BYTES,
    MAX_PREPROCESSOR_MEMORY_BYTES,
    MAX_RESIZED_PIXELS,
    MIB,
    check_byte_count,
)

LONGEST_SOUND = 20
"""Seconds."""
MAX_EDGE_PIXELS = 2**16
"""Some preprocessors store an area under `longest_edge`. No edge is that long."""
AS_SAVED = {"local_files_only": True, "trust_remote_code": False}

Arrays = dict[str, np.ndarray]


def images(files: Mapping[str, Path], home: Path) -> list[Arrays]:
    """A batch of one for each file. `files` is keyed by sample name."""
    from PIL import Image, ImageOps
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(home, **AS_SAVED)

    def preprocess_image(file: Path) -> Arrays:
        with _report_decoding_errors(), Image.open(file) as saved:
            _check_pixel_count("it has", saved.width * saved.height, MAX_DECODED_PIXELS)
            resized_pixels = _estimate_resized_pixels(processor, saved.width, saved.height)
            _check_pixel_count("the preprocessor would give it", resized_pixels, MAX_RESIZED_PIXELS)
            image = ImageOps.exif_transpose(saved)
        if image.mode.startswith("I;16"):  # a conversion would clip it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return dict(processor(image.convert("RGB"), return_tensors="np"))

    return _preprocess_files(files, preprocess_image)


def audio(files: Mapping[str, Path], home: Path) -> list[Arrays]:
    """A batch of one for each file, in mono and at the model's rate. `files` is keyed by sample name."""
    import soundfile
    import soxr
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(home, **AS_SAVED)

    def preprocess_sound(file: Path) -> Arrays:
        with _report_decoding_errors(), soundfile.SoundFile(file) as sound:
            frame_count = min(sound.frames, LONGEST_SOUND * sound.samplerate)
            check_byte_count("the decoded sound", frame_count * sound.channels * np.float32().itemsize)
            channels, rate = sound.read(frame_count, "float32", True), sound.samplerate
        wave = soxr.resample(channels.mean(axis=1), rate, extractor.sampling_rate)
        options = {"sampling_rate": extractor.sampling_rate, "return_attention_mask": True, "return_tensors": "np"}
        return dict(extractor(wave, **options))

    return _preprocess_files(files, preprocess_sound)


def _preprocess_files(files: Mapping[str, Path], preprocess: Callable[[Path], Arrays]) -> list[Arrays]:
    batches, total_bytes = [], 0
    for sample_name, file in files.items():
        try:
            with _limit_memory():
                batches.append(preprocess(file))
            byte_count = sum(np.asarray(value).nbytes for value in batches[-1].values())
            total_bytes += byte_count
            check_byte_count("its arrays", byte_count)
            check_byte_count("it and the samples before it", total_bytes, MAX_PREPROCESSED_BYTES)
        except SampleError as error:
            raise SampleError(f"{sample_name}: {error}") from None
    return batches


@contextmanager
def _limit_memory() -> Iterator[None]:
    """Bound the allocations of a preprocessor whose result size does not follow from `size`, such as one that tiles."""
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + MAX_PREPROCESSOR_MEMORY_BYTES
    limit = min([limit, *(value for value in previous_limits if value != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_AS, (limit, previous_limits[1]))
    try:
        yield
    except MemoryError:
        raise SampleError(f"preprocessing needs over {MAX_PREPROCESSOR_MEMORY_BYTES // MIB:,} MiB") from None
    finally:
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)


@contextmanager
def _report_decoding_errors() -> Iterator[None]:
    try:
        yield
    except SampleError, MemoryError:
        raise
    except Exception as error:  # each format's reader has errors of its own, whose messages quote the file name
        raise SampleError(f"decoding failed with {type(error).__name__}") from None


def _estimate_resized_pixels(processor: Any, width: int, height: int) -> int:
    """Return the pixel count of the largest image that `processor` makes while it resizes, crops and pads."""
    size, crop_size, pad_size = (_get_size(processor, name) for name in ("size", "crop_size", "pad_size"))
    if not getattr(processor, "do_resize", False):
        resized_pixels = float(width * height)
    elif size.get("longest_edge", 0) > MAX_EDGE_PIXELS:
        resized_pixels = min(width * height, size["longest_edge"])
    elif "shortest_edge" in size:
        scale = min(size["shortest_edge"] / min(width, height), size.get("longest_edge", np.inf) / max(width, height))
        resized_pixels = width * height * scale**2
    else:
        resized_pixels = 0
    fixed_pixels = (fields.get("height", 0) * fields.get("width", 0) for fields in (size, crop_size, pad_size))
    return round(max(resized_pixels, *fixed_pixels))


def _get_size(processor: Any, attribute: str) -> dict[str, int]:
    size = getattr(processor, attribute, None)
    return {} if size is None or isinstance(size, int) else {key: value for key, value in dict(size).items() if value}


def _check_pixel_count(description: str, pixel_count: int, max_pixels: int) -> None:
    if pixel_count > max_pixels:
        raise SampleError(f"{description} {pixel_count:,} pixels, over the limit of {max_pixels:,}")
