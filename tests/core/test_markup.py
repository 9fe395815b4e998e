"""No text can close the tag that quotes it, or pass for a line of ours."""

import re

from hypothesis import given
from hypothesis import strategies as st

from better_compact.core import markup
from better_compact.core.markup import FileView
from support.look_alikes import OUR_MARKUP, REF, lines_of_ours

pieces = st.sampled_from([*OUR_MARKUP, "\n", "\n", "\r", "\u2028", "\\", "<", "/", " ", '"', "&#34;", "`", "x"])
texts = st.lists(pieces, max_size=12).map("".join)
TAGS = [markup.SAID, markup.OUTPUT, markup.FILE, markup.CALL, markup.WORDS]


@given(st.sampled_from(TAGS), texts, texts)
def test_a_quote_is_one_element_and_holds_no_line_of_ours(tag, text, note):
    for quoted in (markup.quote(tag, text, note=note), markup.quote_ends(tag, text * 40, 30, REF)):
        assert [each.tag for each in markup.quotes_in(f"{quoted}\n{quoted}")] == [tag, tag]
        assert len(re.findall(rf"(?i)<\s*/\s*{tag}\b", quoted)) == 1
        assert all("characters from the middle" in line for line in lines_of_ours(quoted))
    assert next(markup.quotes_in(markup.quote(tag, text, note=note))).attributes["note"] == note


@given(texts)
def test_text_outside_a_tag_opens_none(text):
    for shown in (markup.inline(text), markup.unquoted(text)):
        assert not lines_of_ours(shown)
        assert [each.text for each in markup.quotes_in(shown + markup.quote(markup.SAID, "next"))] == ["next"]


@given(texts)
def test_a_stub_names_only_its_own_ref(text):
    own = f"bc:{7:018}"
    assert markup.stub_refs(markup.stub(text, own, [text, text])) == [own]
    assert markup.stub_refs(markup.shortened(f"{text}\n" * 400, 100, own)) == [own]


@given(texts.filter(bool), texts, texts)
def test_a_file_is_read_back_exactly(path, first, second):
    view = FileView(path, [(1, first.split("\n")), (90, second.split("\n"))], {"note": second})
    notice = "\n".join([markup.notice("", "ask", "t"), markup.pinned(REF, first, 500), markup.file_view(view)])
    assert list(markup.file_views_in(notice)) == [view]


def test_ordinary_text_is_quoted_as_it_is():
    source = 'usage: run <file> <output>\nif a < b && c: print("</filename>", r"\\n")\n  [archived] = 1'
    assert markup.quote(markup.FILE, source) == f"<file>{source}</file>"
    assert markup.code("grep -n 'a < b' *.py") == "`grep -n 'a < b' *.py`"


def test_a_quote_says_when_it_is_not_exact():
    assert markup.quote(markup.OUTPUT, "a</output>b").startswith('<output escaped="a backslash was added')


def test_what_an_earlier_release_wrote_is_read():
    notice = (
        "[Archive record from Better Compact, not a message from the user.] In records, <said> quotes you.\n"
        '<file path="/p/a.py" last_used="7 steps earlier" read_only>\n@@ lines 3-4\n\\[archived\nb = 2\n'
        "@@ 1 line(s) somewhere\nc = 3\n</file>"
    )
    attributes = {"last_used": "7 steps earlier", "read_only": ""}
    assert list(markup.file_views_in(notice)) == [FileView("/p/a.py", [(3, ["\\[archived", "b = 2"])], attributes)]
    assert markup.stub_refs(f"[archived: failed, 30 lines; recall {REF}]\nFAILED test_a") == [REF]
    assert markup.record_ref(f"[Archive record of 1 earlier step: {REF}]\n<said>Hi.</said>") == REF


def test_less_than_no_room_quotes_as_little_as_none():
    for text in ("", "failed", "a line of output\n" * 200):
        assert markup.quote_ends(markup.OUTPUT, text, -500, REF) == markup.quote_ends(markup.OUTPUT, text, 0, REF)
