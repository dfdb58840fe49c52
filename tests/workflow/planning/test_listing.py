from workflow.planning.listing import CROWD, Listing
from workflow.store import Item, Location, Survey


def listing(*keys, size=1):
    return Listing(Survey(Location("s3://models"), [Item(key, "v1", size) for key in keys]), "s3://models")


def paths(files):
    return [file.path for file in files]


def test_samples_are_those_beside_the_graph():
    taken = ["a/ONE.NPZ", "a/one.npz", "a/test_data_set_0/input_0.pb"]
    found = listing("a/model.onnx", *taken, "two.npz", "a/deeper/three.npz", "a/test_data_set_0/..")
    assert paths(found.source("a/model.onnx").samples) == taken


def test_in_a_crowded_folder_a_sample_belongs_to_its_namesake():
    names = [f"m{index}" for index in range(CROWD + 1)]
    found = listing(*(name + suffix for name in names for suffix in (".onnx", "_short.npz")), "all.npz")
    assert paths(found.source("m1.onnx").samples) == ["all.npz", "m1_short.npz"]


def test_weights_count_toward_the_size_before_they_are_known():
    found = listing("a.onnx", "a.onnx.data", "a_big.onnx", "a_big.onnx_data", "a_big.onnx_data_1", "b/c.onnx", "b/w")
    assert [found.likely_weight_bytes(graph) for graph in ("a.onnx", "a_big.onnx", "b/c.onnx")] == [1, 2, 1]
