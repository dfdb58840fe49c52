import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.manifests import entry, failure, optimized, publish
from workflow.records.manifest import Manifest
from workflow.records.summary import Outcome, Summary
from workflow.records.verdict import Attempt, Culprit, Port, Recipe, RunOptions
from workflow.report.advice import advice
from workflow.report.metrics import write_metrics
from workflow.report.standing import changes
from workflow.report.terminal import print_manifest, print_outcomes, print_table

BERT, ODD = "zoo/bert/model.onnx", 'zoo/[bold]:smile:\x1b[2J"\\.onnx'


@pytest.fixture
def manifest(folder_site):
    entries = [entry(None, BERT), entry(None, ODD, verdict=optimized(3.0))]
    return publish(folder_site, entries, [failure(ODD, "the file is [red]empty")], [BERT])


def rows(output):
    return [re.split(r" {2,}", line) for line in output.splitlines()]


def test_show_lists_failures_first_and_names_stay_text(folder_site, manifest):
    output = folder_site.command("show").stdout
    assert rows(output)[4:6] == [
        [ODD.replace("\x1b", r"\x1b"), "cpu", "failed", "fp16: gelu 6", "2.0e-03", "3.00x"],
        [BERT, "cpu", "optimized, held", "fp16: gelu 6", "2.0e-03", "2.00x"],
    ]
    assert output.startswith("1 failed, 1 optimized in manifest")
    assert output.splitlines()[1].endswith("failed: the file is [red]empty")


@pytest.mark.parametrize("name", [BERT, "bert/model.onnx", "bert/model", "bert", "zoo/b*/**"])
def test_a_story_names_culprits_and_groups_near_misses(folder_site, manifest, name):
    story = rows(folder_site.command("show", name, "--detail").stdout)
    assert ["attention", "5", "its mask is not understood", "softmax_0, softmax_1, softmax_2 and 2 more"] in story
    assert ["fp16", "restored", "fp16", "mlp_3", "overflow"] in story
    assert ["x [1, 16]", "8 ms", "4 ms", "2.00x", "1.80x to 2.20x", "12"] in story
    assert ["Checked on", "made-up inputs"] in story


def test_a_story_leads_with_the_outcome_and_fits_a_screen_however_much_happened(folder_site):
    long = "a long reason " * 100
    verdict = optimized(
        reason=long,
        notes=[long] * 50,
        culprits=[
            Culprit(candidate="fp16", action="restored", fusion="fp16", id=f"n{n}", reason=long) for n in range(449)
        ],
        entries=[*[Attempt(name="fp32", outcome="wrong", reason=long)] * 30, *optimized().entries],
        timings=optimized().timings * 9,
    )
    publish(folder_site, [entry(None, BERT, verdict=verdict)])
    lines = folder_site.command("show", "bert").stdout.splitlines()
    assert lines[0] == f"{BERT} on cpu: optimized, 2.00x in fp16"
    assert len(lines) <= 32 and max(map(len, lines)) <= 250
    assert ["fp16", "won"] in [row[:2] for row in rows("\n".join(lines))]
    assert "449 undone rewrites" in lines[-2]
    assert "n448" in folder_site.command("show", "bert", "--detail").stdout


def test_a_large_zoo_fits_a_screen_with_its_failures_and_holds(folder_site):
    names = [f"zoo/{n:03}.onnx" for n in range(100)]
    publish(folder_site, [entry(None, name) for name in names], [failure(names[98], "why")], [names[99]])
    for arguments in ([], ["*.onnx"]):
        output = folder_site.command("show", *arguments).stdout
        assert [row[0] for row in rows(output)[4:7]] == [names[98], names[99], names[0]]
        assert len(output.splitlines()) == 30 and "and 75 more" in output
    assert names[97] in folder_site.command("show", "--detail").stdout


def test_a_failure_shows_the_end_of_its_log(folder_site):
    failed = failure(BERT, "it crashed").model_copy(update={"log": tuple(f"line {n}." for n in range(40))})
    publish(folder_site, [entry(None, BERT)], [failed])
    output = folder_site.command("show", BERT).stdout
    assert "stays published: optimized, 2.00x" in output and "line 39." in output and "line 0." not in output
    assert "line 0." in folder_site.command("show", BERT, "--detail").stdout


def attempt(precision, outcome="won", **fields):
    return Attempt(name=precision, recipe=Recipe(precision=precision), outcome=outcome, **fields)


def test_an_original_has_timings_too(folder_site):
    closest = attempt("fp32", "right", speedup=1.25, timings=optimized(1.25).timings)
    verdict = optimized(status="original", winner=None, timings=(), entries=[closest])
    publish(folder_site, [entry(None, BERT, verdict=verdict)])
    output = folder_site.command("show", BERT).stdout
    assert ["[1, 16]", "8 ms", "6.4 ms", "1.25x"] in [row[:4] for row in rows(output)]
    assert "`min_speedup: 0` would publish it" in output


TEXT = {"counts": {"attention": 6}, "takes": [Port(name=n, type="tensor(int64)", shape=(None, None)) for n in "ab"]}


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({}, None),
        ({"inputs": "generated"}, "real samples"),
        ({"entries": [attempt("fp32")]}, "Add int8"),
        ({"entries": [attempt("fp32")], "run": RunOptions(provider="CUDAExecutionProvider")}, "Add fp16"),
        ({"entries": [attempt("fp32"), attempt("int8", "wrong", error=0.1, tolerance=0.08)]}, "`tolerance`"),
        ({"entries": [attempt("int8"), attempt("fp32", "wrong", error=0.1, tolerance=1e-4)]}, None),
        (TEXT, "`padding: right`"),
        (TEXT | {"padding": "right"}, None),
        ({"tokens_per_second": {"before": 1, "after": 2}}, "Add int4"),
        ({"lasting": False}, "deadline"),
    ],
)
def test_advice_names_only_what_was_not_tried(fields, hint):
    hints = advice(optimized(**{"inputs": "samples", "entries": [attempt("int8")]} | fields))
    assert [hint in text for text in hints] == ([True] if hint else [])


def test_json_is_the_manifest_or_one_models_part_of_it(folder_site, manifest):
    assert json.loads(folder_site.command("show", "--json").stdout) == manifest.model_dump(mode="json")
    part = json.loads(folder_site.command("show", BERT, "--json").stdout)
    assert (part["id"], [one["model"] for one in part["entries"]], part["failures"]) == (manifest.id, [BERT], [])


def test_an_unknown_model_gets_the_nearest_name(folder_site, manifest):
    result = folder_site.command("show", "zoo/bart/model.onnx")
    assert (result.exit_code, f"did you mean '{BERT}'" in result.stderr) == (2, True)


def test_many_unchanged_models_fold_into_a_count(capsys):
    quiet = [Outcome(model=f"zoo/{n}.onnx", target="cpu", status="unchanged", reason="") for n in range(50)]
    print_outcomes(Summary(manifest="m1", jobs=[*quiet, Outcome.of(failure(BERT, "it is empty"))], seconds=2))
    assert capsys.readouterr().out.splitlines()[2:] == [
        "",
        f"{BERT} on cpu: failed: it is empty",
        "1 failed, 50 unchanged in 2.0 s. The current manifest is m1.",
    ]


def test_metrics_parse_and_keep_names(tmp_path, manifest):
    summary = Summary(manifest=manifest.id, jobs=[Outcome.of(manifest.failures[0])], seconds=2.5)
    write_metrics(tmp_path / "new/zoo.prom", summary, manifest)
    families = text_string_to_metric_families((tmp_path / "new/zoo.prom").read_text())
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    expected = {
        ("zoofuse_run_success",): 0,
        ("zoofuse_run_duration_seconds",): 2.5,
        ("zoofuse_run_jobs", "failed"): 1,
        ("zoofuse_run_jobs", "optimized"): 0,
        ("zoofuse_model_failed", ODD.replace("\x1b", r"\x1b"), "cpu"): 1,
        ("zoofuse_model_held", BERT, "cpu"): 1,
        ("zoofuse_model_speedup_ratio", ODD.replace("\x1b", r"\x1b"), "cpu"): 3,
    }
    assert {key: values[key] for key in expected} == expected


def test_control_characters_in_a_name_stay_text_in_every_output(folder_site, untried):
    site, name = folder_site, "a\x1b[2J\x9b\r\x07\u202e\nforged.onnx"
    site.configure(publish={"store": "out", "metrics": "zoo.prom"})
    outputs = []
    for seed in (1, 2):
        site.add(name, seed)
        outputs += [site.command(*command).output for command in (["plan"], ["run"], ["run", "--json"])]
    page = site.folder / "page.html"
    commands = [["show"], ["show", "--json"], ["show", "*.onnx", "--detail"], ["rollback"], ["release"]]
    outputs += [site.command(*command).output for command in (*commands, ["report", "-o", str(page)])]
    assert not any("\nforged" in output for output in outputs)
    outputs += [page.read_bytes().decode(), (site.folder / "zoo.prom").read_bytes().decode()]
    assert set("".join(outputs)) & set("\x1b\x9b\r\x07\u202e") == set()
    assert r"zoo/a\\x1b[2J" in outputs[-1]


def test_every_kind_of_change_is_named():
    def holding(versions, failed, held):
        entries = [entry(None, name, version=version) for name, version in versions.items()]
        return Manifest.empty().holding(entries, [failure(name, "why") for name in failed], held)

    same = {"same": 1, "breaks": 1, "held": 1}
    before = holding(same | {"retrained": 1, "gone": 1}, ["mended", "still broken"], [])
    after = holding(same | {"retrained": 2, "new": 1, "mended": 1}, ["breaks", "still broken"], ["held"])
    assert [(change.model, change.what) for change in changes(before, after)] == [
        ("breaks", "failed"),
        ("new", "added"),
        ("held", "held"),
        ("mended", "recovered"),
        ("gone", "removed"),
        ("retrained", "source changed"),
    ]


def test_a_narrow_terminal_keeps_each_model_on_one_line(manifest, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    print_manifest(manifest)
    assert rows(capsys.readouterr().out)[-1][:5] == [BERT, "cpu", "optimized, held", "2.0e-03", "2.00x"]
    print_outcomes(Summary(manifest=manifest.id, jobs=[Outcome.of(manifest.entry_at[BERT, "cpu"])], seconds=1))
    model, _, _, *results = rows(capsys.readouterr().out)[1]
    assert (model, results[:3]) == (BERT, ["fp16: gelu 6", "2.0e-03", "2.00x"])


def test_a_terminal_gets_names_as_text_too(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_table((), [(ODD, 7)])
    assert rows(capsys.readouterr().out) == [[ODD.replace("\x1b", r"\x1b"), "7"]]
