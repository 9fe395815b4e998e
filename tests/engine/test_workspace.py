"""Where we run beside the files, each view is compared with the disk."""

import os
import random
import subprocess

import pytest

from better_compact import Compactor, InvalidInput
from better_compact.core.workspace import Run
from better_compact.engine.workspace import Folder
from support.steps import Call, edit, shell
from support.views import cut, history_of, lines_in, looks, read_of, views_in

TEXT = "import math\n\ndef net(price):\n    return round(price)\n\ndef gross(price):\n    return price * RATE\n"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path.resolve() / "project").mkdir()
    return folder


@pytest.fixture
def file(project):
    (project / "tax.py").write_text(TEXT)
    return project / "tax.py"


def on_disk(file):
    return dict(enumerate(file.read_text().splitlines(), 1))


def test_a_file_that_stands_is_shown_with_no_doubt_whatever_ran(project, file):
    notice = cut([read_of(file, TEXT), shell("bun run lint:fix", ""), "Go on."], workspace=project)
    assert lines_in(views_in(notice)[str(file)]) == on_disk(file)
    assert "unconfirmed" not in notice and "Changed on disk" not in notice


def test_changed_lines_are_left_out_and_the_rest_have_their_present_numbers(project, file):
    file.write_text("# UNSEEN\n" + TEXT.replace("round(price)", "floor(UNSEEN)"))
    notice = cut([read_of(file, TEXT)], workspace=project)
    view = views_in(notice)[str(file)]
    assert lines_in(view) == {number: line for number, line in on_disk(file).items() if "UNSEEN" not in line}
    assert f"Changed on disk since you saw them: {file}." in notice
    assert "UNSEEN" not in notice and "note" not in view.attributes


def test_a_file_that_is_gone_is_named_and_not_shown(project, file):
    file.unlink()
    notice = cut([read_of(file, TEXT)], workspace=project)
    assert f"Gone from the disk: {file}." in notice and not views_in(notice)


def test_the_agents_own_edits_in_the_tail_are_not_reported_as_changes(project, file):
    file.write_text(TEXT.replace("import math", "import decimal\nimport sys"))
    made = edit(str(file), "import math", "import decimal\nimport sys")
    notice = cut([read_of(file, TEXT)], tail=[made], workspace=project)
    assert lines_in(views_in(notice)[str(file)]) == {n: line for n, line in on_disk(file).items() if n > 2}
    assert "Changed on disk" not in notice


def test_the_disk_places_what_the_session_alone_cannot(project, file):
    calls = [
        edit("tax.py", "    return price", "def gross(price):\n    return price * RATE"),
        shell("git status && sed -n 3,4p tax.py", "clean\ndef net(price):\n    return round(price)"),
    ]
    assert not views_in(cut(calls))
    assert lines_in(views_in(cut(calls, workspace=project))[str(file)]) == {n: on_disk(file)[n] for n in (3, 4, 6, 7)}


def test_a_file_saved_with_a_bom_and_crlf_is_the_same_file(project, file):
    file.write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    for seen in (read_of(file, TEXT), shell("cat tax.py", file.read_bytes().decode())):
        notice = cut([seen], workspace=project)
        assert list(lines_in(views_in(notice)[str(file)]).values()) == TEXT.splitlines() and "Changed on" not in notice


@pytest.mark.parametrize("kind", ["pipe", "huge", "folder", "outside", "link to outside", "no workspace"])
def test_what_cannot_or_may_not_be_opened_stays_unconfirmed(project, kind):
    path, outside = project / "tax.py", project.parent / "secret.py"
    outside.write_text(TEXT)
    if kind == "pipe":
        os.mkfifo(path)
    elif kind == "huge":
        path.write_text(TEXT)
        os.truncate(path, 1 << 32)
    elif kind == "folder":
        path.mkdir()
    elif kind == "link to outside":
        path.symlink_to(outside)
    path = outside if kind == "outside" else path
    compactor = Compactor(window=200_000, workspace=project)
    if kind == "no workspace":
        project.rmdir()
    notice = compactor.prepare(history_of([read_of(path, TEXT), *looks()]), force=True).plan.notice
    assert views_in(notice)[str(path)].attributes["note"] == "unconfirmed"


def test_a_workspace_that_is_no_folder_is_refused(project):
    with pytest.raises(InvalidInput, match="workspace"):
        Compactor(workspace=project / "missing")


def test_a_later_change_on_disk_leaves_the_prefix_alone(project, file):
    compactor, history = Compactor(window=200_000, workspace=project), history_of([read_of(file, TEXT), *looks()])
    sent = compactor.prepare(history, force=True).messages
    file.unlink()
    assert compactor.prepare(history).messages == sent


def test_a_rewritten_history_is_compared_again_at_its_next_cut(project, file):
    compactor = Compactor(window=200_000, workspace=project)
    kept = compactor.prepare(history_of([read_of(file, TEXT), *looks()]), force=True).messages
    file.write_text(TEXT.replace("import math\n", ""))
    notice = compactor.prepare([*kept, *history_of(looks(40))[27:]], force=True).plan.notice
    assert lines_in(views_in(notice)[str(file)]) == on_disk(file)


def test_lines_that_repeat_are_found_near_where_they_were(project, file):
    block = ["def handler(request):", "    return lookup(request)", ""]
    file.write_text("\n".join(["# new", *block * 5_000]))
    assert list(Folder(project).compare(str(file), [Run(block, 3_000)]).places[0]) == [3_001, 3_002, 3_003]


class Workbench:
    """Plays random reads, edits and shell commands in a real folder, and records them as an agent's calls."""

    def __init__(self, folder, seed):
        self.folder, self.rng, self.events = folder, random.Random(seed), []
        (folder / "src").mkdir()
        for name in "abc":
            (folder / f"src/{name}.py").write_text(self.text(12))
        (folder / "fix").write_text("sed -i '2i# formatted' src/*.py\n")

    def text(self, count):
        common = ["", "}", "    return total", "1\tann", "2\tbob", "404: missing", "EOF ", "cat > x <<EOF"]
        pick = self.rng.choice
        lines = (pick([pick(common), f"value_{self.rng.randrange(10**6)} = compute(it, $x)"]) for _ in range(count))
        return "".join(f"{line}\n" for line in lines)

    def step(self, moves):
        name = f"src/{self.rng.choice('abc')}.py"
        self.rng.choice(moves)(self, name, self.folder / name)

    def run(self, script):
        done = subprocess.run(
            ["bash", "-c", script],
            cwd=self.folder,
            env={"PATH": "/usr/bin:/bin"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        output = f"Process exited with code {done.returncode}\nOutput:\n{done.stdout}"
        self.events.append(Call("exec_command", {"cmd": script, "workdir": str(self.folder)}, output))

    def read(self, name, file):
        lines, first = file.read_text().splitlines(True) if file.exists() else [], self.rng.randint(1, 8)
        if self.rng.random() < 0.5 and lines:
            self.events.append(read_of(file, "".join(lines)))
        elif lines[first - 1 :]:
            self.events.append(read_of(file, "".join(lines[first - 1 : first + 3]), first))

    def print(self, name, file):
        first = self.rng.randint(1, 12)
        part = f"sed -n {first},{first + 4}p {name}"
        others = [f"{part}; echo ---; cat src/a.py", f"{part} && head -3 src/b.py", f"ls; {part}", f"{part} | sort"]
        self.run(self.rng.choice([f"cat {name}", f"cat -n {name}", part, f"cd src && cat {file.name}", *others]))

    def edit(self, name, file):
        text = file.read_text() if file.exists() else ""
        start = self.rng.randrange(len(text) + 1)
        old, new = text[start : start + self.rng.choice([3, 40, 90])], self.text(self.rng.randrange(3))[:-1]
        call, everywhere = edit(str(file), old, new), self.rng.random() < 0.2
        if old and (everywhere or text.find(old) == text.rfind(old)):
            file.write_text(text.replace(old, new))
            self.events.append(Call("Edit", {**call.arguments, "replace_all": everywhere}, call.output))
        elif old:
            self.events.append(Call("Edit", call.arguments, "Error: found several matches"))

    def write(self, name, file):
        write = f"cat {self.rng.choice(['>', '>', '>>'])} {name} <<'EOF'\n{self.text(5)}EOF\n"
        before = ["", "", "mkdir src && ", "true || ", "false; ", "cd nowhere && ", "mkdir -p src && ", "(cd src); "]
        after = ["", "", "false", "ls", f"cat {name}", write.replace("value", "other")]
        self.run(self.rng.choice(before) + write + self.rng.choice(after))

    def change(self, name, file):
        scripts = ["sh fix", f"sed -i 3d {name}", f"sed -i s/value/item/ {name}", f"rm {name}", f"mv {name} src/a.py"]
        scripts += [f"echo 'x = 1' >> {name}", f"sort -o {name} {name}", f"ls $(sed -i 1d {name})", f": > {name}"]
        scripts += [f"cat src/b.py | tee {name}", f"cat > {name} <<EOF\n$HOME 1\nEOF", f"find {name} -delete"]
        self.run(self.rng.choice(scripts))

    def change_by_hand(self, name, file):
        file.write_text(self.text(2) + (file.read_text() if file.exists() else ""))
        self.events.append("Go on.")


FOLLOWED = [Workbench.read, Workbench.print, Workbench.edit, Workbench.edit, Workbench.write]
ALL_MOVES = [*FOLLOWED, Workbench.change, Workbench.change, Workbench.change_by_hand]


@pytest.mark.parametrize("has_workspace", [True, False])
def test_random_shell_edits_leave_no_false_view(project, has_workspace):
    confirmed = 0
    for seed in range(int(os.environ.get("SEEDS", 40))):
        (folder := project / str(seed)).mkdir()
        bench = Workbench(folder, seed)
        for _ in range(bench.rng.randint(3, 14)):
            bench.step(ALL_MOVES if has_workspace or seed % 2 else FOLLOWED)
        for path, view in views_in(cut(bench.events, workspace=folder if has_workspace else None)).items():
            assert not (has_workspace and "note" in view.attributes) or "?" in path, seed
            if "note" not in view.attributes:
                assert lines_in(view).items() <= on_disk(folder / path).items(), (seed, path, bench.events)
                confirmed += 1
    assert confirmed >= 20
