"""See that an engine which has just started really uses its draft model and its LoRAs."""

import httpx2

from tightfit.engine.flags import flags_carry_scales
from tightfit.engine.process import STILL_SECONDS_AT_START, Engine
from tightfit.errors import EngineError
from tightfit.settings import Settings

_GAVE_UP_DRAFTS = "failed to initialize speculative decoding"


def check_drafting(engine: Engine, settings: Settings) -> None:
    """Raise EngineError if the engine has dropped the user's draft, which it only logs."""
    lines = [line for line in engine.log if _GAVE_UP_DRAFTS in line]
    if settings.draft_model and lines:
        raise EngineError(
            f"The engine cannot draft with {settings.draft_model}. It said: "
            f"{lines[0][lines[0].index(_GAVE_UP_DRAFTS) :].strip()[:400]}\n"
            "Leave out -md, or name a small model of the same family."
        )


def apply_adapters(engine: Engine, settings: Settings, restores: bool) -> None:
    """Set the scales that no flag could carry, and get the slots ready for saved states."""
    requests: list[tuple[str, object]] = []
    if not flags_carry_scales(settings):
        scales = [{"id": id, "scale": scale} for id, (_, scale) in enumerate(settings.adapters)]
        requests.append(("/lora-adapters", scales))
    # Builds of December 2026 throw a restored state away unless its slot has run with the LoRAs.
    for slot in range(settings.engine_slots if restores and not settings.pooling else 0):
        requests.append(("/completion", {"prompt": [0], "n_predict": 1, "id_slot": slot}))
        requests.append((f"/slots/{slot}?action=erase", {}))
    try:
        with engine.client() as client:
            for route, body in requests:
                answer = client.post(route, json=body, timeout=STILL_SECONDS_AT_START)
                if route == "/lora-adapters" and not answer.is_success:
                    raise EngineError(
                        f"The engine refused the LoRAs' scales: {answer.text[:200]}\n"
                        "Use a newer one, or leave the scales out."
                    )
    except httpx2.TransportError as error:
        raise engine.failure() from error
