import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zoofuse
from tests.manifests import entry, publish
from tests.sites import WIDTH, output_of, tiny_model, with_external_weights

MODEL, OTHER, TOKENIZER = "zoo/a/model.onnx", "zoo/b/model.onnx", "zoo/a/tokenizer.json"
FEEDS = {"x": np.linspace(-1, 1, 3 * WIDTH, dtype=np.float32).reshape(3, WIDTH)}
ANSWERS = {seed: output_of(tiny_model(seed).SerializeToString()) for seed in (1, 2)}


def version(site, seed, target="cpu"):
    graph, weights = with_external_weights(tiny_model(seed), "weights")
    return entry(site, MODEL, graph, {"zoo/a/weights": weights}, {TOKENIZER: b"%d" % seed}, version=seed, target=target)


def seed_of(model):
    answer = model.run(FEEDS)["y"]
    return next(seed for seed, expected in ANSWERS.items() if np.allclose(answer, expected, atol=1e-5))


def follow(site, **options):
    return zoofuse.Follower(site.zoo.store.url, site.folder / "served", MODEL, **{"every": None} | options)


def test_an_update_and_a_rollback_reach_a_busy_service_and_drop_no_request(site, s3):
    publish(site, [version(site, 1)])
    seen, done = {1: threading.Event(), 2: threading.Event()}, threading.Event()

    def serve():
        seeds = []
        while not done.wait(0.001):
            seeds.append(seed_of(service))
            seen[seeds[-1]].set()
        return [seed for seed, before in zip(seeds, [0, *seeds], strict=False) if seed != before]

    with follow(site, every=0.05, endpoint=s3.endpoint) as service, ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(serve) for _ in range(3)]
        try:
            assert seen[1].wait(60)
            publish(site, [version(site, 2)])
            assert seen[2].wait(60)
            assert site.command("rollback").exit_code == 0
            service.refresh()
            assert seed_of(service) == 1
        finally:
            done.set()
        assert all(len(caller.result()) <= 3 for caller in callers)


def test_a_request_keeps_its_version_which_closes_when_it_ends(folder_site):
    site = folder_site
    publish(site, [version(site, 1)])
    with follow(site) as service:
        with service.current() as old:
            publish(site, [version(site, 2)])
            assert service.refresh()
            assert (seed_of(old), seed_of(service)) == (1, 2)
        assert old.session is None
    with pytest.raises(zoofuse.WorkflowError, match="closed"):
        service.run(FEEDS)


def test_it_loads_again_for_its_own_files_alone(folder_site):
    site = folder_site
    publish(site, [first := version(site, 1), entry(site, OTHER, b"1")])
    with follow(site, load=lambda path: path.with_name("tokenizer.json").read_text()) as service:
        assert not (site.folder / "served" / OTHER).exists()
        publish(site, [first, entry(site, OTHER, b"2")])
        zoofuse.pull(site.zoo.store.url, site.folder / "served")
        assert not service.refresh()
        publish(site, [version(site, 2)])
        zoofuse.pull(site.zoo.store.url, site.folder / "served")  # As another worker of the same service would.
        assert service.refresh()
        with service.current() as tokenizer:
            assert tokenizer == "2"


def test_a_version_that_does_not_load_leaves_the_old_one_in_service(folder_site, caplog):
    site = folder_site
    publish(site, [version(site, 1)])
    with follow(site) as service:
        publish(site, [entry(site, MODEL, b"no model")])
        assert (service.refresh(), seed_of(service), bool(service.error)) == (False, 1, True)
        assert f"{MODEL} stays at the version that it has" in caplog.text
        publish(site, [version(site, 2)])
        assert (service.refresh(), seed_of(service), service.error) == (True, 2, None)


def test_a_service_starts_from_its_folder_while_the_store_is_unusable(folder_site):
    site = folder_site
    publish(site, [version(site, 1)])
    follow(site).close()
    site.zoo.store.write("current.json", b"")
    with follow(site) as service:
        assert (seed_of(service), "damaged" in str(service.error)) == (1, True)


def test_with_nothing_to_serve_it_says_why(folder_site):
    publish(folder_site, [entry(folder_site, OTHER)])
    with pytest.raises(zoofuse.WorkflowError, match=f"did you mean '{OTHER}'"):
        follow(folder_site)


def test_a_model_that_leaves_the_zoo_stays_in_service(folder_site):
    publish(folder_site, [version(folder_site, 1)])
    with follow(folder_site) as service:
        without = publish(folder_site, [entry(folder_site, OTHER)])
        assert (service.refresh(), seed_of(service)) == (False, 1)
        assert str(service.error) == f"manifest {without.id} no longer has it"


def publish_two_targets(site):
    publish(site, [version(site, 1, "exact"), version(site, 2, "fast")])


def pull_target(site, target):
    zoofuse.pull(site.zoo.store.url, site.folder / "served", target=target)


def make_store_unusable(site):
    site.zoo.store.write("current.json", b"")


def test_followers_of_two_targets_in_one_directory_serve_their_own(folder_site):
    publish_two_targets(folder_site)
    with follow(folder_site, target="exact") as exact, follow(folder_site, target="fast") as fast:
        for service, expected_seed in [(exact, 1), (fast, 2)] * 2:
            assert (service.refresh(), seed_of(service), service.error) == (False, expected_seed, None)
            assert (folder_site.folder / "served" / TOKENIZER).read_bytes() == b"%d" % expected_seed


@pytest.mark.parametrize("replacement_count", [1, 3])
def test_files_replaced_between_the_pull_and_the_load_are_not_loaded(folder_site, monkeypatch, replacement_count):
    remaining = iter(range(replacement_count))

    def pull_and_replace(*arguments, **options):
        zoofuse.pull(*arguments, **options)
        if next(remaining, None) is not None:
            pull_target(folder_site, "fast")

    publish_two_targets(folder_site)
    monkeypatch.setattr("workflow.client.model_files.pull", pull_and_replace)
    if replacement_count == 1:
        assert seed_of(follow(folder_site, target="exact")) == 1
    else:
        with pytest.raises(zoofuse.WorkflowError, match="another process keeps replacing"):
            follow(folder_site, target="exact")


DAMAGE = {
    "weights overwritten": lambda served: (served / "zoo/a/weights").write_bytes(bytes(4 * WIDTH * WIDTH)),
    "side file deleted": lambda served: (served / TOKENIZER).unlink(),
    "run options edited": lambda served: (served / f"{MODEL}.run.json").write_text("{}"),
    "directory deleted": shutil.rmtree,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_directory_is_repaired_and_never_loaded(folder_site, damage):
    def read_files():
        return {path: path.read_bytes() for path in (served / "zoo/a").iterdir()}

    served = folder_site.folder / "served"
    publish(folder_site, [version(folder_site, 1)])
    with follow(folder_site, load=lambda _: read_files()) as service:
        expected = read_files()
        DAMAGE[damage](served)
        assert (service.refresh(), service.error, read_files()) == (False, None, expected)
    DAMAGE[damage](served)
    make_store_unusable(folder_site)
    with pytest.raises(zoofuse.WorkflowError, match="is damaged"):
        follow(folder_site)


@pytest.mark.parametrize("is_store_usable", [True, False])
@pytest.mark.parametrize("target", [None, "absent"])
def test_a_service_does_not_start_from_another_targets_files(folder_site, target, is_store_usable):
    publish_two_targets(folder_site)
    pull_target(folder_site, "fast")
    if not is_store_usable:
        make_store_unusable(folder_site)
    with pytest.raises(zoofuse.WorkflowError, match="target" if is_store_usable else "damaged"):
        follow(folder_site, target=target)
    assert seed_of(follow(folder_site, target="fast")) == 2


def test_another_targets_files_are_not_loaded_while_the_store_is_unusable(folder_site):
    publish_two_targets(folder_site)
    with follow(folder_site, target="exact") as service:
        pull_target(folder_site, "fast")
        make_store_unusable(folder_site)
        assert (service.refresh(), seed_of(service), "damaged" in str(service.error)) == (False, 1, True)


def test_a_model_that_leaves_only_its_target_keeps_its_files(folder_site):
    site = folder_site
    publish_two_targets(site)
    with follow(site, target="exact") as service:
        publish(site, [entry(site, OTHER, target="exact"), version(site, 2, "fast")])
        assert (service.refresh(), "no longer has it" in str(service.error)) == (False, True)
    assert seed_of(follow(site, target="exact")) == 1


def test_a_service_starts_from_the_old_version_after_an_interrupted_update(folder_site, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    publish(folder_site, [version(folder_site, 1)])
    pull_target(folder_site, "cpu")
    publish(folder_site, [version(folder_site, 2)])
    monkeypatch.setattr("workflow.serving.grounds.Grounds.switch", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pull_target(folder_site, "cpu")
    make_store_unusable(folder_site)
    assert seed_of(follow(folder_site, target="cpu")) == 1


def test_a_record_without_targets_serves_only_a_follower_without_a_target(folder_site):
    publish(folder_site, [version(folder_site, 1)])
    pull_target(folder_site, "cpu")
    record = json.loads((record_path := folder_site.folder / "served/.zoofuse-pull.json").read_text())
    for models in record["zoos"].values():
        del models[MODEL]["versions"]
    record_path.write_text(json.dumps(record))
    make_store_unusable(folder_site)
    assert seed_of(follow(folder_site)) == 1
    with pytest.raises(zoofuse.WorkflowError, match="damaged"):
        follow(folder_site, target="cpu")
