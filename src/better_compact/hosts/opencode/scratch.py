"""Summaries are written in scratch sessions. The plugin deletes each one, unless OpenCode is killed first."""

import re
from typing import Any

_TITLE = re.compile(r"Better Compact summary \(process (\d{1,9})\)")


def leftovers(sessions: list[dict[str, Any]]) -> list[str]:
    """The ids of the scratch sessions whose process is gone."""
    import psutil

    titles = ((each["id"], _TITLE.fullmatch(each["title"])) for each in sessions if each.get("parentID"))
    return [id for id, title in titles if title and not psutil.pid_exists(int(title[1]))]
