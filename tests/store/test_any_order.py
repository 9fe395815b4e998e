"""Compact, fork, rename, fail a write, restore, erase and gc, in any order."""

import json
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from better_compact import Compactor
from better_compact.cli import main
from better_compact.store.disk import zstd
from better_compact.store.folder import FolderStore
from support.closed import output_of
from support.recorded import run, snapshot

WHICH = st.integers(0, 11)
FAILURE = st.none() | st.none() | st.integers(0, 7)


@dataclass(eq=False)
class Talk:
    """A session in a file, or one in the library if it has no `path`."""

    id: str
    path: Path | None
    history: list = field(default_factory=list)
    """As it would stand had it never been compacted."""
    tags: list = field(default_factory=list)
    sent: list = field(default_factory=list)

    @property
    def view(self):
        return self.path.read_text() if self.path else json.dumps(self.sent)


@contextmanager
def failing(after):
    """The disk fills up at that flush, and a transcript's last write is torn."""
    calls = count()

    def fsync(descriptor):
        if after is not None and next(calls) >= after:
            raise OSError(28, "No space left on device")

    sizes = {path: path.stat().st_size for path in FolderStore().archive.folder.glob("*")}
    with mock.patch("os.fsync", fsync):
        yield
    for path in FolderStore().archive.folder.glob("*.txt") if after is not None else ():
        if path.stat().st_size != sizes.get(path):
            path.write_bytes(path.read_bytes() + b"\n=== call bc:000000000000000000 9000 ===\nBash")


class Lives(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.numbers = ExitStack(), count()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        self.home = self.folder / "store"
        self.stack.enter_context(mock.patch.dict(os.environ, BETTER_COMPACT_HOME=str(self.home), PATH=""))
        self.stack.enter_context(mock.patch("os.fsync"))
        self.compactor = Compactor(window=3_000, preset="light")
        self.talks, self.deleted, self.erased = [], set(), set()

    def teardown(self):
        self.stack.close()

    def new(self, in_file):
        name = f"talk-{next(self.numbers)}"
        path = self.folder / f"{name}.json" if in_file else None
        self.talks.append(Talk(str(path or name), path))
        return self.talks[-1]

    def pick(self, which, *, in_file=False):
        if not (among := [talk for talk in self.talks if talk.path or not in_file]):
            self.begin(in_file=True)
            among = self.talks[-1:]
        return among[which % len(among)]

    def extend(self, talk):
        tag = f"secret{next(self.numbers)}x"
        more = [{"role": "user", "content": "Go on."}]
        for at in range(6):
            call = {"type": "tool_use", "id": f"{tag}{at}", "name": "Bash", "input": {"command": f"make {tag}{at}"}}
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": output_of(f"{tag}{at}", 30)}
            more += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        more.append({"role": "assistant", "content": "Done."})
        talk.history, talk.tags, talk.sent = talk.history + more, [*talk.tags, tag], talk.sent + more
        if talk.path:
            talk.path.write_text(json.dumps((json.loads(talk.view) if talk.path.exists() else []) + more))

    def cut(self, talk, deeply=False):
        if talk.path:
            flags = ["--target-tokens", "1000"] if deeply else ["--window", "4000"]
            said = CliRunner().invoke(main, ["compact", str(talk.path), *flags], catch_exceptions=False)
            assert not said.exit_code or "No space left" in said.output, said.output
        else:
            talk.sent = self.compactor.prepare(talk.history, talk.id).messages

    @initialize()
    def start(self):
        self.begin(in_file=True)
        self.begin(in_file=False)

    def begin(self, in_file):
        self.extend(talk := self.new(in_file))
        self.cut(talk)

    @rule(which=WHICH, grows=st.booleans(), deeply=st.booleans(), failure=FAILURE)
    def compact(self, which, grows, deeply, failure):
        talk = self.pick(which)
        if grows:
            self.extend(talk)
        with failing(failure):
            self.cut(talk, deeply)

    @rule(which=WHICH, carries_on=st.booleans())
    def fork(self, which, carries_on):
        parent = self.pick(which)
        fork = self.new(bool(parent.path))
        fork.history, fork.tags = parent.history, parent.tags
        shutil.copy(parent.path, fork.path) if parent.path else self.cut(fork)
        if carries_on:
            self.extend(fork)
            self.cut(fork)

    @rule(which=WHICH)
    def rename(self, which):
        talk = self.pick(which, in_file=True)
        talk.path = talk.path.rename(self.folder / f"moved-{next(self.numbers)}.json")
        talk.id = str(talk.path)

    @rule(which=WHICH)
    def restore(self, which):
        talk = self.pick(which, in_file=True)
        said = CliRunner().invoke(main, ["restore", str(talk.path)], catch_exceptions=False)
        assert "no backup" in said.output if said.exit_code else json.loads(talk.view) == talk.history

    @rule(which=WHICH)
    def erase(self, which):
        """With every relative that it names, as a person would who wants the text gone."""
        talk = self.pick(which)
        waiting, asked, said = [talk.id], set(), ""
        while waiting:
            asked.add(id := waiting.pop())
            output = CliRunner().invoke(main, ["gc", "--erase", id, "--yes"], catch_exceptions=False).output
            said += output
            waiting += sorted(set(re.findall(r"gc --erase (\S+)", output)) - asked) if which % 2 else []
        lost = [each for each in self.talks if each.id in asked or f"{each.id} is a fork or a copy" in said]
        for each in lost:
            self.drop(each)
        named = {id for id in re.findall(r"gc --erase (\S+)", said) if id not in asked}
        spared = {tag for each in self.talks for tag in each.tags} | self.deleted
        # What a relative keeps, the person was told of.
        kept = {tag for each in lost for tag in each.tags} if named or "no session" in said else set()
        self.erased |= set(talk.tags) - spared - kept
        self.deleted |= kept | {tag for each in lost if each is not talk for tag in each.tags}

    @rule(which=WHICH)
    def delete_and_collect(self, which):
        if which % 2:
            self.drop(talk := self.pick(which, in_file=True))
            self.deleted.update(talk.tags)
        run("gc", "--older-than", 0)

    def drop(self, talk):
        self.talks.remove(talk)
        if talk.path:
            talk.path.unlink()

    @invariant()
    def no_live_ref_dies(self):
        for talk in self.talks:
            texts, seen = [talk.view], set()
            for text in texts:
                fresh = set(re.findall(r"bc:\d{18}", text)) - seen
                seen |= fresh
                texts += map(self.compactor.recall, fresh)
            within_reach = "".join(texts)
            assert all(f"{tag}{at} line 15 " in within_reach for tag in talk.tags for at in range(6))

    @invariant()
    def no_scope_holds_a_strangers_text(self):
        store = FolderStore()
        for talk in self.talks:
            for path in map(store.archive.transcript_path, store.scope(talk.id)):
                assert not path.exists() or set(re.findall(r"secret\d+x", path.read_text())) <= set(talk.tags)

    @invariant()
    def no_erased_text_remains(self):
        for path, data in snapshot(self.home).items() if self.erased else ():
            with suppress(zstd.ZstdError):
                data = zstd.decompress(data)
            assert not [tag for tag in self.erased if tag.encode() in data], path

    @invariant()
    def doctor_agrees(self):
        run("doctor")


def test_no_live_ref_dies_no_erased_text_remains_and_doctor_agrees():
    examples = settings.default.max_examples // 6
    run_state_machine_as_test(Lives, settings=settings(max_examples=examples, stateful_step_count=14))
