"""Bring one build into the store."""

from functools import partial

from tightfit.engine.install import store
from tightfit.engine.install.choose import Build
from tightfit.model.progress import SILENT, Progress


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
        if entry and entry.version == version and entry.is_whole():
            progress.note(f"The {build.name} engine is already current ({version}).")
        else:
            folder = store.new_folder(build.name)
            files = fetch(build, folder, progress)
            entry = store.Entry(build.name, build.kind, version, folder.name, files)
        store.put_first(entry)
        return entry.open()
