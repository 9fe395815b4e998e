"""What a rollout shows of its fixed part. It does not hold the definitions of Codex's own tools."""

import re

from better_compact.analysis.fixed_part import SKILLS, SYSTEM_PROMPT, Source, Switch, Told
from better_compact.analysis.usage import text
from better_compact.core.text import strings_in
from better_compact.core.tokens import estimate_tokens
from better_compact.files.reading import SessionFile
from better_compact.formats import seconds_of

_SKILL = re.compile(r"^- (\S+): .*\(file: (.*?([^/\\]+)[/\\]SKILL\.md)\)$", re.M)
_SKILL_READ = re.compile(r"([\w.-]{1,100})[/\\]+SKILL\.md")
_INSTRUCTIONS = re.compile(r"# AGENTS\.md instructions(?: for (.*))?")
_TURN_OFF = "give its path and enabled = false under [[skills.config]] in config.toml"


def told_by(file: SessionFile) -> Told:
    """Codex repeats these after each summary, so the first of each stands for all."""
    sources, uses = dict[str, Source](), dict[str, float]()
    for entry in file.source.entries:
        if type(payload := entry.get("payload")) is not dict:
            continue
        if entry.get("type") == "session_meta":
            tokens = sum(map(estimate_tokens, strings_in(payload.get("base_instructions"))))
            sources.setdefault(SYSTEM_PROMPT, Source(SYSTEM_PROMPT, tokens))
        is_call, role = text(payload.get("type")).endswith("_call"), payload.get("role")
        for said in strings_in(payload) if is_call or role in ("developer", "user") else ():
            if role == "developer" and said.startswith("<skills_instructions>"):
                for skill in _SKILL.finditer(said):
                    switch = Switch(f"skill {skill[1]}", _TURN_OFF)
                    sources.setdefault(
                        skill[1], Source(SKILLS, estimate_tokens(skill[0]), item=skill[3], switch=switch)
                    )
            elif role == "user" and (opening := _INSTRUCTIONS.match(said)):
                name = f"{opening[1]}/AGENTS.md" if opening[1] else "AGENTS.md"
                sources.setdefault(name, Source(name, estimate_tokens(said)))
            elif role != "developer" and "SKILL.md" in said:
                # A skill is used by reading its file, or by a mention that brings the file.
                uses |= dict.fromkeys(_SKILL_READ.findall(said), seconds_of(entry.get("timestamp")) or 1)
    return Told(list(sources.values()), uses)
