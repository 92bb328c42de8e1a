"""The live page at `/tightfit`. Its files hold no data: they fetch the status."""

from importlib.resources import files

from starlette.responses import Response

PAGE_FILES = {
    "/tightfit": ("index.html", "text/html"),
    "/tightfit/": ("index.html", "text/html"),
    "/tightfit/page.css": ("page.css", "text/css"),
    "/tightfit/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_response(path: str) -> Response:
    name, kind = PAGE_FILES[path]
    return Response((files(__name__) / name).read_bytes(), headers=_HEADERS, media_type=kind)
