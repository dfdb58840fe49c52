"""Has a checkout of 0.1.0 (620e24a) write the files in `first_release/`.

python -m tests.workflow.records.write_first_release CHECKOUT
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import proxy as faults
from tests import servers
from tests.sites import Site, tiny_model, with_external_weights

OUT = Path(__file__).with_name("first_release")


def write(site, proxy, checkout):
    def zoofuse(command, *arguments):
        line = [sys.executable, "-m", "workflow", command, site.path, *arguments]
        subprocess.run(line, cwd=checkout, env=os.environ | {"PYTHONPATH": checkout})

    graph, weights = with_external_weights(tiny_model(2), "w.bin")
    for key, content in {"weighted/model.onnx": graph, "weighted/w.bin": weights, "broken.onnx": b"<html>"}.items():
        site.source.write(key, content)
    site.source.write("bert/tokenizer.json", b"{}")
    site.add("bert/model.onnx", 1)
    site.add("held.onnx", 3)
    usual = site.config["models"][0]
    models = [usual, usual | {"include": "weighted", "min_speedup": 100}]
    site.configure(models=models, targets={"cpu": {"provider": "cpu", "precisions": ["fp32", "int8"]}})
    zoofuse("run")
    site.add("held.onnx", 4)
    zoofuse("run")
    zoofuse("rollback")
    zoofuse("pull", OUT / "served")
    # A run that cannot publish leaves its note, and a manifest that never became current.
    site.add("late.onnx", 5)
    proxy.on("PUT .*/current.json", faults.answer(403, "AccessDenied"))
    zoofuse("run")


def main(checkout):
    servers.use_test_credentials()
    shutil.rmtree(OUT, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory() as name,
        servers.s3_server(Path(name)) as s3,
        faults.proxy_for(s3.endpoint) as proxy,
    ):
        stores = [{"url": f"s3://models/{prefix}", "endpoint": s3.endpoint} for prefix in ("raw", "optimized")]
        site = Site(Path(name), *stores, proxy.endpoint)
        write(site, proxy, checkout)
        for folder, store in (("raw", site.source), ("optimized", site.zoo.store)):
            for item in store.list():
                (OUT / folder / item.key).parent.mkdir(parents=True, exist_ok=True)
                store.download(item.key, OUT / folder / item.key)


if __name__ == "__main__":
    main(sys.argv[1])
