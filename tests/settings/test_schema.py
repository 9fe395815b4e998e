import json

import pytest
from jsonschema import Draft7Validator

from better_compact.settings import checked_values
from better_compact.settings.files import OPENCODE
from better_compact.settings.schema import SCHEMAS, schema_path, schema_text
from support.sandbox import REPO


@pytest.mark.parametrize("name", SCHEMAS)
def test_shipped_schema_is_current(name):
    assert schema_path(name).read_text() == schema_text(name), "Run make docs"
    Draft7Validator.check_schema(json.loads(schema_text(name)))


@pytest.mark.parametrize("key", OPENCODE.values())
def test_schema_and_reader_agree(key):
    validator = Draft7Validator(json.loads(schema_text("opencode")))
    for document in (True, None, -1, 0, 0.5, 7, 7.0, 7.5, 100, 10**9, "max", "ask", "", [], {}):
        for section in reversed(key.split(".")):
            document = {section: document}
        assert validator.is_valid(document) == (not checked_values(document, OPENCODE)[1]), document


def test_every_key_is_in_the_manual():
    manual = (REPO / "docs/settings.md").read_text()
    keys = {key for _, layouts in SCHEMAS.values() for layout in layouts for key in layout.values()}
    bare = {key.removeprefix("compaction.").removeprefix("claudeCode.") for key in keys}
    assert [key for key in bare if f"`{key}`" not in manual] == []
