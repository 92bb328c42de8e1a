"""Simulated machines for the tuner's search, since no GPU is at hand."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tightfit.plan.turn import MIXES
from tightfit.tune.results import TrialResults
from tightfit.tune.search import search
from tightfit.tune.trial import Axis, Point, Rung, Space, TrialOutcome
from tightfit.units import MiB

LAYERS, ALL = 40, 41
CONTEXT = 65_536
THREADS = Axis("threads", [[{"threads": 6}, {"threads": 4}], [{"threads": 12}]])
DRAFTS = Axis("speculation", [[{"drafts": 0}], [{"drafts": 1}], [{"drafts": 3}, {"drafts": 4}]])


@dataclass
class Rig:
    """Sizes are MiB. The defaults follow the Quadro P2000's owner's table."""

    fixed: int = 1400
    dense_layer: int = 24
    expert_layer: int = 240
    cliff: int = 4555  # between --n-cpu-moe 31 and 30
    deep_cliff: int | None = None
    crash: int = 6000  # before --n-cpu-moe 24
    capacity: int = 4164  # as the plan sees it
    overflow: str = "spills"  # or "crashes", or "flattens": only the used VRAM shows it
    decode_by_gpu_layers: tuple = ((0, 12, 16, ALL), (10.2, 12.78, 14.3, 18.28))
    # Of the layers with experts on the GPU. Four are the owner's choice, and eight no faster.
    decode_by_experts: tuple = ((0, 4, 8, 40), (0.96, 1, 18.06 / 18.28, 18.06 / 18.28))
    prefill_by_experts: tuple = ((0, 4, 8, 40), (180, 189.95, 200.29, 200.29))
    by_threads: dict = field(default_factory=lambda: {4: 0.7, 6: 0.9, 8: 1, 12: 0.9})
    by_drafts: dict = field(default_factory=lambda: {0: 1})
    drafts: int = 0
    start: tuple = (12, 34)
    noise: float = 0.03
    first_trial: float = 1  # its share of the usual speed

    def expert_layers(self, candidate):
        # -ngl takes layers from the last, and --n-cpu-moe keeps experts back from the first.
        return max(min(candidate["ngl"], LAYERS - candidate["moe"]), 0)

    def vram(self, candidate):
        dense = self.dense_layer * candidate["ngl"]
        return self.fixed + dense + self.expert_layer * self.expert_layers(candidate)

    def spills(self, candidate):
        return self.vram(candidate) > (self.deep_cliff or self.cliff)

    def speeds(self, candidate):
        experts = self.expert_layers(candidate)
        decode = np.interp(candidate["ngl"], *self.decode_by_gpu_layers)
        decode *= np.interp(experts, *self.decode_by_experts)
        decode *= self.by_threads[candidate["threads"]] * self.by_drafts[candidate["drafts"]]
        return float(np.interp(experts, *self.prefill_by_experts)), float(decode)

    def turn(self, candidate, mix="chat"):
        return MIXES[mix].seconds(TrialOutcome(*self.speeds(candidate)))

    def rung(self, ngl, moe):
        change = {"ngl": ngl, "moe": moe, "threads": 8, "drafts": self.drafts}
        # The plan's estimate knows of no plateau: to it each layer of experts gains 1.3%.
        estimate = 0.987 ** self.expert_layers(change) / np.interp(ngl, *self.decode_by_gpu_layers)
        return Rung(change, self.vram(change) * MiB, estimate)

    def space(self):
        ladder = [self.rung(ngl, LAYERS) for ngl in range(ALL)]
        ladder += [self.rung(ALL, moe) for moe in range(LAYERS, -1, -1)]
        ladder = [rung for rung in ladder if rung.vram <= 1.25 * self.capacity * MiB]
        axes = [DRAFTS, THREADS] if len(self.by_drafts) > 1 else [THREADS]
        return Space(self.rung(*self.start), ladder, self.capacity * MiB, axes)

    def best_turn(self, mix="chat"):
        return min(
            self.turn({**rung.change, "threads": threads, "drafts": drafts}, mix)
            for rung in self.space().ladder
            if not self.spills(rung.change)
            for threads in self.by_threads
            for drafts in self.by_drafts
        )

    def trial_function(self, seed) -> Callable:
        chance, shares = random.Random(seed), iter([self.first_trial])

        def noisy(value):
            return value * chance.gauss(1, self.noise)

        def trial(candidate, deep):
            vram, (prefill, decode) = self.vram(candidate), self.speeds(candidate)
            cliff = (deep and self.deep_cliff) or self.cliff
            if vram > self.crash or (vram > cliff and self.overflow == "crashes"):
                return TrialOutcome(failure="it exited without a message")
            if vram > self.cliff and self.overflow == "spills":
                prefill, decode = prefill / 10, decode * 0.58
            curve = tuple(
                Point(depth, noisy(prefill) / (1 + depth / 60_000) / (10 if spilled else 1))
                for depth in range(0, CONTEXT, 2048)
                for spilled in [
                    deep and vram > cliff >= (self.deep_cliff or 1e9) and depth > 40_000
                ]
            )
            parts = [noisy(1) for _ in range(3)]
            share = next(shares, 1)
            return TrialOutcome(
                noisy(prefill) * share,
                noisy(decode) * share,
                spread=float(np.std(parts, ddof=1)),
                vram_used=min(vram, self.cliff) * MiB if self.overflow == "flattens" else None,
                depth=CONTEXT * deep,
                curve=curve if deep else (),
            )

        return trial

    def tune(self, seed=0, most_trials=16, mix="chat"):
        results = TrialResults(
            MIXES[mix], self.trial_function(seed), lambda: most_trials - len(results.trials)
        )
        return search(self.space(), results), results


def cliff_elsewhere(seed):
    """From a card that holds only some dense layers to one of 12 GB, with a plan 20% off."""
    chance = random.Random(seed)
    cliff = chance.randrange(1700, 12_000)
    gain = chance.uniform(1, 1.6)
    return Rig(
        fixed=900,
        dense_layer=36,
        cliff=cliff,
        crash=int(cliff * chance.uniform(1.02, 1.4)),
        capacity=int(cliff * chance.uniform(0.85, 1.2)),
        overflow=chance.choice(["spills", "crashes"]),
        decode_by_experts=((0, 40), (1, gain)),
        prefill_by_experts=((0, 40), (180, 180 * gain)),
        start=(12, LAYERS),
    )


def cliff_at_depth(seed):
    rig = cliff_elsewhere(seed)
    rig.cliff, rig.crash, rig.capacity = rig.cliff + 1000, rig.crash + 1400, rig.capacity + 1000
    rig.deep_cliff = rig.cliff - random.Random(-seed).randrange(100, 500)
    return rig


def slower_drafts(seed):
    """Reports show drafts costing from 40% to 60%. These cost from 20%."""
    rig, cost = cliff_elsewhere(seed), random.Random(-seed).uniform(0.4, 0.8)
    rig.drafts, rig.by_drafts = 2, {count: cost ** (count / 2) for count in range(5)}
    return rig


@dataclass
class Restless:
    """A machine without a GPU, whose speed wanders from launch to launch, as a shared one's does.

    A trial's own parts show little of that. Of its six changes, the first has `gain` and the others
    do nothing.
    """

    noise: float
    gain: float = 1

    def speed(self, candidate):
        return self.gain if "knob 0" in candidate else 1

    def tune(self, seed, most_trials=24):
        chance = random.Random(seed)
        level = chance.gauss(0, self.noise)

        def trial(candidate, deep):
            nonlocal level
            level = 0.5 * level + chance.gauss(0, self.noise * 0.75**0.5)
            speed = self.speed(candidate) * math.exp(level)
            return TrialOutcome(
                100 * speed, 10 * speed, spread=self.noise / 3, depth=CONTEXT * deep
            )

        axes = [Axis(f"knob {number}", [[{f"knob {number}": 1}]]) for number in range(6)]
        results = TrialResults(MIXES["chat"], trial, lambda: most_trials - len(results.trials))
        return search(Space(Rung({}, 0, 1), axes=axes), results), results
