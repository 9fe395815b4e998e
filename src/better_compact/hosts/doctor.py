"""What `doctor` and `install` can tell of any host: its version, and whether an untested one loads the plugin."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from better_compact.core.text import one_line
from better_compact.errors import BetterCompactError
from better_compact.hosts.interface import Finding, Host, LoadTrial
from better_compact.hosts.programs import ask

_VERSION = re.compile(r"\d+\.\d+\.\d+")
_ANSWER_SECONDS, _TRIAL_SECONDS, _EXIT_SECONDS = 30, 90, 10


def diagnose(host: Host) -> list[Finding]:
    program = shutil.which(host.program)
    version = program and _version_of(program)
    findings = [_about_version(host, program, version) if program else Finding(f"`{host.program}` is not on PATH")]
    try:
        if host.is_installed():
            findings += [*host.check(), *_if_untested(host, program, version)]
        elif program:
            findings.append(Finding(f"Better Compact is not added; `better-compact install {host.name}` adds it"))
    except (BetterCompactError, OSError) as error:
        findings.append(Finding(str(error), f"Correct that, then run `better-compact install {host.name}`."))
    return findings


def after_install(host: Host) -> list[Finding]:
    """Empty unless the host's version is one that we have not tested."""
    program = shutil.which(host.program)
    return _if_untested(host, program, program and _version_of(program))


def try_loading(host: Host, program: str, version: str) -> Finding:
    """Starts the real program, with the person's own configuration and no prompt."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log = Path(folder, "log")
        trial = host.load_trial(version, log)
        obstacle = _obstacle(program, trial, log) if trial else "there is no way to ask it"
    if obstacle is None:
        return Finding(f"{host.title} {version} was started, and it loads the plugin.")
    tested = _nearest_tested(host, version)
    return Finding(
        f"It could not be shown that {host.title} {version} loads the plugin: {obstacle}.",
        f"If it does not, nothing is compacted. Upgrade Better Compact, or use {host.title} {tested}.",
    )


def _if_untested(host: Host, program: str | None, version: str | None) -> list[Finding]:
    if not (program and version) or version == _nearest_tested(host, version):
        return []
    return [try_loading(host, program, version)]


def _obstacle(program: str, trial: LoadTrial, log: Path) -> str | None:
    """None if the sign appears. All that the program writes goes to files, which its children cannot hold open."""
    output, errors = log.with_name("output"), log.with_name("errors")

    def written(*paths: Path) -> str:
        return "\n".join(path.read_text("utf-8", "replace") for path in paths if path.exists())

    def verdict() -> tuple[re.Match[str] | None, re.Match[str] | None]:
        text = written(output, errors, log)
        return re.search(trial.sign, text), re.search(trial.refusal, text) if trial.refusal else None

    with output.open("wb") as out, errors.open("wb") as err:
        environment = {**os.environ, **trial.environment}
        process = subprocess.Popen(
            [program, *trial.arguments], stdin=subprocess.PIPE, stdout=out, stderr=err, env=environment, bufsize=0
        )
    deadline = time.monotonic() + _TRIAL_SECONDS
    try:
        with suppress(OSError):
            process.stdin.write(trial.question.encode())  # type: ignore[union-attr]
        while process.poll() is None and not any(verdict()) and time.monotonic() < deadline:
            time.sleep(0.1)
        has_ended = process.poll() is not None
    finally:
        _end(process)
    sign, refusal = verdict()
    if sign:
        return None
    if refusal:
        return one_line(refusal[1], 300).rstrip(".") if refusal.groups() else "it started without it"
    if not has_ended:
        return f"it gave no sign of it in {_TRIAL_SECONDS} seconds"
    last_words = one_line(written(errors).strip().rpartition("\n")[2], 300).rstrip(".")
    return f"it failed ({last_words or process.returncode})" if process.returncode else "it ran without it"


def _end(process: subprocess.Popen[bytes]) -> None:
    """Each host ends with its input, and stops its own children then."""
    try:
        process.communicate(timeout=_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _version_of(program: str) -> str | None:
    answer = ask([program, "--version"], seconds=_ANSWER_SECONDS)
    found = None if answer.failed else _VERSION.search(answer.output)
    return found and found[0]


def _about_version(host: Host, program: str, version: str | None) -> Finding:
    if not version:
        return Finding(f"{program} does not answer --version", f"Check that {host.title} starts, or install it again.")
    tested = _nearest_tested(host, version)
    if version == tested:
        return Finding(f"{program} is {version}, the tested version")
    if _numbers(version) > _numbers(tested):
        return Finding(f"{program} is {version}, newer than the tested {tested}")
    return Finding(f"{program} is {version}, older than the tested {tested}", f"Upgrade {host.title}.")


def _nearest_tested(host: Host, version: str) -> str:
    major = _numbers(version)[0]
    return next((each for each in host.older_tested_versions if _numbers(each)[0] == major), host.tested_version)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
