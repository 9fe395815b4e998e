"""The ids under which sessions are stored. Any two ids that clients give are two sessions, and neither is one of ours.

A session may have several conversations, such as those of its subagents. Each is a branch with an id of our making,
and its record names the session as its `trunk`. Nothing is reached by the spelling of an id.
"""

import os
import re
from hashlib import blake2b

from better_compact.core.text import to_bytes

_OUR_ENDING = r"~~[0-9a-f]{12}"
_LOOKS_LIKE_OURS = re.compile(rf"{_OUR_ENDING}~*\Z")
_ESCAPED = re.compile(rf"{_OUR_ENDING}~+\Z")
_FOLDERS_OWN = re.compile(f"default{_OUR_ENDING}")


def stored_id(given: object) -> str:
    """A client's id as it is. One that could be taken for ours gains a tilde."""
    id = str(given)
    return f"{id}~" if _LOOKS_LIKE_OURS.search(id) else id


def given_id(stored: str) -> str:
    return stored[:-1] if _ESCAPED.search(stored) else stored


def branch_id(trunk: str, label: str | None = None) -> str:
    """The same label always gives the same branch. With none, the branch is a new one."""
    return f"{trunk}~~{os.urandom(6).hex() if label is None else _hash(label, b'branch')}"


def is_branch_of(trunk: str, id: str) -> bool:
    """For one that was never cut, and so has no record to say so."""
    return re.fullmatch(re.escape(trunk) + _OUR_ENDING, id) is not None


def subagent_id(trunk: str, agent: str) -> str:
    """For a host whose sessions and subagents both have random ids."""
    return f"{trunk}~{agent}"


def random_id(client: str) -> str:
    """For a conversation that has no name. From then on this is its name, and it can be searched and erased by it."""
    return f"{client}~{os.urandom(6).hex()}"


def folder_id(project: str) -> str:
    """For the one conversation of a program that runs in this folder and names no session."""
    return f"default~~{_hash(project, b'folder')}"


def could_be_a_folders(id: str) -> bool:
    return _FOLDERS_OWN.fullmatch(id) is not None


def _hash(text: str, purpose: bytes) -> str:
    return blake2b(to_bytes(text), digest_size=6, person=purpose).hexdigest()
