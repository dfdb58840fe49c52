"""A run's Prometheus metrics, as a file for node_exporter's textfile collector or a Pushgateway."""

from collections import Counter
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from workflow.records.manifest import Manifest
from workflow.records.summary import STATUSES, Summary
from workflow.report.standing import gain, standings
from workflow.report.text import printable


def write_metrics(path: Path, summary: Summary, manifest: Manifest | None) -> None:
    """Replace the file whole, so that a collector never reads half of it."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="zoofuse", registry=registry)

    gauge("run_timestamp_seconds", "When the last run ended.").set_to_current_time()
    gauge("run_duration_seconds", "How long it took.").set(summary.seconds)
    gauge("run_success", "1 if nothing in it failed.").set(not summary.failed)
    jobs, tally = gauge("run_jobs", "Its jobs.", "status"), Counter(job.status for job in summary.jobs)
    for status in STATUSES:
        jobs.labels(status).set(tally[status])

    failed = gauge("model_failed", "1 if the latest attempt at the model failed.", "model", "target")
    held = gauge("model_held", "1 if a rollback holds the model.", "model", "target")
    speedup = gauge("model_speedup_ratio", "The published model's speed over the original's.", "model", "target")
    error = gauge("model_error_ratio", "The published model's relative error.", "model", "target")
    for one in standings(manifest) if manifest else ():
        labels = printable(one.model), printable(one.target)  # The format leaves ESC and the like raw.
        failed.labels(*labels).set(one.status == "failed")
        held.labels(*labels).set(one.held)
        if one.verdict:
            speedup.labels(*labels).set(gain(one.verdict).speedup)
            error.labels(*labels).set(one.verdict.error or 0)

    path.parent.mkdir(parents=True, exist_ok=True)
    write_to_textfile(str(path), registry)
