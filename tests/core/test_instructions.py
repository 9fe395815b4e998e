"""The words that a person gives with a cut keep the results that are about them."""

import pytest

from better_compact.core.host_state import HostState
from better_compact.core.mentions import most_about
from better_compact.core.options import Options
from better_compact.core.policy import Reason
from better_compact.core.text import strings_in
from better_compact.engine.session import Session
from better_compact.formats import apply_patches
from better_compact.formats.detection import format_named
from better_compact.store.folder import FolderStore
from support.cuts import after_cuts
from support.steps import Prompt, chores, log, shell

IN_PASSING = ["# Keep in step with the schema. Focus is on start-up; behalte das."] * 5
TEXTS = dict(enumerate([*IN_PASSING, "readTarFile(x.tar)", "tar: bad tar header in a.tar", "listening on 8443"]))


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("Keep the details of the tar files", [6, 5]),
        ("focus on TAR and port 8443", [6, 5, 7]),
        ("behalte das mit 8443", [7]),
        ("keep it, please", []),
    ],
)
def test_a_subject_is_told_from_a_word_in_passing(instructions, expected):
    assert most_about(instructions, TEXTS) == expected


@pytest.mark.parametrize(("instructions", "stays"), [("", False), ("keep what we know of the zeppelin", True)])
def test_a_cut_keeps_the_result_that_its_instructions_are_about(tmp_path, instructions, stays):
    sought = shell("./inspect", f"{log(1, 30)}\nthe zeppelin is moored")
    others = [shell(f"./lint {n}", f"{log(n, 30)}\nkeep lines short") for n in range(2, 8)]
    history = after_cuts(tmp_path, [Prompt("Look."), sought, *others, *chores(9, lines=150)], cuts=0).history
    session = Session(FolderStore(tmp_path), "s", format_named("anthropic"), options=Options(instructions=instructions))
    session.conversation.update(history)
    patches = session.prepare(HostState(window=200_000), Reason.MANUAL).patches
    sent = list(strings_in(apply_patches(history, patches)))
    assert (sought.output in sent) is stays and not any(other.output in sent for other in others)
