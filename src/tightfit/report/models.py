"""The list of models."""

from collections.abc import Iterator
from typing import Any

from rich.cells import cell_len

from tightfit.report.tables import one_line
from tightfit.units import format_size

_ROLES = {"embedding": "embeds", "rerank": "reranks"}


def model_lines(listing: dict[str, Any]) -> Iterator[str]:
    if not (models := listing["models"]):
        yield (
            f"No models are stored in {listing['folder']}, and none of Hugging Face, llama.cpp, "
            "LM Studio or Ollama were found. `tightfit pull org/repo` downloads one."
        )
        return
    table = [("Model", "Size", "From", "Fits here")]
    table += [
        (one_line(each["name"]), format_size(each["size"]), each["source"], _verdict(each))
        for each in models
    ]
    names, sizes, sources = (max(cell_len(row[n]) for row in table) for n in range(3))
    for name, size, source, verdict in table:
        padding = " " * (names - cell_len(name))
        yield f"{name}{padding}  {size:>{sizes}}  {source:<{sources}}  {verdict}"
    yield f"\ntightfit's own take {format_size(listing['bytes'])} in {listing['folder']}"
    if any(each["fits"] is not None for each in models):
        yield "Contexts and speeds are estimates, without flags. `tightfit plan MODEL` shows more."


def _verdict(model: dict[str, Any]) -> str:
    if not model["fits"]:
        word = {"too large": "no: ", "unusable": "cannot run: "}.get(model["state"], "")
        return word + one_line(model["problem"])
    speed = model["estimated_decode_tps"]
    pace = speed and speed["at_full_context"]
    facts = [
        " + ".join(model["placement"]),
        f"{model['context']:,} tokens",
        pace and f"about {pace:,.{int(pace < 10)}f} tokens/s when full",
        _ROLES.get(model["role"]),
    ]
    return f"yes: {', '.join(filter(None, facts))}"
