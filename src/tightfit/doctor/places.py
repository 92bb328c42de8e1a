"""Where a script's paths and ports lie, from here."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path

from tightfit.doctor.scripts.invocation import UNKNOWN, Container, Invocation
from tightfit.doctor.scripts.scanner import within

_PUBLISHED = re.compile(r"(?:\[?(.+?)\]?:)??(?:(\d{1,5})?:)?(\d{1,5})(?:/tcp)?")
_ON_A_DRIVE = re.compile(r"([A-Za-z]):/(.*)")


def resolve(path: str, invocation: Invocation, folder: Path) -> str:
    """Where the file is, if it is on this machine; else what the script calls it."""
    volumes = invocation.container.volumes if invocation.container else ()
    for outside, inside in sorted(volumes, key=lambda volume: -len(volume[1])):
        if f"{path}/".startswith(f"{inside.rstrip('/')}/"):
            path = outside + path.removeprefix(inside.rstrip("/"))
            break
    path = re.sub(rf"^{UNKNOWN}\$\{{?PWD\}}?", ".", path)
    moved = within(invocation.folder, path)
    names = [moved, moved.replace("\\", "/"), path, path.replace("\\", "/")]
    if drive := _ON_A_DRIVE.fullmatch(names[1]):  # a Windows script, read under WSL2
        names.append(f"/mnt/{drive[1].lower()}/{drive[2]}")
    for name in names:
        for base in (folder, Path()):
            with suppress(OSError, RuntimeError, ValueError):
                if (found := base / Path(name).expanduser()).is_file():
                    return str(found)
    return path if UNKNOWN in moved else moved


def is_here(path: str) -> bool:
    with suppress(OSError, RuntimeError, ValueError):
        return Path(path).expanduser().is_file()
    return False


def seen_from_outside(
    container: Container | None, host: str | None, port: int | None
) -> tuple[str | None, int | None]:
    if not container or container.host_network:
        return host, port
    for published in container.ports if host and not is_private(host) else ():
        # A port that only running would tell is published all the same.
        match = _PUBLISHED.fullmatch(re.sub(f"{UNKNOWN}[^:]*", "0", published[:200]))
        if match and int(match[3]) in (port or 8080, 0):
            return match[1] or "0.0.0.0", int(match[2] or 0) or None
    return None, None


def is_private(host: str) -> bool:
    """Whether only this machine can reach it."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.endswith((".localhost", ".sock"))
