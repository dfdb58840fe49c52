import pytest

from tests.servers import free_port, ray_cluster


@pytest.fixture(scope="package")
def cluster():
    """One node of two CPUs, with this process as a driver. A test that adds nodes removes them."""
    dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": free_port()}
    with ray_cluster(num_cpus=2, ray_client_server_port=(client_port := free_port()), **dashboard) as up:
        import ray

        up.client_port = client_port
        ray.init(up.address, log_to_driver=False, _node_ip_address="127.0.0.1")
        yield up
        ray.shutdown()


@pytest.fixture
def site(site, cluster):
    site.configure(cluster={"address": cluster.address, "wait": 1}, targets={"cpu": {"provider": "cpu", "threads": 1}})
    return site
