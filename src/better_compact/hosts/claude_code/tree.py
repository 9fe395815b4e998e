"""A session file is a tree of lines. This finds the branch that the host sends, in the order in which it sends it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from better_compact.formats import Message

_SPEAKING = frozenset({"user", "assistant", "attachment", "system"})
_ENDS = ("headUuid", "tailUuid")


class Tree:
    """Lines are named by their index in the file."""

    def __init__(self, entries: Sequence[Message]) -> None:
        self.entries = entries
        nodes = [at for at, entry in enumerate(entries) if is_node(entry)]
        # A subagent's own file is all sidechain.
        nodes = [at for at in nodes if not entries[at].get("isSidechain")] or nodes
        self.line_of: dict[str, int] = {entries[at]["uuid"]: at for at in nodes}
        """A later line with the same uuid replaces the earlier one."""
        self.nodes = list(self.line_of.values())
        self.preserved: set[int] = set()
        """Lines that a boundary lists, and whose own parents therefore do not count."""
        self._preserved_ends: dict[int, int] = {}
        self._written_parents: dict[int, int | None] = {}
        self._position = {at: position for position, at in enumerate(self.nodes)}
        self.parents = self._link()

    @cached_property
    def leaf(self) -> int | None:
        """The newest line below the one that the host last noted as its leaf, else the newest of all."""
        entries = self.entries
        notes = (entry.get("leafUuid") for entry in reversed(entries) if entry.get("type") == "last-prompt")
        noted = self.line_of.get(next(notes, None) or "")
        below = self.nodes if noted is None else self._below(noted)
        speaking = (at for at in reversed(below) if entries[at]["type"] in _SPEAKING)
        leaf = next(speaking, noted)
        # What a boundary preserved stands after its summary, though earlier in the file.
        return leaf if leaf is None else self._preserved_ends.get(leaf, leaf)

    def branch(self, leaf: int | None, *, is_ended: bool = False) -> list[int]:
        """From the last boundary, or the root, to `leaf`. In one that a boundary ended, no line has been moved yet."""
        chain: dict[int, None] = {}
        parents = self._written_parents if is_ended else self.parents
        while leaf is not None and leaf not in chain:
            chain[leaf] = None
            leaf = parents[leaf]
        return with_whole_replies(self.entries, list(reversed(chain)), self._beside(chain))

    def branches(self) -> Iterator[list[int]]:
        """The live branch, then the one that its boundary ended, and so on."""
        branch, seen = self.branch(self.leaf), set[int]()
        while branch and branch[0] not in seen:
            seen.add(branch[0])
            yield branch
            ended = self.before_boundary(branch[0]) if is_boundary(self.entries[branch[0]]) else None
            branch = self.branch(ended, is_ended=True)

    def before_boundary(self, at: int) -> int | None:
        """The last line of the branch that the boundary ended. It always stands before the boundary."""
        position = self._position[at]
        named = (self.line_of[uuid] for uuid in ended_by(self.entries[at]) if uuid in self.line_of)
        earlier = (line for line in named if self._position[line] < position)
        return next(earlier, self.nodes[position - 1] if position else None)

    def _link(self) -> dict[int, int | None]:
        entries, parents = self.entries, dict[int, int | None]()
        previous: int | None = None
        boundary = -1
        for at in self.nodes:
            entry = entries[at]
            named = entry.get("parentUuid")
            parent = self.line_of.get(named) if named else None
            if is_boundary(entry):
                parent, boundary = None, at
            elif named and (parent is None or (parent < boundary and results_in(entry))):
                # A lost parent, or the original of a call that a plugin's compaction copied.
                parent = previous
            parents[at], previous = parent, at
        self._written_parents = dict(parents)
        if boundary >= 0:
            self._preserve(entries[boundary].get("compactMetadata") or {}, parents)
        return parents

    def _preserve(self, metadata: Message, parents: dict[int, int | None]) -> None:
        listed, segment = metadata.get("preservedMessages"), metadata.get("preservedSegment")
        anchor = self.line_of.get((listed or segment or {}).get("anchorUuid", ""))
        if anchor is None:
            return
        if listed:
            kept = [self.line_of[uuid] for uuid in dict.fromkeys(listed["uuids"]) if uuid in self.line_of]
        else:
            kept = _path(parents, *(self.line_of.get(metadata["preservedSegment"][end]) for end in _ENDS))
        if not kept:
            return
        for at, parent in parents.items():
            if parent == anchor:
                parents[at] = kept[-1]
        parents.update(zip(kept, [anchor, *kept], strict=False))
        self.preserved, self._preserved_ends = set(kept), {anchor: kept[-1]}

    def _below(self, top: int) -> list[int]:
        """In file order, and across boundaries."""
        children = defaultdict[int | None, list[int]](list)
        for at, parent in self.parents.items():
            children[self.before_boundary(at) if parent is None and is_boundary(self.entries[at]) else parent].append(
                at
            )
        found, waiting = {top}, [top]
        while waiting:
            for child in children.get(waiting.pop(), ()):
                if child not in found:
                    found.add(child)
                    waiting.append(child)
        return sorted(found)

    def _beside(self, chain: dict[int, None]) -> Iterator[int]:
        """The lines off the chain, between its boundary and the next."""
        root = next(reversed(chain), None)
        if root is not None:
            for position in range(self._position[root] + 1, len(self.nodes)):
                at = self.nodes[position]
                if is_boundary(self.entries[at]):
                    return
                if at not in chain:
                    yield at


def is_boundary(entry: Message) -> bool:
    return entry.get("subtype") == "compact_boundary" or entry["type"] == "compact_boundary"


def ended_by(boundary: Message) -> list[str]:
    """The uuids of the last lines before a boundary, newest first. The terminal writes some only after the summary."""
    listed = (boundary.get("compactMetadata") or {}).get("preservedMessages") or {}
    return [str(uuid) for uuid in (boundary.get("logicalParentUuid"), *reversed(listed.get("uuids", ())))]


def is_node(entry: Message) -> bool:
    """A line with no body to speak of is passed over, like one that cannot be read."""
    kind = entry.get("type")
    if kind in ("user", "assistant"):
        body = entry.get("message")
        has_body = type(body) is dict and type(body.get("content")) in (str, list)
    else:
        has_body = type(entry.get("attachment")) is dict if kind == "attachment" else type(kind) is str
    return has_body and type(entry.get("uuid")) is str


def _path(parents: dict[int, int | None], head: int | None, tail: int | None) -> list[int]:
    """Empty unless `head` is an ancestor of `tail`."""
    path: dict[int, None] = {}
    while tail is not None and tail not in path:
        path[tail] = None
        if tail == head:
            return list(reversed(path))
        tail = parents[tail]
    return []


def with_whole_replies(entries: Sequence[Message], chain: list[int], beside: Iterable[int]) -> list[int]:
    """Parallel calls and their results sit off the chain of parents. The host sends each reply, then its results."""
    siblings, answers = defaultdict[object, list[int]](list), dict[str, int]()
    for at in beside:
        if entries[at]["type"] == "assistant" and (reply := entries[at]["message"].get("id")):
            siblings[reply].append(at)
        answers.update(dict.fromkeys(results_in(entries[at]), at))
    if answers:
        for call in (call for at in chain for call in results_in(entries[at])):
            answers.pop(call, None)

    ordered: list[int] = []
    for reply, said, results, rest in _replies(entries, chain):
        if reply in siblings:
            said = sorted(said + siblings.pop(reply))
        if answers:
            found = {
                answers.pop(call) for at in said for call in _ids_in(entries[at], "tool_use", "id") if call in answers
            }
            results = sorted({*results, *found}) if found else results
        ordered += said + results + rest
    return list(dict.fromkeys(ordered))


def results_in(entry: Message) -> list[str]:
    """The ids of the calls that the line answers."""
    return _ids_in(entry, "tool_result", "tool_use_id") if entry["type"] == "user" else []


def _ids_in(entry: Message, kind: str, key: str) -> list[str]:
    content = entry["message"]["content"]
    blocks = content if type(content) is list else ()
    return [str(block.get(key)) for block in blocks if type(block) is dict and block.get("type") == kind]


def _replies(entries: Sequence[Message], chain: list[int]) -> Iterator[tuple[object, list[int], list[int], list[int]]]:
    """Each reply's id, its lines, its results, and whatever else came before the next."""
    reply, said, results, rest = None, list[int](), list[int](), list[int]()
    is_open = False
    for at in chain:
        entry = entries[at]
        if entry["type"] == "assistant":
            named = entry["message"].get("id")
            if not (is_open and named and named == reply):
                yield reply, said, results, rest
                reply, said, results, rest, is_open = named, [], [], [], True
            said.append(at)
        elif is_open and results_in(entry):
            results.append(at)
        else:
            is_open = is_open and (entry["type"] != "user" or bool(entry.get("isMeta")))
            rest.append(at)
    yield reply, said, results, rest
