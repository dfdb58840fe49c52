"""What each stage of a job asks of a node."""

import statistics
from dataclasses import dataclass
from typing import Any

from workflow.spec.job import Job

Node = dict[str, float]
"""A node's resources, by Ray's names for them."""

BASE_MEMORY = 512 * 2**20
MEMORY_PER_BYTE = {"build": 2, "judge": 6, "upload": 0}
"""A race holds the original and several candidates at once."""
ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class Demand:
    cpus: int
    gpus: int = 0
    accelerator: str | None = None
    memory: int = 0

    def fits(self, node: Node) -> bool:
        return (
            node.get("CPU", 0) >= self.cpus
            and node.get("GPU", 0) >= self.gpus
            and node.get("memory", 0) >= self.memory
            and (self.accelerator is None or ACCELERATOR + self.accelerator in node)
        )

    def times_in(self, node: Node) -> int:
        needs = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory}
        return min(int(node[name] // need) for name, need in needs.items() if need) if self.fits(node) else 0

    def options(self) -> dict[str, Any]:
        return {
            "num_cpus": self.cpus,
            "num_gpus": self.gpus,
            "accelerator_type": self.accelerator,
            "memory": self.memory or None,
        }

    def __str__(self) -> str:
        return (
            f"a GPU{f' of type {self.accelerator}' if self.accelerator else ''}" if self.gpus else f"{self.cpus} CPUs"
        )


def demand(stage: str, job: Job, nodes: list[Node], all_memory: bool = False) -> Demand:
    """Sized to the nodes that there are. With none to go by, it is the least that tells an autoscaler what to add."""
    on_gpu = stage == "judge" and job.needs_gpu
    least = Demand(0, 1, job.accelerator) if on_gpu else Demand((stage == "judge" and job.trial.threads) or 1)
    able = [node for node in nodes if least.fits(node)]
    if not able:
        return least
    if on_gpu:
        cpus = min(map(cpus_per_gpu, able))
    elif stage == "judge" and not job.trial.threads:
        # A whole node of the usual size, so that nothing else disturbs the timing.
        cpus = int(statistics.median_high(node["CPU"] for node in [n for n in able if "GPU" not in n] or able))
    else:
        cpus = least.cpus
    most = int(max(node.get("memory", 0) for node in able if node.get("CPU", 0) >= cpus))
    # Steps of a power of two, since Ray keeps a queue and a worker lease for each distinct demand.
    needed = BASE_MEMORY << (MEMORY_PER_BYTE[stage] * job.size // BASE_MEMORY).bit_length()
    return Demand(cpus, least.gpus, least.accelerator, most if all_memory else min(needed, most))


def cpus_per_gpu(node: Node) -> int:
    """The cores that feed a GPU and run the reference model. The other half of the node's go on building."""
    return min(int(node.get("CPU", 0) // (2 * node["GPU"])), 8)


def describe(nodes: list[Node]) -> str:
    gpus = sum(node.get("GPU", 0) for node in nodes)
    kinds = sorted({name.removeprefix(ACCELERATOR) for node in nodes for name in node if name.startswith(ACCELERATOR)})
    cpus = max((node.get("CPU", 0) for node in nodes), default=0)
    return (f"{gpus:g} GPUs ({', '.join(kinds) or 'of no known type'})" if gpus else "no GPU") + (
        f", and at most {cpus:g} CPUs on one node"
    )
