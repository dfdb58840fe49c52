import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from fusions.recipe import Recipe
from tests.workflow.trial.graphs import compare, run_trial, save
from workflow import trial
from workflow.spec.trial import Candidate, Timing, TrialSettings
from workflow.trial.measure import race
from workflow.trial.measure.race import Race, objection, summarise
from workflow.trial.search.evaluate import Measurement, Proposal
from workflow.trial.search.select import select
from workflow.trial.verify.verifier import Finding


class Clock:
    """Stands in for a device whose timings have a known ratio, long tails and, beside a busy process, stalls."""

    now = 0.0

    def __init__(self, seed, speedups, stalls=0.0, seconds=0.001, spread=0.1):
        self.rng, self.speedups, self.stalls = np.random.default_rng(seed), speedups, stalls
        self.seconds, self.spread = np.broadcast_to(seconds, len(speedups)), spread

    def prepare_timing(self, *_):
        pass

    def time_rounds(self, _, case, rounds, limit=math.inf):
        pairs, end = [], Clock.now + limit
        while len(pairs) < rounds and (not pairs or Clock.now < end):
            pair = self.rng.lognormal(0, self.spread, 2) + 3 * (self.rng.random(2) < self.stalls)
            pairs.append((self.seconds[int(case)] * pair / [1, self.speedups[int(case)]]).tolist())
            Clock.now += sum(pairs[-1])
        return pairs


@pytest.fixture
def pretended_time(monkeypatch):
    monkeypatch.setattr(race, "time", SimpleNamespace(monotonic=lambda: Clock.now))


def new_race(clock, settings):
    cases = [SimpleNamespace(name=str(n), shapes={}, request={}) for n in range(len(clock.speedups))]
    return Race(SimpleNamespace(native=clock), None, None, cases, settings)


def wins(seed, speedups, stalls=0.0, min_speedup=1.05, **clock):
    contest = new_race(Clock(seed, speedups, stalls, **clock), TrialSettings(min_speedup=min_speedup))
    contest.heat()
    return objection(contest.finish(), min_speedup) is None


def race_siblings(speedups, seed=0, spread=0.01, seconds=0.3, recipes=None):
    """Variants of one recipe. Returns the selection, and the rounds that each was given."""
    settings, history = TrialSettings(), []
    for n, speedup in enumerate(speedups):
        contest = new_race(Clock([seed, n], [speedup], seconds=seconds, spread=spread), settings)
        proposal = Proposal(Candidate(name=str(n), recipe=recipes[n] if recipes else Recipe()))
        history.append(Measurement(proposal, Finding("right"), contest.heat(), unfinished=contest))
    evaluator = Mock(settings=settings)
    evaluator.finish_race = lambda tried, bar: replace(tried, timings=tried.unfinished.finish(bar), unfinished=None)
    trial._finish_races(history, evaluator)
    return select(history, settings, original_loads=True), [tried.timings[0].rounds for tried in history]


@pytest.mark.usefixtures("pretended_time")
@pytest.mark.parametrize(
    ("speedups", "winner", "rounds"),
    [([1.1, 1.3], "1", [3, 8]), ([1.3, 1.1], "0", [8, 3]), ([1.05, 1.5, 0.8], "1", [3, 8, 3])],
)
def test_only_the_best_of_the_variants_is_raced_to_the_end(speedups, winner, rounds):
    selection, given = race_siblings(speedups)
    assert (selection.status, selection.best.candidate.name, given) == ("optimized", winner, rounds)


@pytest.mark.usefixtures("pretended_time")
@pytest.mark.parametrize(
    ("rival", "speedup", "mix_wins"), [("int8", 3, True), ("int8", 2.5, False), ("fp32", 3, False)]
)
def test_a_mix_wins_a_tie_with_its_own_precision_alone(rival, speedup, mix_wins):
    recipes = [Recipe(precision=rival), Recipe(precision="int8", schemes=(("layer", "rotated"),))]
    winners = [race_siblings([3, speedup], seed, spread=0.03, recipes=recipes)[0].best for seed in range(40)]
    assert sum((winner.candidate.name == "1") == mix_wins for winner in winners) >= 28


@pytest.mark.usefixtures("pretended_time")
def test_a_variant_that_is_a_little_ahead_gets_the_rounds_to_prove_it():
    winners = [race_siblings([2.0, 2.15], seed, spread=0.05, seconds=0.01)[0].best for seed in range(50)]
    assert sum(winner.candidate.name == "1" for winner in winners) >= 45


@pytest.mark.usefixtures("pretended_time")
def test_a_lucky_heat_neither_wins_nor_keeps_a_better_variant_from_winning():
    equals = [race_siblings([1.0, 1.0, 1.0], seed, spread=0.1)[0] for seed in range(100)]
    assert sum(selection.status == "optimized" for selection in equals) <= 1
    unequals = [race_siblings([1.0, 1.5], seed, spread=0.1)[0] for seed in range(100)]
    assert {(selection.status, selection.best.candidate.name) for selection in unequals} == {("optimized", "1")}


@pytest.mark.usefixtures("pretended_time")
@pytest.mark.parametrize("seconds", [0.05, 0.3, 5])
def test_a_slow_model_at_the_edge_of_the_noise_is_not_called_faster(seconds):
    assert sum(wins(seed, [1.02, 1.02], min_speedup=1.0, seconds=seconds) for seed in range(200)) <= 2


@pytest.mark.parametrize("stalls", [0, 0.3])
def test_an_equal_is_not_called_faster(stalls):
    assert sum(wins(seed, [1.0], stalls, min_speedup=1.0) for seed in range(100)) <= 1


@pytest.mark.parametrize("stalls", [0, 0.3])
def test_a_real_gain_is_found(stalls):
    assert all(wins(seed, [1.2, 1.3], stalls) for seed in range(30))


@pytest.mark.usefixtures("pretended_time")
def test_a_sure_loss_at_a_quick_shape_spares_the_rounds_of_a_slow_one():
    contest = new_race(Clock(0, [0.9, 2.0], seconds=[0.1, 5], spread=0.01), TrialSettings())
    timings = contest.heat()
    assert contest.is_over()
    assert [timing.rounds for timing in timings] == [8, 1]
    assert "slower on `0`" in objection(timings, 1.05)


def test_a_gain_at_one_shape_does_not_pay_for_a_loss_at_another():
    assert not any(wins(seed, [3.0, 0.9]) for seed in range(30))


@pytest.mark.parametrize("rounds", [8, 16, 100])
def test_the_interval_holds_the_true_ratio_99_times_in_100(rounds):
    timings = [summarise("", {}, Clock(seed, [1.5]).time_rounds(None, "0", rounds)) for seed in range(1000)]
    assert 980 <= sum(timing.low <= 1.5 <= timing.high for timing in timings) < 1000


@pytest.mark.parametrize(
    ("low", "speedup", "rounds", "why"),
    [(1.03, 1.04, 16, "below min_speedup"), (0.9, 1.3, 16, "within the noise"), (1.2, 1.3, 3, "within the noise")],
)
def test_the_gate_says_why_not(low, speedup, rounds, why):
    timing = Timing(case="", shapes={}, original_ms=1, ms=1, speedup=speedup, low=low, high=2, rounds=rounds)
    assert why in objection([timing], 1.05)
    assert objection([timing], 0) is None


def test_fp16_on_a_cpu_is_published_only_as_a_measured_gain(tmp_path):
    layers = " ".join(f"v{n + 1} = Conv<pads = [1, 1, 1, 1]>(v{n}, w)" for n in range(10))
    text = f"(float[1, 16, 16, 16] v0) => (float[1, 16, 16, 16] v10) {{ {layers} }}"
    verdict = run_trial(
        save(tmp_path / "in/model.onnx", text, w=(16, 16, 3, 3)), precisions=["fp16"], min_speedup=1.05, threads=1
    )
    gains = [entry for entry in verdict.entries if entry.timings and objection(entry.timings, 1.05) is None]
    assert verdict.status == ("optimized" if gains else "original")
    assert verdict.threads == 1


def test_real_sessions_are_told_apart(tmp_path):
    """One does a hundred times the other's work, so no load on the machine can reverse them."""
    steps = " ".join(f"v{n + 1} = MatMul(v{n}, eye)" for n in range(100))
    slow = f"(float[64, 128] v0) => (float[64, 128] v100) {{ {steps} }}"
    quick = "(float[64, 128] v0) => (float[64, 128] v100) { v100 = Identity(v0) }"
    slow, quick = save(tmp_path / "a.onnx", slow, eye=np.eye(128, dtype="f")), save(tmp_path / "b.onnx", quick)
    assert compare(slow, quick).status == "optimized"
    assert compare(quick, slow).status == "original"
