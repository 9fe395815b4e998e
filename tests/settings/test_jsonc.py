import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from better_compact import InvalidInput
from better_compact.settings.jsonc import append_item, remove_items, remove_key, set_value
from better_compact.settings.jsonc_parser import loads

KEYS = st.sampled_from(["a", "b", "plugin", "//", "é"])
SCALARS = st.sampled_from([1, -2.5, None, True, "x", "http://a/*b*/", '",]', "\\"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=3)
GAPS = st.sampled_from(["", "", " ", "\n", "\n  ", "\r\n\t", " // note, ]\n", '/* note "} */', "/* note\n*/"])


@st.composite
def written(draw, values):
    """A value, and a text of it with comments and trailing commas wherever they may stand."""

    def text(value):
        if not isinstance(value, dict | list):
            return json.dumps(value)
        if isinstance(value, dict):
            members = [f"{json.dumps(k)}{draw(GAPS)}:{draw(GAPS)}{text(v)}" for k, v in value.items()]
        else:
            members = [text(each) for each in value]
        body = ",".join(draw(GAPS) + member + draw(GAPS) for member in members)
        body += ("," if members and draw(st.booleans()) else "") + draw(GAPS)
        return f"{{{body}}}" if isinstance(value, dict) else f"[{body}]"

    value = draw(values)
    return value, draw(st.sampled_from(["", "\ufeff"])) + draw(GAPS) + text(value) + draw(GAPS)


@given(written(VALUES))
def test_comments_and_trailing_commas_change_nothing(case):
    assert loads(case[1]) == case[0]


@given(written(OBJECTS), VALUES)
def test_a_new_key_leaves_every_other_character_in_order(case, new):
    value, text = case
    edited = set_value(text, ["new", "inner"], new)
    assert loads(edited) == value | {"new": {"inner": new}}
    remaining = iter(edited)
    assert all(letter in remaining for letter in text)
    assert loads(remove_key(edited, ["new"])) == value


@given(written(st.fixed_dictionaries({"plugin": st.lists(SCALARS, max_size=4)})), SCALARS)
def test_items_come_and_go_and_comments_stay(case, unwanted):
    value, text = case
    added = append_item(text, ["plugin"], "ours")
    assert loads(added) == {"plugin": [*value["plugin"], "ours"]}
    assert append_item(added, ["plugin"], "ours") == added
    removed = remove_items(added, ["plugin"], lambda item: item in ("ours", unwanted))
    assert loads(removed) == {"plugin": [item for item in value["plugin"] if item != unwanted]}
    assert removed.count("note") == text.count("note")


@pytest.mark.parametrize(
    "text",
    [
        '{\n  // mine\n  "plugin": [\n    "a" // why\n  ]\n}\n',
        '{\r\n\t"plugin": [\r\n\t\t"a",\r\n\t],\r\n}',
        '{"plugin": ["a", ["b", {}]]}',
        '{\n  "plugin": [\n    // "off"\n  ]\n}',
        '{"plugin": []}',
    ],
)
def test_removing_what_was_appended_gives_the_same_bytes(text):
    added = append_item(text, ["plugin"], "ours")
    assert remove_items(added, ["plugin"], lambda item: item == "ours") == text


def test_a_new_section_follows_the_files_style():
    text = '{\n    "a": 1 // one\n}\n'
    assert set_value(text, ["b", "c"], 2) == '{\n    "a": 1, // one\n    "b": {\n        "c": 2\n    }\n}\n'
    assert set_value("// only a note", ["a"], 1) == '// only a note\n{\n  "a": 1\n}\n'


def test_of_a_repeated_key_the_one_that_counts_is_changed():
    assert loads(set_value('{"a": 1, "a": 2}', ["a"], 3)) == {"a": 3}


@given(st.text(alphabet='{}[]",:/*\\\n a1-', max_size=30))
def test_any_text_is_read_or_refused_with_its_place(text):
    try:
        loads(text)
    except InvalidInput as error:
        assert re.search(r"at line \d+, column \d+", str(error))
        with pytest.raises(ValueError):
            json.loads(text)
