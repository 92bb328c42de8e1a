"""`/metrics`, for Prometheus."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FIRST_TOKEN_BUCKETS = (0.05, 0.25, 1, 2.5, 10, 30, 120, 600, 1800)
# By the field of the engine's timings.
_TOTALS = {
    "prompt_n": ("prompt_tokens", "Prompt tokens computed."),
    "cache_n": ("reused_tokens", "Prompt tokens reused."),
    "predicted_n": ("output_tokens", "Tokens generated."),
    "reasoning_n": ("reasoning_tokens", "Those of them that were thinking."),
    "draft_n": ("draft_tokens", "Tokens drafted."),
    "draft_n_accepted": ("accepted_draft_tokens", "Those of them that were accepted."),
    "prompt_ms": ("prompt_seconds", "Time spent on prompts."),
    "predicted_ms": ("output_seconds", "Time spent generating."),
}
_PAGER_TOTALS = {
    "hits": ("pager_hits", "Matrices found in the pool."),
    "misses": ("pager_misses", "Matrices that had to be read."),
    "bytes_read": ("pager_read_bytes", "Experts read."),
    "seconds_waited": ("pager_wait_seconds", "Time in which computing waited for a read."),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "tightfit", "registry": self._registry}
        self._requests = Counter("requests", "Requests for tokens.", ("route", "outcome"), **own)
        self._by_model = Counter("model_requests", "The same.", ("model", "outcome"), **own)
        self._tokens = Counter("model_tokens", "Tokens by their kind.", ("model", "kind"), **own)
        self._restores = Counter("restores", "Requests that began from a saved state.", **own)
        self._first_token = Histogram(
            "first_token_seconds", "From arrival.", buckets=_FIRST_TOKEN_BUCKETS, **own
        )
        self._totals = {field: Counter(*described, **own) for field, described in _TOTALS.items()}

    def count(self, request: dict[str, Any]) -> None:
        self._requests.labels(request["route"], request["state"]).inc()
        self._by_model.labels(request["model"], request["state"]).inc()
        for kind in ("prompt", "reused", "output"):
            self._tokens.labels(request["model"], kind).inc(request[f"{kind}_tokens"] or 0)
        self._restores.inc(request["restored"])
        if request["first_token_seconds"] is not None:
            self._first_token.observe(request["first_token_seconds"])
        for field, counter in self._totals.items():
            value = max(request["timings"].get(field, 0), 0)
            counter.inc(value / 1000 if field.endswith("_ms") else value)

    def render(self, status: dict[str, Any]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_FromStatus(status))


@dataclass
class _FromStatus(Collector):
    status: dict[str, Any]

    def collect(self) -> Iterator[Metric]:
        status = self.status
        gauges = [
            ("engine_ready", "Whether an engine is loaded.", status["state"] == "ready"),
            ("requests_waiting", "Requests without a slot yet.", status["waiting"]),
            ("prompt_speed_fallen", "Whether it has collapsed.", status["prompt_speed_fallen"]),
        ]
        if saved := status["conversations"]:
            gauges.append(("conversations", "Conversations saved.", saved["count"]))
            gauges.append(("conversation_bytes", "Their size on disk.", saved["bytes"]))
        yield from (GaugeMetricFamily(f"tightfit_{name}", *rest) for name, *rest in gauges)  # type: ignore[arg-type]
        yield CounterMetricFamily("tightfit_engine_crashes", "Engines lost.", status["restarts"])
        for field, (name, help) in _PAGER_TOTALS.items() if status.get("pager") else ():
            yield CounterMetricFamily(f"tightfit_{name}", help, status["pager"][field])
        yield from _by_model(status["models"])
        if plan := status.get("plan"):
            memory = GaugeMetricFamily(
                "tightfit_planned_bytes", "The plan's memory.", labels=("device", "part")
            )
            devices = [*(each["device"] for each in plan["devices"]), "RAM"]
            for device, tier in zip(devices, [*plan["gpus"], plan["ram"]], strict=True):
                for part, size in tier.items():
                    memory.add_metric((device, part), size)
            yield memory


def _by_model(models: list[dict[str, Any]]) -> Iterator[Metric]:
    ready = GaugeMetricFamily("tightfit_model_ready", "Whether it is loaded.", labels=["model"])
    waiting = GaugeMetricFamily(
        "tightfit_model_waiting", "Requests for its load.", labels=["model"]
    )
    loads = CounterMetricFamily("tightfit_model_loads", "Engines started.", labels=["model"])
    crashes = CounterMetricFamily("tightfit_model_crashes", "Engines lost.", labels=["model"])
    memory = GaugeMetricFamily(
        "tightfit_model_planned_bytes", "Its plan, while it is loaded.", labels=["model", "memory"]
    )
    for model in models:
        name, is_up = model["name"], bool(model["engine"] and model["engine"]["pid"])
        ready.add_metric([name], model["state"] == "ready")
        waiting.add_metric([name], model["waiting"])
        loads.add_metric([name], model["loads"])
        crashes.add_metric([name], model["restarts"])
        plan = model["plan"] if is_up else {"ram": {}, "gpus": []}
        for kind, tiers in (("RAM", [plan["ram"]]), ("VRAM", plan["gpus"])):
            used = (size for tier in tiers for part, size in tier.items() if part != "capacity")
            memory.add_metric([name, kind], sum(used))
    yield from (ready, waiting, loads, crashes, memory)
