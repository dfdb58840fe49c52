"""Publishes made-up results, for the tests of what reads the publish store."""

import hashlib
from datetime import UTC, datetime

from workflow.records import verdict as records
from workflow.records.manifest import ArtifactFile, Entry, Failure, Source, SourceFile
from workflow.zoo.pointer import commit


def optimized(speedup=2.0, **fields):
    timing = records.Timing(
        case="sample",
        shapes={"x": (1, 16)},
        original_ms=8.0,
        ms=8.0 / speedup,
        speedup=speedup,
        low=speedup * 0.9,
        high=speedup * 1.1,
        rounds=12,
    )
    operators = records.Report(operators_before={"Erf": 6, "MatMul": 12}, operators_after={"Gelu": 6, "MatMul": 12})
    defaults = {
        "status": "optimized",
        "reason": "right and faster",
        "winner": records.Candidate(name="fp16", recipe=records.Recipe(precision="fp16"), report=operators),
        "run": records.RunOptions(provider="CPUExecutionProvider"),
        "counts": {"gelu": 6, "rotary": 0},
        "declined": [
            records.Declined(fusion="attention", at=f"softmax_{layer}", reason="its mask is not understood")
            for layer in range(5)
        ],
        "culprits": [
            records.Culprit(candidate="fp16", action="restored", fusion="fp16", id="mlp_3", reason="overflow")
        ],
        "inputs": "generated",
        "versions": {"onnxruntime": "1.20.1"},
        "error": 2e-3,
        "speedup": speedup,
        "timings": [timing],
        "entries": [
            records.Attempt(name="fp16", outcome="won", speedup=speedup),
            records.Attempt(name="int8", outcome="wrong", reason="y is too far off", error=0.4, tolerance=0.1),
        ],
    }
    return records.Verdict(**defaults | fields)


def _result(model, version, target):
    source = Source(url="s3://models", graph=SourceFile(path=model, version=str(version)))
    planned = datetime.fromtimestamp(version, UTC)
    return {"model": model, "target": target, "source": source, "settings": "", "libraries": {}, "planned": planned}


def entry(site, model, content=b"graph", weights=None, side_files=None, verdict=None, version=1, target="cpu"):
    """`weights` and `side_files` map paths to contents. With no site, nothing is uploaded."""

    def upload(files):
        for path, data in files.items():
            digest = hashlib.sha256(data).hexdigest()
            if site:
                site.zoo.store.write(f"artifacts/{digest}/file", data)
            yield ArtifactFile(path=path, key=f"artifacts/{digest}/file", sha256=digest, size=len(data))

    return Entry(
        **_result(model, version, target),
        files=tuple(upload({model: content} | (weights or {}))),
        side_files=tuple(upload(side_files or {})),
        verdict=verdict or optimized(),
    )


def failure(model, reason):
    return Failure(**_result(model, 2, "cpu"), reason=reason, lasting=True)


def publish(site, entries, failures=(), held=()):
    return commit(site.zoo, lambda current: current.holding(entries, failures, held), "run")
