"""Decide which build `engine install` means, and bring it into the store."""

from collections.abc import Sequence
from functools import partial

from tightfit.engine.install import store
from tightfit.engine.install.choose import Build, choose_build
from tightfit.files.progress import SILENT, Progress
from tightfit.machine.machine import Gpu, System


def next_build(
    system: System, cards: Sequence[Gpu], backend: str | None, official: bool | None
) -> Build:
    """Chooses a build. What was not asked for follows the last GPU build, so as to upgrade that."""
    if last := next((entry for entry in store.entries() if entry.name != "cpu"), None):
        if not (backend or cards or last.name.startswith("cuda")):  # other cards are not detected
            backend = last.name
        if official is None and last.kind == "server" and backend in (None, last.name):
            official = True
    return choose_build(system, cards, backend, official)


def install(build: Build, progress: Progress = SILENT) -> store.Installed:
    """Make `build` the first of `installed()`, fetching it unless it is there and current."""
    from tightfit.engine.install import release, wheel  # these import the HTTP client

    with store.writing(progress):
        if build.kind == "server":
            published = release.find_release()
            version, fetch = published.tag, partial(release.fetch, published)
        else:
            version = store.wheel_version()
            fetch = partial(wheel.fetch, version)
        entry = next((entry for entry in store.entries() if entry.name == build.name), None)
        if entry and (entry.kind, entry.version) == (build.kind, version) and entry.is_whole():
            progress.note(f"The {build.name} engine is already current ({version}).")
        else:
            folder = store.new_folder(build.name)
            files = fetch(build, folder, progress)
            entry = store.InstallRecord(build.name, build.kind, version, folder.name, files)
        store.put_first(entry)
        return entry.open()
