import numpy as np
import onnx
import pytest

from tests.workflow.trial.graphs import compare, encoder, is_right, save

RELU = "(float[n, 4] x, float[4] w) => (float[n, 4] y, float[n, 4] z) { y = Relu(x) z = Mul(x, w) }"
METADATA = ', metadata_props: ["author": "a", "labels": "b"]'
FOUR = np.arange(1, 5, dtype=np.float32)
BY_LENGTH = (  # reads a mask as a count of tokens, which is right for right padding alone
    "real = Cast<to = 1>(mask)",
    "all = Mul(mask, zero) ones = Add(all, axis1) ranks = CumSum(ones, axis) count = ReduceSum(mask, axis1)"
    " early = LessOrEqual(ranks, count) real = Cast<to = 1>(early)",
)
INTEGERS = {"zero": np.array(0), "axis": np.array(1)}


@pytest.fixture
def original(tmp_path):
    return encoder(tmp_path / "a/model.onnx")


def test_a_model_is_right_against_itself_at_every_kind_of_input(original):
    verdict = compare(original, original)
    assert is_right(verdict)
    assert verdict.inputs == "generated"
    assert {"one token", "odd sizes", "right mask", "left mask", "holed mask", "empty mask"} <= set(verdict.cases)


def test_an_unguarded_length_mask_is_wrong_also_if_callers_pad_on_the_right(original, tmp_path):
    other = encoder(tmp_path / "b.onnx", edits=[BY_LENGTH], **INTEGERS)
    assert "left mask" in compare(original, other).entries[0].reason
    assert "left padding despite padding: right" in compare(original, other, padding="right").entries[0].reason


def test_padded_positions_count_unless_callers_pad_on_the_right(original, tmp_path):
    zeroed = ("y = MatMul(mixed, wd)", "o = MatMul(mixed, wd) keep = Unsqueeze(real, last) y = Mul(o, keep)")
    other = encoder(tmp_path / "b.onnx", edits=[zeroed])
    assert not is_right(compare(original, other))
    assert is_right(compare(original, other, padding="right"))
    assert not is_right(compare(original, encoder(tmp_path / "c.onnx", edits=[zeroed], scale=4.1), padding="right"))


def test_a_nan_on_an_empty_row_is_wrong_but_an_answer_in_place_of_one_is_not(original, tmp_path):
    selected = ("bias = Mul(hidden, fill)", "off = Cast<to = 9>(hidden) bias = Where(off, fill, hidden)")
    with_nan = encoder(tmp_path / "b/model.onnx", edits=[selected], fill=-np.inf)
    assert "on `empty mask`, `y` differs" in compare(original, with_nan).entries[0].reason
    assert is_right(compare(with_nan, original))


@pytest.mark.parametrize(
    ("edits", "header", "cause"),
    [
        ([("4] y,", "4] y2,"), ("y = ", "y2 = ")], METADATA, "the outputs changed"),
        ([("y, float[n, 4] z", "z, float[n, 4] y")], METADATA, "the outputs changed"),
        ([("float[n, 4] x", "float[8, 4] x")], METADATA, "became `x: float32[8, 4]`"),
        ([("float[n, 4] x", "float[m, 4] x")], METADATA, "became `x: float32[m, 4]`"),
        ([("float[n, 4] y", "float[1, 4] y")], METADATA, "became `y: float32[1, 4]`"),
        ([(", float[4] w", "")], METADATA, "overridable initializers changed"),
        ([("Mul(x, w)", "Mul(x, folded)")], METADATA, "on `overridden initializers`"),
        ([], ', metadata_props: ["author": "a"]', "`labels` was lost"),
    ],
)
def test_the_interface_must_survive(tmp_path, edits, header, cause):
    before = save(tmp_path / "a.onnx", RELU, header=METADATA, w=FOUR)
    after = save(tmp_path / "b.onnx", RELU, header=header, edits=edits, w=FOUR, folded=FOUR)
    entry = compare(before, after).entries[0]
    assert entry.outcome == "wrong"
    assert cause in entry.reason


def test_a_size_frozen_at_the_samples_is_caught(tmp_path):
    text = "(float[n, 4] x) => (float[n, 2, 2] y) { y = Reshape(x, shape) }"
    np.savez(tmp_path / "sample.npz", x=np.ones((8, 4)))
    before = save(tmp_path / "a.onnx", text, shape=np.array([-1, 2, 2]))
    assert compare(before, save(tmp_path / "b.onnx", text, shape=np.array([8, 2, 2]))).entries[0].outcome == "broken"


def test_a_kernel_that_the_provider_lacks_is_broken(tmp_path):
    text = "(float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y) { y = Relu(x) }"
    for_cuda = ("Relu(x)", "com.microsoft.GroupNorm<groups = 2, activation = 0>(x, w, w)")
    entry = compare(save(tmp_path / "a.onnx", text), save(tmp_path / "b.onnx", text, edits=[for_cuda], w=FOUR)).entries[
        0
    ]
    assert entry.outcome == "broken"
    assert "GroupNorm" in entry.reason


def test_one_wrong_label_is_wrong(tmp_path):
    text = "(float[n, 500, 4] x) => (int64[n, 500] y) { s = Add(x, b) y = ArgMax<axis = 2, keepdims = 0>(s) }"
    bias = np.zeros((500, 4), np.float32)
    before = save(tmp_path / "a.onnx", text, b=bias)
    bias[7, 0] = 100
    assert "of its values (allowed: 0%)" in compare(before, save(tmp_path / "b.onnx", text, b=bias)).entries[0].reason


def test_the_tolerance_follows_the_precision_and_the_config(original, tmp_path):
    other = encoder(tmp_path / "b.onnx", half=0.501)
    assert not is_right(compare(original, other))
    assert is_right(compare(original, other, "fp16"))
    assert is_right(compare(original, other, tolerance={"fp32": 3e-3}))
    assert not is_right(compare(original, other, "fp16", tolerance={"fp16": 1e-3}))


def test_a_random_original_vouches_for_nothing(tmp_path):
    text = "(float[n, 64] x) => (float[n, 64] y) { r = RandomNormalLike<seed = 1.0>(x) y = Add(x, r) }"
    before = save(tmp_path / "a.onnx", text)
    assert not is_right(compare(before, save(tmp_path / "b.onnx", text, edits=[("1.0", "2.0")])))


def corrupt(path, seed):
    """A seeded fault of one of five kinds, of a size between harmless and gross."""
    rng = np.random.default_rng(seed)
    size = 10 ** rng.uniform(-6, 0)
    if seed % 5 == 0:
        return encoder(path, epsilon=1e-5 + size / 10)
    if seed % 5 == 1:
        return encoder(path, scale=4 * (1 + size))
    if seed % 5 == 2:
        return encoder(path, fill=-float(rng.choice([0, 1, 5, 1e4])))
    if seed % 5 == 3:
        return encoder(path, edits=[[("left, right", "right, left"), ("MatMul(x, wq)", "MatMul(x, wk)")][seed % 2]])
    model = onnx.load(encoder(path))
    weight = rng.choice([tensor for tensor in model.graph.initializer if len(tensor.dims) == 2])
    values = onnx.numpy_helper.to_array(weight).copy()
    values[rng.integers(len(values))] *= 1 + size
    weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    onnx.save(model, path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(50))
def test_every_corruption_that_moves_an_output_is_rejected(original, tmp_path, seed):
    from workflow.runtime import Model

    other = corrupt(tmp_path / "b.onnx", seed)
    rng = np.random.default_rng(seed)
    feeds = {
        "ids": rng.integers(40, size=(6, 20)),
        "mask": (rng.random((6, 20)) < [[1], [1], [0.8], [0.5], [0.2], [0]]) * 1,
    }
    expected, actual = (Model(path).run(feeds)["y"] for path in (original, other))
    moved = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    accepted = is_right(compare(original, other, min_speedup=0))
    assert not accepted if moved > 1e-4 else accepted or moved > 2e-6


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("return len(inputs) == 2 and all((a['y'] == b['y']).all() for a, b in zip(old, new))", "original", "said no"),
        ("return all(abs(a['y'] - b['y']).max() < 1e-3 for a, b in zip(old, new))", "optimized", "is right"),
        ("return 'fine'", "failed", "must return True or False"),
        ("import os; os.abort()", "failed", "SIGABRT"),
    ],
)
def test_the_users_check_has_the_last_word(original, tmp_path, body, status, cause):
    (tmp_path / "check.py").write_text(f"def agree(inputs, old, new):\n    {body}\n")
    for length in (3, 5):
        np.savez(original.with_name(f"{length}.npz"), ids=np.arange(length)[None], mask=np.ones((1, length)))
    other = encoder(tmp_path / "b.onnx", half=0.500001)
    verdict = compare(original, other, accept=f"{tmp_path}/check.py:agree", min_speedup=0)
    assert verdict.status == status
    assert cause in verdict.reason


@pytest.mark.parametrize(("least", "right"), [(0, True), (1, False)])
def test_an_empty_output_may_differ_in_its_other_axes_if_it_is_empty_too(tmp_path, least, right):
    original = save(tmp_path / "a.onnx", "(float[n, 4] x) => (float[rows, columns] y) { y = Relu(x) }")
    text = """(float[n, 4] x) => (float[rows, columns] y) {
        n = Shape<end = 1>(x)  is_empty = Equal(n, zero)  shape = Shape(x)  wanted = Where(is_empty, odd, shape)
        flat = Relu(x)  more = Pad(flat, pads)  y = Slice(more, origin, wanted) }"""
    sizes = {"zero": [0], "odd": [least, 3], "pads": [0, 0, 1, 0], "origin": [0, 0]}
    verdict = compare(original, save(tmp_path / "b.onnx", text, **sizes), min_speedup=0)
    assert is_right(verdict) == right
    assert "`y` is" in verdict.reason
    assert verdict.allowances == (("on `empty x[0]`, `y` is [0, 3], not [0, 4]: both are empty",) if right else ())
