"""A user's set-up in small: a source store, a publish store and a config."""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import yaml
from click.testing import CliRunner

from workflow import job as stages
from workflow.cli import cli
from workflow.originals import read_declared_ports
from workflow.planning.plan import make_plan
from workflow.records.manifest import Failure
from workflow.spec.config import load_config
from workflow.spec.config_sections import StoreConfig
from workflow.spec.trial import RunOptions, Verdict
from workflow.store import open_store
from workflow.zoo import Zoo
from workflow.zoo.publish import publish

WIDTH = 16
NOT_TRIED = Verdict(status="original", reason="not tried", run=RunOptions(provider="CPUExecutionProvider"))


def tiny_model(seed=0, last="Identity", width=WIDTH):
    """A projection and a GELU, whose weights follow from the seed."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        tiny (float[batch, {width}] x) => (float[batch, {width}] y)
        <float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}> {{
            h = MatMul(x, w)
            scaled = Div(h, root)
            gate = Erf(scaled)
            shifted = Add(gate, one)
            product = Mul(h, shifted)
            gelu = Mul(product, half)
            y = {last}(gelu)
        }}""")
    weights = np.random.default_rng(seed).normal(size=(width, width)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def with_renamed_output(model):
    model.graph.output[0].name = model.graph.node[-1].output[0] = "renamed"
    return model


def with_external_weights(model, location):
    """Returns the bytes of the graph and of the weight file that it names."""
    tensor = model.graph.initializer[-1]
    weights = tensor.raw_data
    onnx.external_data_helper.set_external_data(tensor, location, 0, len(weights))
    tensor.ClearField("raw_data")
    return model.SerializeToString(), weights


def output_of(model):
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    width = session.get_inputs()[0].shape[1]
    return session.run(None, {"x": np.linspace(-1, 1, 3 * width, dtype=np.float32).reshape(3, width)})[0]


def copy_untried(progress, folder):
    """A job in one stage, for tests of what is published rather than of how it is optimized."""
    job = stages.fetch(progress.job, folder)
    if isinstance(job, Failure):
        return job
    takes, gives = read_declared_ports(folder / stages.SOURCE / job.source.graph.path)
    verdict = NOT_TRIED.model_copy(update={"takes": takes, "gives": gives})
    return stages.upload(replace(progress, job=job, verdict=verdict), folder)


class InProcess:
    """Takes the place of Ray where it is not what is tested. `done` has the stage and the model of every step."""

    def __init__(self, *steps):
        self.steps, self.done = steps, []

    def connect(self, _):
        return nullcontext(self)

    def run(self, jobs, deadline, watch):
        for job in jobs:
            step, parcel = stages.Progress(job, deadline), {}
            for stage in self.steps:
                if isinstance(step, stages.Progress):
                    self.done.append((stage.__name__, job.model))
                    step, parcel = stages.perform(stage, step, parcel)
            yield step


class Site:
    """`source` and `zoo` reach the stores directly. With an endpoint, the config reaches them through it."""

    def __init__(self, folder, source, published, endpoint=None, **config):
        self.folder, self.path = folder, folder / "config.yaml"
        self.source, self.zoo = open_store(StoreConfig(**source).location), Zoo.at(StoreConfig(**published).location)
        through = {"endpoint": endpoint} if endpoint else {}
        stores = {"zoo": source | through, "out": published | through}
        self.config = {"stores": stores, "publish": {"store": "out"}}
        self.configure(models=[{"store": "zoo", "min_speedup": 0, "time_budget": 0.1}], **config)

    def configure(self, **keys):
        self.config |= keys
        self.path.write_text(yaml.safe_dump(self.config))

    def configure_stores(self, **keys):
        self.configure(stores={name: store | keys for name, store in self.config["stores"].items()})

    def add(self, name, seed, **options):
        self.source.write(name, tiny_model(seed, **options).SerializeToString())

    def command(self, name, *arguments):
        """In this process, which is quick, and shares its connection to Ray."""
        return CliRunner().invoke(cli, [name, str(self.path), *arguments], catch_exceptions=False)

    def spawn(self, *arguments, prefix=(), **options):
        command = [*prefix, sys.executable, "-m", "workflow", "run", self.path, "--json", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)

    def run(self, *arguments, exit_code=0):
        result = self.command("run", "--json", *arguments)
        assert result.exit_code == exit_code, result.output
        # This process stays connected to Ray, which may print news of a lost node at any time.
        return jobs_of(re.search(r"^{.*^}", result.stdout, re.MULTILINE | re.DOTALL)[0])

    def plan(self, **options):
        config = load_config(self.path)
        return make_plan(config, Zoo.at(config.published), **options)

    def upload(self, plan, verdict=NOT_TRIED):
        """Skip the trials, and upload each planned graph as it is."""
        results = []
        for job in plan.jobs:
            parcel = {f"{stages.SOURCE}/{file.path}": self.source.read(file.path)[0] for file in job.source.files}
            results.append(stages.perform(stages.upload, stages.Progress(job, verdict=verdict), parcel)[0])
        return results

    def configured_zoo(self):
        return Zoo.at(load_config(self.path).published)

    def commit(self, plan, results):
        return publish(self.configured_zoo(), plan, [*plan.finished, *results])[0]

    def publish_originals(self, **options):
        plan = self.plan(**options)
        return self.commit(plan, self.upload(plan))

    def pulled(self, *arguments):
        """Pull, and return the host's files by their paths in the source."""
        result = self.command("pull", str(self.folder / "served"), *arguments)
        assert result.exit_code == 0, result.output
        root = self.folder / "served/zoo"
        files = (path for path in root.rglob("*") if path.is_file() and not path.name.endswith(".run.json"))
        return {str(path.relative_to(root)): path.read_bytes() for path in files}

    def stored(self, folder=""):
        return {item.key for item in self.zoo.store.list(folder) if not item.key.startswith(".")}

    def assert_serves(self, seeds):
        """As a consumer with only an S3 client: just these models are published, whole and right."""
        read = self.zoo.store.read
        pointer = json.loads(read("current.json")[0])
        entries = json.loads(read(f"manifests/{pointer['manifest']}.json")[0])["entries"]
        assert sorted(entry["model"] for entry in entries) == sorted(f"zoo/{name}" for name in seeds)
        for entry in entries:
            with tempfile.TemporaryDirectory() as folder:
                for file in entry["files"] + entry["side_files"]:
                    content = read(file["key"])[0]
                    assert (hashlib.sha256(content).hexdigest(), len(content)) == (file["sha256"], file["size"])
                    Path(folder, file["path"]).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, file["path"]).write_bytes(content)
                expected = output_of(tiny_model(seeds[entry["model"].removeprefix("zoo/")]).SerializeToString())
                np.testing.assert_allclose(output_of(Path(folder, entry["model"])), expected, atol=1e-5)


def jobs_of(output):
    """The jobs in the output of `run --json`, by their model's path."""
    return {job["model"].removeprefix("zoo/"): job for job in json.loads(output)["jobs"]}


def statuses(jobs):
    return {name: job["status"] for name, job in jobs.items()}
