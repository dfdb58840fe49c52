import json
import os
import re
import subprocess
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from pydantic import ByteSize, TypeAdapter

from workflow import __version__
from workflow.spec.config import load_config

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
KUBERNETES = ROOT / "deploy/kubernetes"
JOB = yaml.safe_load((KUBERNETES / "rayjob.yaml").read_text())["spec"]
CLUSTER = JOB["rayClusterSpec"]
GROUPS = [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]


@pytest.mark.parametrize("folder", ["compose", "kubernetes"])
def test_the_configs_load_and_join_their_cluster(folder, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT", "http://127.0.0.1:8333")
    assert load_config(ROOT / "deploy" / folder / "zoofuse.yaml").cluster.address == "auto"


def test_the_rayjob_names_the_versions_that_are_built():
    assert f"ray=={CLUSTER['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    tags = re.findall(r"zoofuse:([\d.]+)-", (KUBERNETES / "rayjob.yaml").read_text())
    assert set(tags) == {__version__}


def test_a_group_can_scale_from_zero_for_every_target():
    groups = [group for group in CLUSTER["workerGroupSpecs"] if group["minReplicas"] == 0]
    for target in load_config(KUBERNETES / "zoofuse.yaml").targets.values():
        if target.accelerator:
            assert any(f"accelerator_type:{target.accelerator}" in str(group["rayStartParams"]) for group in groups)
        else:
            cores = [group["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"] for group in groups]
            assert target.threads <= min(cores)


def test_every_pod_can_pull_its_image_and_is_confined():
    for pod in (template["spec"] for template in (JOB["submitterPodTemplate"], *(one["template"] for one in GROUPS))):
        assert pod["imagePullSecrets"] == [{"name": "zoofuse-registry"}]
        assert pod["securityContext"]["runAsNonRoot"]
        assert [one["securityContext"]["allowPrivilegeEscalation"] for one in pod["containers"]] == [False]


def test_tasks_and_the_object_store_fit_a_pods_memory():
    for group in GROUPS:
        limit = group["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]
        offered = sum(int(group["rayStartParams"][part]) for part in ("memory", "object-store-memory"))
        assert offered < TypeAdapter(ByteSize).validate_python(f"{limit}B")


def test_the_gpu_image_finds_the_driver_on_gke():
    gpu_stage = (ROOT / "deploy/Dockerfile").read_text().partition(" AS gpu")[2].partition("FROM")[0]
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in gpu_stage


FAKE_KUBECTL = """#!/bin/sh
case "$*" in
  get*) [ "$OLD_STATUS" != unreachable ] || exit 1 ;;
  *) echo "$1" >> verbs; exit ;;
esac
case "$*" in
  *creationTimestamp*) printf %s "$CREATED" ;;
  *metadata.name*) [ "$NEW_STATUS" = deleted ] || printf zoofuse ;;
  *jobDeploymentStatus*)
    if [ ! -s verbs ]; then printf %s "$OLD_STATUS"; elif [ -e slept ]; then printf %s "$NEW_STATUS"; fi ;;
esac
"""


@pytest.mark.parametrize(
    ("old_status", "age_hours", "new_status", "is_replaced", "exit_code"),
    [
        ("", None, "Complete", True, 0),
        ("Complete", 1, "Complete", True, 0),
        ("Failed", 1, "Complete", True, 0),
        ("ValidationFailed", 1, "Complete", True, 0),
        ("Suspended", 24, "Complete", True, 0),
        ("", 24, "Complete", True, 0),
        ("Running", 19, "", False, 0),
        ("", 0, "", False, 0),
        ("unreachable", 1, "", False, 1),
        ("Complete", 24, "Failed", True, 1),
        ("Complete", 24, "ValidationFailed", True, 1),
        ("Complete", 24, "deleted", True, 1),
    ],
)
def test_the_schedule_replaces_only_a_rayjob_that_has_ended_or_is_stuck(
    tmp_path, old_status, age_hours, new_status, is_replaced, exit_code
):
    for name, text in {"kubectl": FAKE_KUBECTL, "sleep": "#!/bin/sh\ntouch slept\n", "verbs": ""}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    created = "" if age_hours is None else f"{datetime.now(UTC) - timedelta(hours=age_hours):%Y-%m-%dT%H:%M:%SZ}"
    variables = {"OLD_STATUS": old_status, "NEW_STATUS": new_status, "CREATED": created}
    schedule = next(yaml.safe_load_all((KUBERNETES / "schedule.yaml").read_text()))
    (container,) = schedule["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    command = [*container["command"], *container["args"]]
    process = subprocess.run(command, env=variables | {"PATH": f"{tmp_path}:{os.defpath}"}, cwd=tmp_path, timeout=60)
    assert (tmp_path / "verbs").read_text().split() == (["delete", "create"] if is_replaced else [])
    assert process.returncode == exit_code


def test_the_image_and_the_package_require_the_projects_python():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{version}." in (ROOT / "deploy/Dockerfile").read_text()
    assert PROJECT["requires-python"] == f"=={version}.*"


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_a_gpu_machine_gets_exactly_one_onnxruntime_wheel(machine):
    requirements = map(Requirement, [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["cuda"]])
    platform = {"sys_platform": "linux", "platform_machine": machine}
    names = {item.name for item in requirements if not item.marker or item.marker.evaluate(platform)}
    assert {name for name in names if name.startswith("onnxruntime")} == {"onnxruntime-gpu"}


@pytest.mark.parametrize(
    ("policy", "needed"),
    [
        ("consumer", {"s3:ListBucket", "kms:Decrypt"}),
        ("worker", {"kms:Decrypt", "kms:GenerateDataKey", "s3:ListBucketVersions", "s3:DeleteObjectVersion"}),
    ],
)
def test_the_policies_allow_for_kms_versions_and_missing_keys(policy, needed):
    actions = [one["Action"] for one in json.loads((ROOT / f"deploy/s3/{policy}-policy.json").read_text())["Statement"]]
    assert needed <= {action for one in actions for action in ([one] if isinstance(one, str) else one)}
