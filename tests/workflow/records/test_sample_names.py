"""The publish store holds no sample's name, and the operator can still tell which file a message is about."""

import io
import json

import numpy as np
import pytest

from tests.manifests import entry, optimized
from tests.sites import statuses
from workflow.records.manifest import SourceFile
from workflow.records.verdict import Attempt
from workflow.zoo import manifest_key

PRIVATE = "customer"


def make_archive(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def find_leaks(site):
    return [key for key in site.stored() if PRIVATE.encode() in key.encode() + site.zoo.store.read(key)[0]]


def test_no_name_is_stored_and_changes_are_still_detected(folder_site, tried):
    site, sample = folder_site, make_archive(x=np.ones((2, 16), np.float32))
    for name in "ab":
        site.add(f"{name}/model.onnx", 1)
    site.source.write("a/samples/customer_1234.npz", sample)
    site.source.write("a/customer 5.npz", make_archive(x=np.ones((2, 3), np.float32)))
    site.source.write("b/samples/customers/6.npz", b"truncated")
    (site.folder / "given").mkdir()
    (site.folder / "given/customer_7.npz").write_bytes(make_archive(x=np.ones((2, 5), np.float32)))
    site.configure(models=[site.config["models"][0] | {"samples": "given"}])

    list(tried.run(site.plan().jobs, float("inf"), None))  # As a run that is killed: only its notes are stored.
    assert (len(site.stored("pending")), find_leaks(site)) == (2, [])
    output = site.command("run").stdout
    assert all(f"{name} is not used" in output for name in ("a/customer 5.npz", "customer_7.npz"))
    jobs = site.run(exit_code=1)
    assert statuses(jobs) == {"a/model.onnx": "unchanged", "b/model.onnx": "failed"}
    assert "b/samples/customers/6.npz cannot be read" in jobs["b/model.onnx"]["reason"]
    assert (find_leaks(site), site.plan().jobs) == ([], [])

    aliases = {row["path"]: row["alias"] for row in json.loads(site.command("samples", "--json").stdout)}
    assert aliases["b/samples/customers/6.npz"] in site.zoo.current().failures[0].reason
    site.source.write("a/samples/customer_1234.npz", sample + b"\0")
    site.source.delete("b/samples/customers/6.npz")
    assert [job.why for job in site.plan().jobs] == ["changed: its samples"] * 2


@pytest.mark.parametrize(
    "message",
    [
        "cannot download s3://bucket/raw/m/samples/customers/it's\n1.png: HTTP 403",
        "cannot identify image file '/tmp/scratch/source/m/samples/customers/it\\'s\\n1.png'",
        "cannot identify image file '/tmp/scratch/source/m/samples/custome",
        "on `../samples/customers/it's\n1.png with 2 more`, `y` is off",
        "m/test_data_set_customer/input_0.pb changed during the run",
        "test_data_set_customer is not used",
    ],
)
def test_any_spelling_of_a_name_is_hidden(folder_site, message):
    folder_site.add("m/model.onnx", 1)
    for name in ("samples/customers/it's\n1.png", "test_data_set_customer/input_0.pb"):
        folder_site.source.write(f"m/{name}", b"")
    (job,) = folder_site.plan().jobs
    failure = job.failure(message, verdict=optimized(notes=[message]))
    assert "custome" not in job.hide_sample_names(failure.model_copy(update={"log": (message,)})).model_dump_json()


def test_entries_of_an_older_release_are_cleaned_when_they_are_carried_over(folder_site, untried):
    site = folder_site
    site.add("new.onnx", 1)
    first = site.publish_originals()
    verdict = optimized(
        cases=["samples/customer_1.npz, varied", "customer 2.npz of `samples`", "customer_3.txt, batch 1", "odd sizes"],
        notes=["customer_4.jpg with 2 more is not used: it is empty", "the sample customer_5.npz cannot be read (EOF)"],
        entries=[Attempt(name="int8", outcome="wrong", reason="on `customer 2.npz`, `y` is off")],
    )
    old = entry(site, "other/a.onnx", verdict=verdict)
    listed = {"samples": (SourceFile(path="samples/customer_1.npz", version="1"),), "mounts": ["nfs"]}
    old = old.model_copy(update={"source": old.source.model_copy(update=listed), "verification": 2})
    site.zoo.store.write(
        manifest_key(first.id), first.model_copy(update={"entries": (old,)}).model_dump_json().encode()
    )
    site.run()
    assert find_leaks(site) == [manifest_key(first.id)]
    cleaned = site.configured_zoo().current().entry_at[old.slot]
    assert (cleaned.files, cleaned.source.compute_samples_digest()) == (old.files, old.source.compute_samples_digest())
    assert cleaned.verdict.cases[1:] == ("a sample of `samples`", "a sample, batch 1", "odd sizes")
    assert site.command("gc", "--keep", "1").exit_code == 0
    assert find_leaks(site) == []
