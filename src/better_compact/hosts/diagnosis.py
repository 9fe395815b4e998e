"""What `doctor` can tell of any host."""

import re
import shutil

from better_compact.errors import BetterCompactError
from better_compact.hosts.base import Finding, Host
from better_compact.hosts.programs import ask

_VERSION = re.compile(r"\d+\.\d+\.\d+")
_ANSWER_SECONDS = 30


def diagnose(host: Host) -> list[Finding]:
    program = shutil.which(host.program)
    findings = [_version(host, program) if program else Finding(f"`{host.program}` is not on PATH")]
    try:
        if host.is_installed():
            findings += host.check()
        elif program:
            findings.append(Finding(f"Better Compact is not added; `better-compact install {host.name}` adds it"))
    except (BetterCompactError, OSError) as error:
        findings.append(Finding(str(error), f"Correct that, then run `better-compact install {host.name}`."))
    return findings


def _version(host: Host, program: str) -> Finding:
    answer = ask([program, "--version"], seconds=_ANSWER_SECONDS)
    found = None if answer.failed else _VERSION.search(answer.output)
    if not found:
        return Finding(f"{program} does not answer --version", f"Check that {host.title} starts, or install it again.")
    if found[0] == host.tested_version:
        return Finding(f"{program} is {found[0]}, the tested version")
    if _numbers(found[0]) > _numbers(host.tested_version):
        return Finding(f"{program} is {found[0]}, newer than the tested {host.tested_version}")
    return Finding(f"{program} is {found[0]}, older than the tested {host.tested_version}", f"Upgrade {host.title}.")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
