import math
import re
import shutil

from tests.sites import InProcess
from tests.workflow.trial.graphs import encoder
from tests.workflow.trial.texts import sentences, tokenizer, write
from workflow import job as stages

QUICK = {"store": "zoo", "min_speedup": 0, "time_budget": 0.1}


def add_encoder(site):
    site.source.write("m/onnx/model.onnx", encoder(site.folder / "encoder.onnx").read_bytes())
    for name, content in tokenizer().items():
        site.source.write(f"m/{name}", content)


def test_samples_beside_a_model_are_fetched_within_bounds_and_never_published(folder_site):
    add_encoder(folder_site)
    for name in ("Samples.txt", "notes.txt", "figure.png", *(f"samples/cats/{n:03}.jpg" for n in range(96))):
        folder_site.source.write(f"m/{name}", b"x")
    (job,) = folder_site.plan().jobs
    photos = [f"m/samples/cats/{n:03}.jpg" for n in range(0, 96, 3)]
    assert [file.path for file in job.source.samples] == ["m/Samples.txt", *photos]
    folder_site.publish_originals()
    assert set(folder_site.pulled()) == {"m/onnx/model.onnx", "m/tokenizer.json", "m/tokenizer_config.json"}


def test_named_samples_travel_with_the_job_and_show_gives_the_measure(folder_site):
    add_encoder(folder_site)
    write(folder_site.folder, {"texts/a.txt": sentences(8)})
    folder_site.configure(models=[QUICK | {"samples": "texts"}])
    plan = folder_site.plan()
    shutil.rmtree(folder_site.folder / "texts")  # as on a worker
    (entry,) = InProcess(stages.build, stages.judge, stages.upload).run(plan.jobs, math.inf, None)
    assert (entry.verdict.inputs, entry.verdict.size.after) == ("samples", sum(file.size for file in entry.files))
    folder_site.commit(plan, [entry])
    assert "KL divergence" in folder_site.command("show").output
    story = folder_site.command("show", "model.onnx").output
    assert all(f"\n{fact} " in story for fact in ("Measure", "Size", "Memory"))
    folder_site.command("report", "-o", str(page := folder_site.folder / "page.html"))
    assert re.search(r"KL divergence [^<]+ KiB on disk, [^<]+ in memory<", page.read_text())


def test_named_samples_count_by_their_content(folder_site):
    add_encoder(folder_site)
    write(folder_site.folder, {"a.txt": b"w5"})
    folder_site.configure(models=[QUICK | {"samples": "a.txt"}])
    folder_site.publish_originals()
    write(folder_site.folder, {"a.txt": b"w5"})
    assert not folder_site.plan().jobs
    write(folder_site.folder, {"a.txt": b"w6"})
    assert len(folder_site.plan().jobs) == 1


def test_a_path_with_no_samples_is_refused(folder_site):
    add_encoder(folder_site)
    write(folder_site.folder, {"a.csv": b"w5"})
    for path, cause in (("absent", "No such file"), ("a.csv", "holds none")):
        folder_site.configure(models=[QUICK | {"samples": path}])
        result = folder_site.command("plan")
        assert (result.exit_code, cause in result.output) == (2, True)
