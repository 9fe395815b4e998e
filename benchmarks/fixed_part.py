"""Replays the recorded sessions' own lists and prompts: was a description whole when its first use came?

It takes the worst case, a person who has never used any of what is listed.
"""

import json
import lzma
import re
from collections import Counter
from pathlib import Path

from benchmarks.measure import Measurement, Skipped
from better_compact.core.descriptions import short_line
from better_compact.core.tokens import estimate_tokens
from better_compact.core.unused import is_among
from better_compact.formats import blocks
from better_compact.hosts.claude_code import listings
from better_compact.hosts.claude_code.evidence import uses_in
from better_compact.hosts.claude_code.trimming import MODELS_OWN_AGENTS, Bring, Choice, Listing, Shorten

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
PLACE = {"session": "", "project": "", "file": ""}
COMMAND = re.compile(r"<command-name>(.*?)</command-name>(?:.*<command-args>(.*)</command-args>)?", re.S)


def measure() -> list[Measurement]:
    paths = sorted([*CORPUS.glob("claude-code/*.xz"), *CORPUS.glob("odd/cc-*.xz")])
    if not paths:
        raise Skipped("the recordings are not in ../shared/corpus")
    replays = [Replay(path) for path in paths]
    uses = Counter(how for replay in replays for how in replay.first_uses.values())
    tokens = sum((replay.tokens for replay in replays), Counter())
    detail = f"{dict(uses)}, in {sum(bool(replay.lists) for replay in replays)} sessions with a list"
    return [
        Measurement("first uses with a shortened description", 100 * uses["missed"] / uses.total(), 10, "%", detail),
        Measurement("the lists and what prompts brought, over all requests", tokens["ours"] / tokens["whole"], 1, "x"),
    ]


class Replay:
    def __init__(self, path: Path) -> None:
        self.choice, self.lists, self.brought, self.prompt = Choice(), [], [], ""
        self.first_uses: dict[str, str] = {}
        """By name, how its description stood."""
        self.tokens, self._in_view, replies = Counter(), Counter(), set()
        with lzma.open(path) as lines:
            entries = [json.loads(line) for line in lines if line.startswith(b"{") and line.rstrip().endswith(b"}")]
        for entry in (entry for entry in entries if not entry.get("isSidechain")):
            if entry.get("attachment", {}).get("type") in listings.SORT_OF:
                self._list(entry["attachment"])
            elif "compactMetadata" in entry:
                self.brought = []
            elif entry.get("type") in ("user", "assistant"):
                if entry["type"] == "user" and not (entry.get("isMeta") or "toolUseResult" in entry):
                    self._submit(blocks.flatten(entry["message"]["content"])[0])
                if entry["type"] == "assistant" and (id := entry["message"].get("id")) not in replies:
                    replies.add(id)
                    self.tokens += self._in_view
                for sort, name in uses_in(entry):
                    self._use(sort, name)

    def _list(self, payload: dict) -> None:
        listing, sort = Listing(payload["type"], listings.listed_in(payload)), listings.SORT_OF[payload["type"]]
        self.choice.unused.setdefault(
            sort, list(listings.descriptions_in(sort, listing.text).keys() - MODELS_OWN_AGENTS)
        )
        question = Shorten(
            **PLACE, choice=self.choice, listing=listing, sources={}, prompt=self.prompt, is_subagent=False
        )
        answer = question.answer()
        self.choice.shortened |= answer["shortened"]
        self.lists.append(listing)
        self._in_view.update(whole=estimate_tokens(listing.text), ours=estimate_tokens(answer["text"]))

    def _submit(self, text: str) -> None:
        if command := COMMAND.search(text):
            text = " ".join(command.groups(""))
        elif text.startswith("<"):
            return
        self.prompt = text
        answer = Bring(**PLACE, choice=self.choice, lists=self.lists, prompt=text, brought=self.brought).answer()
        self.brought += answer["brought"]
        self._in_view["ours"] += sum(map(estimate_tokens, answer["notes"]))

    def _use(self, sort: str, called: str) -> None:
        for listing in (each for each in self.lists if listings.SORT_OF[each.type] == sort):
            for name, about in listings.descriptions_in(sort, listing.text).items():
                if is_among(name, [called]):
                    self.first_uses.setdefault(name, self._standing(sort, name, about))

    def _standing(self, sort: str, name: str, about: str) -> str:
        if name in MODELS_OWN_AGENTS:
            return "never shortened"
        if short_line(about) == about:
            return "short already"
        is_hidden = name in self.choice.shortened[sort] and f"{name} ({sort})" not in self.brought
        return "missed" if is_hidden else "brought by a prompt"
