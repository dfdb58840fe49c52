import codecs
import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from tests.workflow.trial.graphs import compare, encoder, is_right, reference_of, save
from tests.workflow.trial.texts import CLS, PAD, SEP, decoder, sentences, tokenizer, write
from workflow.runtime import Model
from workflow.trial.inputs.prompts import MOST_TOKENS, TOKENS_IN_A_BATCH
from workflow.trial.inputs.text import tokenize

CLEAN = "w5 café w6\nw7\tw8 w9\n"
SAVED = {
    "Notepad": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "Unicode text": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "untidy": "\n  w7 \t w8 w9\t\n \t\n\ufeffw5 café w6\n\nw5 café w6".encode(),
}
BERT = """(int64[{n}, {length}] a, int32[{n}, {length}] b, int64[{n}, {length}] c, int64[{n}, {length}] d)
    => (float[{n}, {length}, 32] y) {{
    words = Gather(table, c)  kinds = Gather(types, a)  places = Gather(positions, d)  real = Cast<to = 1>(b)
    wide = Unsqueeze(real, last)  both = Add(words, kinds)  all = Add(both, places)  y = Mul(all, wide) }}"""


def bert(path, n="n", length="length"):
    tables = {"table": (40, 32), "types": (2, 32), "positions": (20, 32)}
    return save(path, BERT.format(n=n, length=length), **tables, last=np.array([-1]))


def samples_of(model, **settings):
    with reference_of(model, **settings) as reference:
        return [{name: x.copy() for name, x in case.feeds.items()} for case in reference.cases.samples]


@pytest.mark.parametrize("saved", SAVED)
def test_text_is_read_the_same_however_it_was_saved(tmp_path, saved):
    write(tmp_path, tokenizer() | {"samples.txt": SAVED[saved]})
    texts = tokenize({"sample 1": tmp_path / "samples.txt"}, tmp_path, None).texts
    assert sorted((text.ids, text.segments) for text in texts) == [
        ([CLS, 5, 4, 6, SEP], [0] * 5),
        ([CLS, 7, SEP, 8, 9, SEP], [0, 0, 0, 1, 1, 1]),
    ]


def test_text_that_cannot_be_read_fails_the_model_and_text_with_no_tokenizer_is_noted(tmp_path):
    model = encoder(tmp_path / "model.onnx")
    write(tmp_path, {"samples.txt": CLEAN.encode("cp1252")})
    verdict = compare(model, model)
    assert verdict.notes == ("sample 1 is not used: the model has no tokenizer.json beside it",)
    write(tmp_path, tokenizer())
    verdict = compare(model, model)
    assert (verdict.status, "sample 1 is not UTF-8 text" in verdict.reason) == ("failed", True)


def test_inputs_get_their_values_by_what_the_graph_does_with_them_and_fixed_sizes_are_filled(tmp_path):
    write(tmp_path, tokenizer() | {"samples.txt": b"w7\tw8 w9\n"})
    (feeds,) = samples_of(bert(tmp_path / "onnx/model.onnx", 2, 8))
    assert {name: value[1].tolist() for name, value in feeds.items()} == {
        "a": [0, 0, 0, 1, 1, 1, 0, 0],
        "b": [1, 1, 1, 1, 1, 1, 0, 0],
        "c": [CLS, 7, SEP, 8, 9, SEP, PAD, PAD],
        "d": [0, 1, 2, 3, 4, 5, 5, 5],
    }


def test_a_long_text_is_cut_to_what_the_model_takes(tmp_path):
    write(tmp_path, tokenizer(model_max_length=20) | {"samples.txt": b"w7 " * 100_000})
    (feeds,) = samples_of(bert(tmp_path / "model.onnx"))
    assert feeds["c"].tolist() == [[CLS, *[7] * 18, SEP]]


def test_many_texts_make_a_bounded_number_of_tokens_in_two_parts_that_share_none(tmp_path):
    write(tmp_path, tokenizer() | {"samples.txt": 2 * sentences(3000, longest=90)})
    with reference_of(encoder(tmp_path / "model.onnx")) as reference:
        parts = [
            [case.feeds["ids"] for case in part] for part in (reference.cases.held_out, reference.cases.for_calibration)
        ]
        assert MOST_TOKENS <= sum(ids.size for part in parts for ids in part) < MOST_TOKENS + 2 * TOKENS_IN_A_BATCH
        assert all({1, 4} < {len(ids) for ids in part} for part in parts)
        judged, seen = ({tuple(row[row != PAD]) for ids in part for row in ids} for part in parts)
        assert judged.isdisjoint(seen)


def test_a_decoders_samples_have_the_cache_that_it_made_itself(tmp_path):
    write(tmp_path, tokenizer() | {"samples.txt": sentences(8)})
    with reference_of(model := decoder(tmp_path / "model.onnx")) as reference:
        assert reference.kinds == {"values": "cache", "y": "tokens", "keys": "cache"}
        steps = [case for case in reference.cases.samples if case.shapes["a"][1]]
        assert sorted(case.calibrates for case in steps) == [False, False, True, True]
        written = reference.generations[0]
        ids, empty = np.array([[*written.prompt, *written.tokens[:-2]]]), np.zeros((1, 0, 32), "f")
        whole = Model(model).run({"ids": ids, "seen": np.ones_like(ids), "a": empty, "b": empty})
        step = next(case.feeds for case in steps if case.name.endswith("step 1"))
        assert step["ids"].tolist() == [[written.tokens[-2]]]
        np.testing.assert_allclose(step["a"], whole["keys"], atol=1e-4)
        np.testing.assert_allclose(step["b"], whole["values"], atol=1e-4)


def test_a_cache_is_judged_by_the_tokens_that_come_of_it(tmp_path):
    write(tmp_path / "a", tokenizer() | {"samples.txt": sentences(8)})
    original = decoder(tmp_path / "a/model.onnx")
    verdict = compare(original, decoder(tmp_path / "b.onnx"), "int8", min_speedup=0)
    assert {score.measure: score.value for score in verdict.scores} == {
        "KL divergence": pytest.approx(0),
        "agreement": 1,
        "generated tokens": 1,
    }
    assert verdict.tokens_per_second.after == pytest.approx(1000 / verdict.timings[-1].ms)
    verdict = compare(original, decoder(tmp_path / "b.onnx", kept=0.85), "int8")
    assert (is_right(verdict), "by generated tokens" in verdict.reason) == (False, True)


def test_images_go_through_the_models_preprocessor_upright_and_in_colour(tmp_path):
    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 4, "width": 4}, "resample": 0}
    write(tmp_path, {"preprocessor_config.json": json.dumps(config).encode(), "samples/._a.png": b""})
    upright, exif = np.zeros((8, 8), np.uint8), Image.Exif()
    upright[:4], exif[0x0112] = 255, 6
    Image.fromarray(upright).convert("RGBA").save(tmp_path / "samples/a.PNG")
    Image.fromarray(np.rot90(upright)).save(tmp_path / "samples/turned.png", exif=exif)
    Image.fromarray(upright.astype(np.uint16) * 257).save(tmp_path / "samples/deep.png")
    model = save(tmp_path / "model.onnx", "(float[n, 3, 4, 4] x) => (float[n, 3, 4, 4] y) { y = Tanh(x) }")
    wanted = np.broadcast_to(np.array([1, 1, -1, -1])[:, None], (3, 3, 4, 4))
    np.testing.assert_allclose(np.concatenate([feeds["x"] for feeds in samples_of(model)]), wanted, atol=1e-6)
    write(tmp_path, {"samples/b.jpg": b"no photo"})
    assert "sample 2: decoding failed with UnidentifiedImageError" in compare(model, model).reason


def test_sounds_are_mixed_and_resampled_for_the_models_preprocessor(tmp_path):
    config = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 8000, "do_normalize": False}
    write(tmp_path, {"preprocessor_config.json": json.dumps(config).encode()})
    tone = np.sin(2 * np.pi * 100 * np.arange(22050) / 22050)
    soundfile.write(tmp_path / "tone.flac", np.stack([0.2 * tone, 0.6 * tone], axis=1), 22050)
    model = save(tmp_path / "model.onnx", "(float[n, t] input_values) => (float[n, t] y) { y = Tanh(input_values) }")
    (feeds,) = samples_of(model, samples=str(tmp_path / "tone.flac"))
    wanted = 0.4 * np.sin(2 * np.pi * 100 * np.arange(8000) / 8000)
    np.testing.assert_allclose(feeds["input_values"][0, 100:-100], wanted[100:-100], atol=1e-3)


def test_a_decoders_other_inputs_are_cut_from_a_real_cache(tmp_path):
    write(tmp_path, tokenizer() | {"samples.txt": sentences(8, longest=20)})
    with reference_of(decoder(tmp_path / "model.onnx")) as reference:
        longest = max((case.feeds["a"] for case in reference.cases.samples), key=np.size)
        cut = reference.small.feeds["a"]
        np.testing.assert_array_equal(cut[0], longest[0, : cut.shape[1]])
        assert cut.size
