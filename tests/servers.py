"""Real servers on loopback, for the tests and the benchmarks."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from workflow.cluster import connection
from workflow.scratch import scratch

ACCESS_KEY, SECRET_KEY = "zoofuse-test-access", "zoofuse-test-secret"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
BUCKET, PUBLIC_BUCKET = "models", "public"


def use_test_credentials():
    """Nothing of the developer's own AWS or Ray set-up may reach a test."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT, AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    # Ray reads this at its import, which any test may cause. Without it, a cluster leaves loopback.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def free_port():
    """A port below the ephemeral range. SeaweedFS also takes each of its ports plus 10,000."""
    while True:
        port = random.SystemRandom().randrange(20000, 22700)
        try:
            with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.1", port + 10000)):
                return port
        except OSError:
            continue


def find_weed():
    return shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix) / "seaweedfs" / "bin")


@dataclass
class S3:
    endpoint: str
    kind: str

    @cached_property
    def client(self):
        return boto3.client("s3", endpoint_url=self.endpoint, config=Config(retries={"total_max_attempts": 1}))

    def new_store(self):
        """An empty store, as a config gives it."""
        return {"url": f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}", "endpoint": self.endpoint}


def _seaweed_command(weed, folder, port):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    anyone = {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.port": free_port(),
        "master.volumeSizeLimitMB": 1024,
        "volume.port": free_port(),
        "volume.max": 100,
        "filer.port": free_port(),
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.port": port,
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
        "s3.iam": "false",
    }
    return [weed, "server", *(f"-{name}={value}" for name, value in options.items())]


@contextmanager
def s3_server(folder):
    """SeaweedFS where it is installed, and moto's server otherwise."""
    weed, port = find_weed(), free_port()
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = S3(f"http://127.0.0.1:{port}", "seaweedfs" if weed else "moto")
    with ExitStack() as stack:
        log = stack.enter_context((folder / "server.log").open("w"))
        command = _seaweed_command(weed, folder, port) if weed else moto
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(process.kill)
        deadline = time.monotonic() + 120
        while not _accepts_writes(server.client):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the S3 server did not start:\n{(folder / 'server.log').read_text()[-2000:]}")
            time.sleep(0.2)
        yield server


def _accepts_writes(client):
    try:
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
    except BotoCoreError, ClientError:
        return False
    return True


@contextmanager
def ray_cluster(**head):
    """A cluster that takes more nodes, on loopback, and out of the way of any other Ray on this machine."""
    # A head that ray.init did not start reports to Ray's makers that it is not reporting. That goes to a port of ours.
    with socket.socket() as nowhere, scratch(Path("/tmp")) as folder:
        nowhere.bind(("127.0.0.1", 0))
        os.environ.update(connection.ALWAYS | connection.LOCAL)
        os.environ.setdefault("RAY_AUTH_TOKEN", uuid.uuid4().hex)
        from ray.cluster_utils import Cluster

        (folder / "scratch").mkdir()
        environment = {
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{nowhere.getsockname()[1]}",
            "RAY_TMPDIR": str(folder),
            "TMPDIR": str(folder / "scratch"),
        }

        class PrivateCluster(Cluster):
            scratch_folder = folder / "scratch"

            def add_node(self, **options):
                with connection.private_home(folder), patch.dict(os.environ, environment):
                    return super().add_node(node_ip_address="127.0.0.1", dashboard_agent_listen_port=0, **options)

        cluster = PrivateCluster()
        try:
            quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
            cluster.add_node(_system_config=quick, **({"include_dashboard": False} | head))
            yield cluster
        finally:
            with patch.dict(os.environ, environment):
                cluster.shutdown()
