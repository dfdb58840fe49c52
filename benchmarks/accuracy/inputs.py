"""Gives exported models real inputs: 16 samples, and a test from other sentences or photos, which no optimizer sees.

The text is Python's manual, and the photos are scikit-image's. This needs that and the exporter's packages.
"""

import argparse
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import skimage
from transformers import AutoTokenizer

from benchmarks.accuracy.layout import HELD_OUT, MODEL
from benchmarks.zoo.catalog import ARCHITECTURES
from benchmarks.zoo.inputs import Feeds

SAMPLES, SENTENCES, TEST_SENTENCES, TEST_PHOTOS = 16, 4, 8, 2
PHOTOS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"),
    *("camera.png", "coins.png", "horse.png", "grass.png", "brick.png"),
)
SIDE, MEAN, SPREAD = 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def texts(tokenizer_from: str, random: np.random.Generator) -> tuple[list[Feeds], Feeds]:
    manual = " ".join(" ".join(topics.values()).split())
    plain = {one for one in re.split(r"(?<=\.) ", manual) if 80 < len(one) < 240 and re.fullmatch(r"[\w ,.'-]+", one)}
    sentences, tokenizer = random.permutation(sorted(plain)).tolist(), AutoTokenizer.from_pretrained(tokenizer_from)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def batch(group: list[str]) -> Feeds:
        return dict(tokenizer(group, padding=True, return_token_type_ids=False, return_tensors="np"))

    starts = range(0, SAMPLES * SENTENCES, SENTENCES)
    return [batch(sentences[start : start + SENTENCES]) for start in starts], batch(sentences[-TEST_SENTENCES:])


def photos(random: np.random.Generator) -> tuple[list[Feeds], Feeds]:
    def crop(name: str) -> np.ndarray:
        photo = np.atleast_3d(skimage.io.imread(Path(skimage.__file__).with_name("data") / name))[..., :3]
        side = int(min(photo.shape[:2]) * random.uniform(0.6, 1))
        top, left = (random.integers(size - side + 1) for size in photo.shape[:2])
        square = skimage.transform.resize(photo[top : top + side, left : left + side], (SIDE, SIDE))
        return ((square - MEAN) / SPREAD).transpose(2, 0, 1).astype(np.float32)

    def batch(names: list[str]) -> Feeds:
        return {"pixel_values": np.stack([crop(name) for name in names])}

    names = random.permutation(PHOTOS).tolist()
    seen, unseen = names[:-TEST_PHOTOS], names[-TEST_PHOTOS:]
    return [batch([seen[number % len(seen)]]) for number in range(SAMPLES)], batch(unseen)


def write(source: Path, folder: Path, seed: int) -> None:
    """A text model that is not of the reference zoo needs its tokenizer beside it."""
    random, known = np.random.default_rng(seed), ARCHITECTURES.get(source.name.partition("-")[0])
    if onnx.load(source / MODEL, load_external_data=False).graph.input[0].name == "pixel_values":
        samples, test = photos(random)
    else:
        samples, test = texts(str(known.checkpoint if known else source), random)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.npz"), dirs_exist_ok=True)
    (folder / HELD_OUT).parent.mkdir(exist_ok=True)
    np.savez(folder / HELD_OUT, allow_pickle=False, **test)
    for number, sample in enumerate(samples):
        np.savez(folder / f"real_{number:02}.npz", allow_pickle=False, **sample)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("real", type=Path)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for model in options.models:
        write(options.zoo / model, options.real / model, options.seed)
