"""Graphs that work together are published, pulled and rolled back as one."""

import numpy as np
import onnx
import pytest

from tests.manifests import entry
from tests.sites import output_of, statuses, tiny_model, with_external_weights
from workflow.zoo.families import families

TRANSLATOR = ("t5/encoder.onnx", "t5/decoder.onnx", "t5/tokenizer.json")
PIPELINE = ("sd/unet/model.onnx", "sd/vae_decoder/model.onnx", "sd/model_index.json")
EMBEDDERS = ("clip/text.onnx", "clip/image.onnx", "clip/tokenizer.json")


@pytest.fixture
def site(folder_site, untried):
    return folder_site


def version(paths, seed):
    return {path: tiny_model(seed).SerializeToString() if ".onnx" in path else bytes([seed]) for path in paths}


def write(site, files):
    for path, content in files.items():
        site.source.write(path, content)
    return files


@pytest.mark.parametrize(
    ("models", "side_file", "count"),
    [
        (["t5/encoder_model.onnx", "t5/decoder_model.onnx", "t5/decoder_with_past_model.onnx"], None, 1),
        (["tiny-encoder.onnx", "tiny-decoder.onnx", "base-encoder.onnx", "base-decoder.onnx"], None, 2),
        (["sam/encoder/model.onnx", "sam/decoder/model.onnx"], None, 1),
        (["a/encoder.onnx", "b/decoder.onnx"], None, 2),
        (["text.onnx", "image.onnx"], "vocab.txt", 1),
        (["resnet.onnx", "vit.onnx"], "labels.txt", 2),
        (["resnet.onnx", "autoencoder.onnx", "decoder.onnx"], None, 3),
    ],
)
def test_who_works_together(models, side_file, count):
    entries = [entry(None, f"zoo/{model}") for model in models]
    files = {"side_files": [{"path": side_file}] if side_file else []}
    sources = [type(one.source).model_validate(one.source.model_dump() | files) for one in entries]
    assert len(families(one.model_copy(update={"source": s}) for one, s in zip(entries, sources, strict=True))) == count


@pytest.mark.parametrize("paths", [TRANSLATOR, TRANSLATOR[:2], PIPELINE, EMBEDDERS])
def test_a_family_waits_for_its_broken_member_and_its_work_is_kept(site, untried, paths):
    site.add("alone.onnx", 9)
    write(site, version(paths, 1) | {paths[0]: b"<html>"})
    assert "works together with" in site.run(exit_code=1)[paths[1]]["reason"]
    assert set(site.pulled()) == {"alone.onnx"}

    first = write(site, version(paths, 1)) | version(["alone.onnx"], 9)
    site.run()
    write(site, version(paths, 2) | {paths[0]: b"<html>"})
    site.run(exit_code=1)
    site.command("gc", "--keep", "1")
    assert site.pulled() == first

    untried.done.clear()
    site.add(paths[0], 2)
    site.run()
    assert site.pulled() == first | version(paths, 2)
    assert [model for _, model in untried.done] == [f"zoo/{paths[0]}"]


def test_neighbours_fail_alone(site):
    write(site, version(["a.onnx", "b.onnx", "config.json"], 1))
    site.run()
    write(site, version(["a.onnx"], 2) | {"b.onnx": b"<html>"})
    assert statuses(site.run(exit_code=1)) == {"a.onnx": "original", "b.onnx": "failed"}
    site.assert_serves({"a.onnx": 2, "b.onnx": 1})


@pytest.mark.parametrize("paths", [TRANSLATOR, PIPELINE, EMBEDDERS])
def test_one_member_takes_its_family_through_run_rollback_and_release(site, paths):
    only = "--only", f"zoo/{paths[0]}"
    for seed in (1, 2):
        write(site, version(paths, seed))
        site.run(*only)
        assert site.pulled() == version(paths, seed)
    assert "Rolled back 2 models" in site.command("rollback", *only).stdout
    site.run()
    assert site.pulled() == version(paths, 1)
    assert "Released 2 models" in site.command("release", *only).stdout


def test_a_rollback_leaves_no_decoder_without_its_encoder_unasked(site):
    site.add("t5/decoder.onnx", 1)
    site.run()
    first = site.zoo.current()
    site.add("t5/encoder.onnx", 2)
    site.run()
    refused = site.command("rollback", "--only", "zoo/t5/encoder.onnx")
    assert (refused.exit_code, "would remove zoo/t5/encoder.onnx and leave" in refused.stderr) == (2, True)
    for arguments, left in [(["--dry-run"], 2), (["--prune"], 1)]:
        assert "encoder.onnx: removed from cpu" in site.command("rollback", "--to", first.id, *arguments).stdout
        assert len(site.pulled()) == left


def test_the_way_out_of_a_first_version_is_the_source_as_it_is(folder_site, tried):
    site = folder_site
    graph, weights = with_external_weights(tiny_model(1), "w.bin")
    source = write(site, {"a/model.onnx": graph, "a/w.bin": weights, "a/vocab.txt": b"words"})
    assert statuses(site.run()) == {"a/model.onnx": "optimized"}
    (optimized,) = site.zoo.current().entries
    assert site.pulled() != source
    assert "`--original` serves the source" in site.command("rollback").stderr

    assert site.command("rollback", "--original", "--only", "zoo/a").exit_code == 0
    assert "held" in site.run()["a/model.onnx"]["reason"]
    assert site.pulled() == source
    (original,) = site.zoo.current().entries
    assert (original.verdict.takes, original.verdict.gives) == (optimized.verdict.takes, optimized.verdict.gives)
    site.command("release")
    assert [job.why for job in site.plan().jobs] == ["it was published untried"]


def test_our_weights_never_take_the_name_of_a_file_that_another_graph_reads(folder_site, tried):
    site, folder = folder_site, folder_site.folder / "models"
    # Wide enough for the rewriter to write a weight file.
    graph, weights = with_external_weights(tiny_model(1, width=1536), "model.onnx.data")
    write(site, {"model.onnx": graph, "head.onnx": graph, "model.onnx.data": weights})
    usual = site.config["models"][0]
    site.configure(models=[usual, usual | {"include": "head.onnx", "min_speedup": 100}])
    assert statuses(site.run()) == {"model.onnx": "optimized", "head.onnx": "original"}
    files = site.pulled()
    assert (files["model.onnx.data"], len(files)) == (weights, 4)
    for name in ("model.onnx", "head.onnx"):
        onnx.load(site.folder / "served/zoo" / name)
        np.testing.assert_allclose(output_of(site.folder / "served/zoo" / name), output_of(folder / name), atol=1e-3)
