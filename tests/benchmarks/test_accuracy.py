"""How the race at equal accuracy is scored."""

from benchmarks.accuracy.score import Result, table


def test_a_peer_gets_its_best_within_a_budget_and_zoofuse_only_what_it_published_under_it():
    results = [
        Result("a", "zoofuse", "0.02", 0.021, 3.0),
        Result("a", "zoofuse", "0.05", 0.01, 4.0),
        Result("a", "OpenVINO", "bf16", 0.005, 2.0),
        Result("a", "onnxruntime", "static", 0.04, 5.0),
        Result("b", "zoofuse", "0.05", 0.04, 1.0),
        Result("b", "onnxruntime", "static", 0.4, 5.0),
    ]
    assert table(results).splitlines()[2:] == [
        "| 0.02 | 1.00 / 2.00 |  | 1.00 / 2.00 |",
        "| 0.05 | 4.00 / 5.00 | 1.00 / 1.00 | 2.00 / 2.24 |",
    ]
