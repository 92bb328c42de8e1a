"""The engine's command inside `docker run`."""

import re
from collections.abc import Mapping, Sequence

from tightfit.doctor.scripts.invocation import UNKNOWN, Container

_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|quiet"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|replace)"
)
_SHORT = re.compile(r"-[ditPq]*(\w)=?(.*)", re.S)  # as in -dp 80:80 and -p80:80
_LONG = {"-e": "--env", "-v": "--volume", "-p": "--publish", "--net": "--network", "-m": "--memory"}
_VOLUME = re.compile(r"(.+?):(/[^:]*)(?::[\w,]+)?")


def read_run(
    words: Sequence[str], outside: Mapping[str, str]
) -> tuple[str, list[str], dict[str, str], Container]:
    """From the words after `run`: the image, its arguments, its environment and the rest."""
    options: dict[str, list[str]] = {}
    rest, image = iter(words), ""
    for word in rest:
        if not word.startswith("-"):
            image = word
            break
        if not _SWITCH.fullmatch(word):
            name, attached, value = word.partition("=")
            if short := _SHORT.fullmatch(word):
                name, attached, value = f"-{short[1]}", short[2], short[2]
            options.setdefault(_LONG.get(name, name), []).append(
                value if attached else next(rest, "")
            )
    return image, list(rest), *describe(image, options, outside)


def describe(
    image: str, options: Mapping[str, Sequence[str]], outside: Mapping[str, str]
) -> tuple[dict[str, str], Container]:
    # llama.cpp's server images listen on every address of the container.
    environment = {"LLAMA_ARG_HOST": "0.0.0.0"} if ":server" in image else {}
    for entry in options.get("--env", ()):
        name, equals, value = entry.partition("=")
        environment[name] = value if equals else outside.get(name, f"{UNKNOWN}${name}")
    volumes = [
        (match[1], match[2])
        for volume in options.get("--volume", ())
        if (match := _VOLUME.fullmatch(volume[:4096]))
    ]
    for mount in options.get("--mount", ()):
        parts = dict(part.partition("=")[::2] for part in mount.split(","))
        source = parts.get("source") or parts.get("src")
        target = parts.get("target") or parts.get("dst") or parts.get("destination")
        volumes += [(source, target)] if source and target else []
    return environment, Container(
        tuple(volumes),
        tuple(options.get("--publish", ())),
        host_network="host" in options.get("--network", ()),
        lacks_gpu="cuda" in image and not options.keys() & {"--gpus", "--runtime", "--device"},
        memory=next(filter(None, options.get("--memory", ())), None),
    )
