"""Find a wheel for x86-64 Linux and this Python on a package index."""

import html
import re
import sys
import sysconfig
from urllib.parse import unquote, urldefrag, urljoin

from tightfit.engine.install.archive import Archive, listed_archive
from tightfit.errors import TightfitError
from tightfit.files.web import Site

_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"']+)""", re.I)


def find_wheel(site: Site, project: str, version: str, channel: str = "") -> Archive:
    url = "/".join(filter(None, [site.url, channel, project])) + "/"
    page, address = site.read(url, {"accept": "text/html"})
    wanted = re.compile(
        rf"{re.escape(project.replace('-', '_'))}-{re.escape(version)}(\+[\w.]+)?(-\d\w*)?"
        rf"-({_python_tags()})-(many)?linux[\w.]*_x86_64\.whl"
    )
    for link in _LINK.findall(page):
        target, digest = urldefrag(html.unescape(link))
        name = unquote(target.partition("?")[0].rpartition("/")[2])
        if wanted.fullmatch(name):
            return listed_archive(name, urljoin(address, target), digest, site)
    raise TightfitError(
        f"The {channel or 'package'} index lists no wheel of {project} {version} for x86-64 Linux "
        f"and this Python. Check {site.variable}, choose another --backend, or get an engine "
        "yourself and pass --engine PATH."
    )


def _python_tags() -> str:
    minor = sys.version_info.minor
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # has no stable ABI
        return f"py3-none|cp3{minor}-cp3{minor}t"
    stable = (f"cp3{older}-abi3" for older in range(2, minor + 1))
    return "|".join(["py3-none", f"cp3{minor}-cp3{minor}", *stable])
