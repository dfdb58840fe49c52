"""Sums up the races. A result that fails or is wrong counts as 1.0, since its user would keep the original."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from benchmarks.race.peers import PEERS

ORIGINAL, OURS, PUBLISHED, TENSORRT = "original", "zoofuse", "zoofuse as published", "tensorrt"
ORIGINAL_CALLED, CALLED = "session.run", "open_model"
"""The original and ours as users call them, with the copies to and from the GPU."""
ALL_PEERS = (*PEERS, TENSORRT)

Row = dict[str, Any]
"""One contestant in one race: `failed` with the reason, or `speedup`, `error`, `right` and its times."""


def gain(row: Row) -> float:
    return row["speedup"] if row.get("right") else 1.0


def best_peer(rows: dict[str, Row]) -> tuple[str, float]:
    gains = {ORIGINAL: 1.0} | {name: gain(row) for name, row in rows.items() if name in ALL_PEERS}
    return max(gains.items(), key=lambda item: item[1])


@dataclass(frozen=True)
class Score:
    races: dict[str, dict[str, Row]]
    """By `<model>/<size>`, then by contestant."""
    traffic: dict[str, Row]
    """By model."""

    @classmethod
    def of(cls, results: dict[str, dict[str, Any]]) -> "Score":
        races = {f"{model}/{size}": rows for model in results for size, rows in results[model]["sizes"].items()}
        return cls(races, {model: result["traffic"] for model, result in results.items() if "traffic" in result})

    def entered(self, contestant: str) -> dict[str, Row]:
        return {race: rows[contestant] for race, rows in self.races.items() if contestant in rows}

    def mean(self, contestant: str) -> float:
        return geometric_mean(map(gain, self.entered(contestant).values()))

    def faults(self, contestant: str) -> list[str]:
        """The races in which it failed or was wrong."""
        return [race for race, row in self.entered(contestant).items() if not row.get("right")]

    def mean_of_best_peers(self) -> float:
        return geometric_mean(best_peer(rows)[1] for rows in self.races.values())

    def smallest_lead(self) -> tuple[float, str]:
        """Ours over the best peer, with the same options, in the race where that is least."""
        return min((gain(rows[OURS]) / best_peer(rows)[1], race) for race, rows in self.races.items())

    def mean_on_traffic(self) -> float:
        return geometric_mean(map(gain, self.traffic.values()))

    def slowest_request(self) -> tuple[float, str] | None:
        timed = [(row["slowest_ms"], model) for model, row in self.traffic.items() if "slowest_ms" in row]
        return max(timed, default=None)

    def our_faults(self) -> list[str]:
        """The races in which ours failed or was wrong, whichever way it was run."""
        races = {race for contestant in (OURS, PUBLISHED, CALLED) for race in self.faults(contestant)}
        return sorted(races | {f"{model}/traffic" for model, row in self.traffic.items() if not row.get("right")})
