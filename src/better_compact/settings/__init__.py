"""One settings model for every host. A host's files lie over our global file, field by field.

    source = SettingsSource(pi_files(agent_dir, project))  # or opencode_files, claude_code_files; none for a command
    loaded = source.load()                  # cheap enough for each request: it reads again only after a change
    loaded.settings.policy(window=200_000)  # the engine's terms; also .chosen_preset, and each field of `Settings`
    loaded.problems                         # each names a file and a key; that value is skipped, so tell the person
    loaded.files                            # the files that were read, lowest first
    source.save("preset", "max")            # a field of `Settings`; keeps comments and other keys; returns the file

Installers edit a host's own configuration with `documents.edit_file` and the functions of `jsonc_edits`.
"""

from better_compact.settings.layouts import SettingsFile, claude_code_files, global_file, opencode_files, pi_files
from better_compact.settings.model import Settings
from better_compact.settings.source import Loaded, SettingsSource

__all__ = [
    "Loaded",
    "Settings",
    "SettingsFile",
    "SettingsSource",
    "claude_code_files",
    "global_file",
    "opencode_files",
    "pi_files",
]
