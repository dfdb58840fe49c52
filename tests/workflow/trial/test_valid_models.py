"""Every valid model is judged, whatever it takes, and whatever lies beside it."""

import numpy as np
import pytest

from tests.workflow.trial.graphs import compare, is_right, run_trial, save
from workflow import trial
from workflow.spec.trial import TrialSettings

MODELS = {
    "sequence": "(seq(float[4]) x) => (float[n] y) { a = ConcatFromSequence<axis = 0>(x)  y = Mul(a, factor) }",
    "sequence of any length": """(seq(float[n, 4]) x) => (seq(float[n, 4]) y) {
        a = SequenceAt(x, first)  b = Mul(a, factor)  y = SequenceInsert(x, b) }""",
    "map": """(map(string, float) x) => (float[1, 3] y) {
        a = ai.onnx.ml.DictVectorizer<string_vocabulary = ["red", "green", "blue"]>(x)  y = Mul(a, factor) }""",
    "optional": """(float[n, 4] x, optional(float[4]) extra) => (float[n, 4] y) {
        given = OptionalHasElement(extra)
        y = If(given) <then_branch = t () => (float[n, 4] a) { e = OptionalGetElement(extra)  a = Add(x, e) },
            else_branch = f () => (float[n, 4] b) { b = Mul(x, factor) }> }""",
    "strings": """(string[n] x) => (float[n, 2] y) {
        a = ai.onnx.ml.OneHotEncoder<cats_strings = ["cat", "dog"]>(x)  y = Mul(a, factor) }""",
    "indices into the batch": """(float[n, 2, 8, 8] x, float[2, 4] regions, int64[2] image) => (float[2, 2, 2, 2] y) {
        a = RoiAlign<output_height = 2, output_width = 2>(x, regions, image)  y = Mul(a, factor) }""",
}


@pytest.mark.parametrize("text", MODELS.values(), ids=MODELS)
def test_inputs_of_every_type_are_made_up_and_tell_right_from_wrong(tmp_path, text):
    model = save(tmp_path / "in/model.onnx", text, factor=2.0, first=np.array(0))
    verdict = run_trial(model)
    assert (verdict.status, verdict.inputs) == ("optimized", "generated"), verdict.reason
    assert not is_right(compare(model, save(tmp_path / "b.onnx", text, factor=2.1, first=np.array(0))))


def test_a_neighbours_sample_fails_nobody(tmp_path):
    text = "(float[n, d] x) => (float[n, 4] y) { y = MatMul(x, w) }"
    small = save(tmp_path / "in/small.onnx", text, w=(32, 4))
    np.savez(small.with_name("large.npz"), x=np.ones((2, 64)))
    small.with_name("damaged.npz").write_bytes(b"PK")
    settings = TrialSettings(min_speedup=0, race_seconds=0.3)
    candidates = trial.build_candidates(small, tmp_path / "out", settings)
    verdict = trial.judge(small, tmp_path / "out", candidates, settings, alone=False)
    assert (verdict.status, verdict.inputs) == ("optimized", "generated")
    assert [note.split()[:3] for note in verdict.notes] == [["sample", "1", "cannot"], ["sample", "2", "is"]]
