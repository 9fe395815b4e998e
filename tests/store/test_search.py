"""What a search finds, in which order, what its hits say, and the index behind it."""

import pickle
import random
import sqlite3
import uuid
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from better_compact import Hit, InvalidInput
from better_compact.formats.conversation import Conversation
from better_compact.formats.detection import format_named
from better_compact.store import EVERYWHERE, Query, search_index
from better_compact.store.folder import FolderStore
from support.agent import Agent
from support.steps import Call, Pause, Prompt, Step, chores, edit, log, read, shell

HASH = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b"
NOTHING = "Nothing archived matches 'which port is used'."


def items_of(*calls):
    messages = []
    for n, call in enumerate(calls):
        use = {"type": "tool_use", "id": f"c{n}", "name": call.name, "input": call.arguments}
        result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": call.output, "is_error": call.failed}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return Conversation(format_named("anthropic"), messages).history.items


def noise(count, start=0):
    return [shell(f"./job {n}", log(n, 20)) for n in range(start, start + count)]


def index_in(home):
    (path,) = home.glob("words-*.sqlite")
    return path


class Indexed:
    def __init__(self, home, *calls):
        self.home, self.archive = home, FolderStore(home).archive
        self.add("main", *calls)

    def add(self, name, *calls):
        self.archive.add(name, items_of(*calls))

    def search(self, text="", within=("main",), limit=10, **filters):
        return self.archive.search(Query(text, **filters), within, limit)

    def best(self, text, **options):
        return self.archive.text(self.search(text, **options)[0].ref, EVERYWHERE)

    def bytes(self):
        return b"".join(path.read_bytes() for path in self.home.rglob("*") if path.is_file())


FINDS = [
    ("Migrating the ledger failed: connections were refused", "why did the ledger migration fail to connect?"),
    ("const maxRetryAttempts = 7", "how many attempts are retried at most"),
    ('{"out": "done\\nthrottling began"}', "when was it throttled"),
    ("HTTPServerPort=8443", "http server port"),
    (f"commit {HASH}", HASH[:7]),
    (f"commit {HASH}", HASH[:10]),
    (f"commit {HASH}", HASH.upper()),
    ("[main 60303ae] Fix it", "60303ae22b998861bce3b28f33eec1be758a213c"),
    ("saved /srv/app/cache_dir/report.final.json", "app/cache_dir/report.final.json"),
    ("数据库在迁移时因为连接超时而失败", "数据库迁移为什么失败"),
    ("数据库在迁移时因为连接超时而失败", "败"),
    ("データベースの移行は接続タイムアウトで失敗しました", "移行が失敗した理由"),
    ("데이터베이스 마이그레이션이 실패했습니다", "마이그레이션 실패"),
    ("ระบบฐานข้อมูลล้มเหลว", "ฐานข้อมูล"),
    ("Соединение с базой данных прервано", "соединения ПРЕРВАНО"),
    ("le déploiement a échoué", "deploiement echoue"),
    ("файл＿имя", "имя＿файл"),
    ("在GetUserName里面出错", "user name"),
    ("half an emoji \ud83d and a\x00nul", "emoji \ud83d"),
    ('say "NEAR(a b)" OR * AND ^x', '"NEAR(a b)" OR *'),
]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """More transcripts than are ever scanned, with what is sought in the oldest."""
    store = Indexed(tmp_path_factory.mktemp("many"), *(shell("./show", f"{log(1, 70)}\n{text}") for text, _ in FINDS))
    store.search("indexed first")
    for n in range(search_index._MANY + 1):
        store.add(f"other-{n}", *noise(6, 6 * n))
    return store


@pytest.mark.parametrize("within", [["main"], None], ids=["one session", "all sessions"])
@pytest.mark.parametrize(("text", "query"), FINDS)
def test_text_is_found_by_a_question_a_name_or_a_part_of_it(many, text, query, within):
    hit = many.search(query, within)[0]
    assert many.archive.text(hit.ref, EVERYWHERE).split("\n")[hit.line - 1] == text


def test_a_wide_search_for_common_words_gives_the_exact_string_and_says_that_it_stopped_counting(many):
    hits = many.search("job 7 wrote batch 3 in 52 ms", None)
    assert hits[0].snippet == "job 7 wrote batch 3 in 52 ms" and hits[0].exact
    assert many.search("wrote batch", None).capped and not many.search("wrote batch").capped


def test_a_wide_search_keeps_to_its_transcripts(many):
    odd = [f"other-{n}" for n in range(1, 40, 2)]
    assert many.search("./job 7", odd)[0].subject.startswith("./job 7")
    assert all(int(hit.subject.split()[1]) // 6 % 2 for hit in many.search("./job 8", odd, limit=100))
    assert many.search("maxRetryAttempts", odd) == []


@settings(max_examples=40)
@given(st.text(min_size=1, max_size=30).filter(str.strip), st.integers(0, 1_700))
def test_any_exact_string_is_found_wherever_passages_end(tmp_path_factory, text, offset):
    output = f"{'x' * offset}{text}{'y' * 900}"
    store = Indexed(tmp_path_factory.mktemp("exact"), Call("z", {}, output))
    (hit,) = store.search(text)
    assert hit.exact and hit.snippet.strip() and output in store.archive.text(hit.ref, EVERYWHERE)


def test_the_exact_string_comes_before_another_case_and_that_before_its_words(tmp_path):
    texts = ["Cache Miss", "cache miss", "miss miss the cache cache"]
    store = Indexed(tmp_path, *(shell(f"./{n}", text) for n, text in enumerate(texts)), *noise(9))
    assert [(hit.snippet, hit.exact) for hit in store.search("Cache Miss")] == list(zip(texts, [1, 1, 0], strict=True))


def test_chinese_words_count_for_more_than_their_characters(tmp_path):
    texts = ["迁移在连接超时后失败了", "移动超过时间，迁就失误，败兴", "时间到了"]
    store = Indexed(tmp_path, *(shell(f"./{n}", text) for n, text in enumerate(texts)), *noise(9))
    assert [hit.snippet for hit in store.search("迁移为什么超时失败")] == texts[:2]


@pytest.mark.parametrize(
    "word",
    [
        lambda chance: str(uuid.UUID(int=chance.getrandbits(128))),
        lambda chance: chance.randbytes(20).hex(),
        lambda chance: str(chance.randrange(10**6)),
        lambda chance: "".join(chr(0x4E00 + chance.randrange(2_000)) for _ in range(9)),
    ],
    ids=["uuids", "hashes", "numbers", "chinese"],
)
def test_the_index_is_smaller_than_even_the_densest_text_and_all_of_that_is_found(tmp_path, word):
    chance = random.Random(1)
    tables = [[word(chance) for _ in range(400)] for _ in range(40)]
    store = Indexed(tmp_path, *(shell(f"./{n}", " ".join(table)) for n, table in enumerate(tables)))
    assert all(sought in store.best(sought) for sought in tables[7][:5])
    assert (index_in(tmp_path)).stat().st_size < store.archive.transcript_path("main").stat().st_size


def test_copies_of_one_file_do_not_crowd_out_other_matches(tmp_path):
    page = "the upload limit is checked before each upload, and the limit is logged\n" + log(1, 5)
    copies = [Call("Read", {"file_path": "a.py", "limit": n}, f"{page}\n{n}") for n in range(8)]
    store = Indexed(tmp_path, *copies, *noise(9), shell("env", f"MAX_UPLOAD_LIMIT=25\n{log(9, 15)}"))
    assert store.search("limit of an upload")[1].snippet == "MAX_UPLOAD_LIMIT=25"


def test_a_call_that_resembles_the_best_hit_still_comes_before_weak_matches(tmp_path):
    command = "grep parser version /home/me/work/shop/services/billing/vendor/modules.txt"
    weak = [shell(f"./job {n}", f"{log(n, 15)}\nversion") for n in range(10)]
    sought, alike = shell(command, "parser v6.1"), shell(f"{command} --count", "found 1 line")
    store = Indexed(tmp_path, sought, *noise(30), alike, *noise(9, 30), *weak)
    assert all(hit.subject.startswith("grep") for hit in store.search("version of the parser")[:2])


def test_a_call_that_failed_comes_before_the_same_that_worked(tmp_path):
    failed = Call("Bash", {"command": "./publish the docs"}, "the server said 404", failed=True)
    store = Indexed(tmp_path, failed, *noise(9), shell("./publish the docs", "200"))
    assert store.best("docs published").endswith("404")


@pytest.mark.parametrize(
    "earlier",
    [
        Call("recall", {"query": "which port is used"}, NOTHING),
        Call("mcp__plugin_better-compact_archive__search", {"query": "which port is used"}, NOTHING),
        shell("better-compact search 'which port is used'", NOTHING),
    ],
)
def test_an_earlier_search_is_not_the_answer(tmp_path, earlier):
    assert (
        Indexed(tmp_path, shell("./up", "port: 8443"), earlier).search("which port is used")[0].snippet == "port: 8443"
    )


def test_a_match_in_the_arguments_gives_the_whole_call(tmp_path):
    store = Indexed(tmp_path, edit("a.py", "x = 1", "grace_period = 45"), *noise(3))
    assert "grace_period = 45" in store.best("how long is the grace period")


CALLS = {
    "read": read("/repo/src/app.py", 1, 3),
    "other": read("/repo/lib/myapp.py", 1, 3),
    "sed": Call("exec_command", {"cmd": "sed -n '1,9p' src/app.py", "workdir": "/repo"}, "lookup 1"),
    "argv": Call("shell", {"command": ["bash", "-lc", "cat ./src/app.py"]}, "lookup 2"),
    "patch": Call("apply_patch", {"input": "*** Begin Patch\n*** Update File: src/app.py\n+lookup"}, "Done."),
    "mention": Call("Write", {"file_path": "/repo/NOTES", "content": "lookup\nis in src/app.py"}, "Written."),
    "heredoc": shell("cat > out.txt <<E\nsrc/app.py\nE", "lookup 3"),
    "mcp": Call("mcp__files__read", {"path": "C:\\repo\\doc\\app.py"}, "lookup 4"),
}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"file": "src/app.py"}, "read sed argv patch"),
        ({"file": "/repo/src/app.py"}, "read sed argv patch"),
        ({"file": "app.py"}, "read sed argv patch mcp"),
        ({"file": "lib/"}, "other"),
        ({"file": "doc/app.py"}, "mcp"),
        ({"tool": "READ"}, "read other mcp"),
        ({"tool": "read", "file": "src/app.py"}, "read"),
        ({"tool": "Rea"}, ""),
    ],
)
@pytest.mark.parametrize("text", ["lookup", ""])
def test_filters_keep_to_a_file_and_a_tool(tmp_path, text, filters, expected):
    store = Indexed(tmp_path, *CALLS.values())
    names = {
        ref: name
        for name, item in zip(CALLS, items_of(*CALLS.values()), strict=True)
        for ref in (item.ref, item.body.ref)
    }
    hits = store.search(text, **filters)
    assert sorted(names[hit.ref] for hit in hits) == sorted(expected.split())
    assert hits.total == len(hits)


def test_a_hit_says_when_and_where_even_after_the_index_is_lost(tmp_path):
    agent = Agent(tmp_path)
    agent.now = 1_800_000_000
    output = f"{log(1, 40)}\nquota exceeded\n{log(2, 3)}\nquota resets at noon"
    turns = [Prompt("Go on."), Step(text="Done.")] * 2 + [Prompt("Deploy."), Step([shell("./deploy eu", output)])]
    agent.play([*turns, *chores(1), Pause(7_200), *chores(20, start=1)])
    for _ in range(2):
        (hit,) = hits = agent.compactor.search("quota", session="main")
        assert (hit.turn, hit.tool, hit.subject, hits.total) == (3, "Bash", "./deploy eu", 1)
        assert 0 <= hit.time - 1_800_000_000 < 60
        assert hit.lines == ((41, "quota exceeded"), (45, "quota resets at noon"))
        for path in tmp_path.glob("*.sqlite"):
            path.unlink()
    assert agent.compactor.run_recall_tool({"query": "when does the quota reset"}, session="main") == (
        f"{hit.ref} line 45 (turn 3, 2027-01-15 08:00 UTC, Bash ./deploy eu)\n"
        "  41: quota exceeded\n"
        "  45: quota resets at noon\n"
        "[1 match. No exact match: these have only some of the words, or have them in another order.]"
    )


def test_a_hit_is_still_four_fields(tmp_path):
    (hit,) = Indexed(tmp_path, shell("ls", "a needle")).search("needle")
    ref, snippet, source, line = hit
    assert hit == Hit(ref, snippet, source, line) == (ref, "a needle", "Bash ls", 1)
    assert list(hit._asdict()) == ["ref", "snippet", "source", "line"]
    assert pickle.loads(pickle.dumps(hit)).subject == "ls"


def test_the_total_counts_past_the_limit_and_pages_agree(tmp_path):
    store = Indexed(tmp_path, *noise(90))
    every = store.search("batch written by a job", limit=500)
    assert len(every) == every.total == store.search("batch written by a job").total == 90
    assert store.search("batch written by a job", limit=80) == every[:80]


def test_no_row_is_blank_and_a_long_line_shows_its_match(tmp_path):
    wide = f"{'filler ' * 300}sought value{' filler' * 300}"
    store = Indexed(tmp_path, shell("./sought", ""), shell("./a", "\n\n sought\n"), shell("./b", wide))
    for query in ("sought", "values sought"):
        hits = store.search(query)
        assert len(hits) == 3 and all("sought" in hit.snippet and len(hit.snippet) <= 200 for hit in hits)


def test_nothing_to_search_for_is_a_mistake(tmp_path):
    with pytest.raises(InvalidInput, match="nothing to search for"):
        Indexed(tmp_path).search(" ")


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: b"\xff" * len(data), lambda data: data[:3_000]])
def test_a_damaged_index_is_rebuilt(tmp_path, damage):
    store = Indexed(tmp_path, shell("ls", "a needle"), *noise(30))
    hits, index = store.search("needles"), index_in(tmp_path)
    index.write_bytes(damage(whole := index.read_bytes()))
    assert store.search("needles") == hits != []
    assert index.stat().st_size == len(whole)


def test_the_index_follows_a_transcript_that_grows_is_torn_or_is_changed(tmp_path):
    store = Indexed(tmp_path, shell("./1", "first needle"))
    path = store.archive.transcript_path("main")
    assert store.search("needles").total == 1
    start = path.read_bytes()
    store.add("main", shell("./2", "second needle"))
    whole = path.read_bytes()
    path.write_bytes(whole[:-5])
    assert store.search("needles").total == 1
    path.write_bytes(whole)
    assert store.search("needles").total == 2
    path.write_bytes(whole.replace(b"first", b"worst"))
    assert [hit.snippet for hit in store.search("needles")] == ["second needle"]
    path.write_bytes(start)
    assert [hit.snippet for hit in store.search("needles")] == ["first needle"]


def test_a_search_works_while_the_index_cannot_be_written(tmp_path, monkeypatch):
    store = Indexed(tmp_path, *noise(1))
    store.archive.index("main")
    monkeypatch.setattr(search_index, "_LOCK_WAIT_SECONDS", 0)
    with closing(sqlite3.connect(index_in(tmp_path))) as other:
        other.execute("BEGIN IMMEDIATE")
        store.add("main", shell("ls", "a needle"))
        store.archive.index("main")
        assert store.best("needles") == "a needle"


def terms_indexed(home):
    """FTS5 stores only how a term differs from the one before it, so a scan of the bytes would not see them all."""
    with closing(sqlite3.connect(index_in(home))) as db:
        db.execute("CREATE VIRTUAL TABLE temp.terms USING fts5vocab (main, words, row)")
        return set(db.execute("SELECT term, doc FROM terms"))


@pytest.mark.parametrize("fate", ["intact", "changed", "deleted"])
def test_erasing_leaves_no_word_in_the_index_and_others_are_still_found(tmp_path, fate):
    store = Indexed(tmp_path, shell("ls", "a needle"), *noise(9))
    store.archive.index("main")
    others, doomed = terms_indexed(tmp_path), store.archive.transcript_path("doomed")
    for n in range(6):
        store.add("doomed", read(f"/vault/qzxplans{n}.txt"), shell("env", "xylophonix 数据"), *noise(9, 9 * n))
        store.search("xylophonix", None)
    store.add("doomed", shell("env", "xylophonix, not yet indexed"))
    assert store.bytes().count(b"xylophonix") > 1
    if fate == "changed":
        doomed.write_bytes(doomed.read_bytes().replace(b"xylophonix", b"x" * 10))
    elif fate == "deleted":
        doomed.unlink()
    store.archive.erase("doomed")
    assert not [word for word in (b"ylophon", b"zxplan", b"doomed", "数".encode()) if word in store.bytes()]
    assert terms_indexed(tmp_path) == (others if fate == "intact" else set())
    assert store.best("needles", within=None) == "a needle"


@pytest.mark.parametrize("use", [lambda store: store.search("needles"), lambda store: store.archive.erase("other")])
def test_the_index_of_an_earlier_release_does_not_linger(tmp_path, use):
    store = Indexed(tmp_path, shell("ls", "a needle"))
    (tmp_path / "words-1.sqlite").write_bytes(b"xylophonix")
    use(store)
    assert b"xylophonix" not in store.bytes()


def test_a_word_in_the_form_that_was_asked_for_comes_before_its_relatives(tmp_path):
    texts = ["the cache is generating it", "the cache generator has it"]
    store = Indexed(tmp_path, *(shell("./job", text) for text in texts))
    assert [store.best(f"{word} cache") for word in ("generating", "generator")] == texts
