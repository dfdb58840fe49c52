"""ONNX's own tests of each operator. Every one that onnxruntime passes, it must also pass after a build."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import fusions
from tests.fusions.running import interface, session

FEWEST_PASSED = 1600
"""Far fewer would mean that the cases are being fed wrongly, and that nothing is shown."""


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def assert_same(got, wanted, case):
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same(pair[0], plain(pair[1]), case)
    elif wanted is None:
        assert got is None
    elif wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, case.rtol, case.atol, strict=True)
    else:
        assert got.shape == wanted.shape and (got.dtype == wanted.dtype or got.dtype == object)
        np.testing.assert_array_equal(got, wanted)


def failure(model, case, optimized):
    try:
        loaded = session(model, optimized)
        for inputs, outputs in case.data_sets:
            feed = {port.name: plain(value) for port, value in zip(case.model.graph.input, inputs, strict=True)}
            assert_same(loaded.run(None, feed), list(outputs), case)
    except Exception as error:  # onnxruntime's errors share no other base
        return f"{error!r:.300}"
    return None


@pytest.mark.slow
def test_what_onnxruntime_passes_it_passes_after_a_build(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        cases = collect_testcases(None)
    source, result, passed, broken = tmp_path / "source.onnx", tmp_path / "result.onnx", 0, {}
    for case in cases:
        if not (levels := [level for level in (False, True) if failure(case.model, case, level) is None]):
            continue
        passed += 1
        onnx.save(case.model, source)
        try:
            report = fusions.build(source, result, fusions.Recipe())
        except fusions.ModelError as error:
            broken[case.name] = str(error)
            continue
        problems = [*report.faults, *filter(None, (failure(result, case, level) for level in levels))]
        if problems or interface(onnx.load(result)) != interface(case.model):
            broken[case.name] = problems or "the interface changed"
    print(f"{passed - len(broken)} of {passed} pass")
    assert not broken and passed >= FEWEST_PASSED, "\n".join(f"{name}: {why}" for name, why in broken.items())
