"""Who may use the proxy: programs on this machine, and no web page."""

import re
from collections.abc import Mapping

_OWN_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::\d{1,5})?", re.IGNORECASE)


def objection(headers: Mapping[str, str]) -> str | None:
    # Node's fetch sends Sec-Fetch-Mode, but only browsers send Sec-Fetch-Site.
    if "origin" in headers or "sec-fetch-site" in headers:
        return "Requests from a browser are refused."
    # A page can point its own name at 127.0.0.1.
    if not _OWN_HOST.fullmatch(headers.get("host", "")):
        return "The Host header must be 127.0.0.1 or localhost."
    return None
