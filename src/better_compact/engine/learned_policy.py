"""The policy for a request, with the window and the calibration that earlier requests have shown."""

from dataclasses import replace

from better_compact.core.calibration import Calibration
from better_compact.core.host_state import HostState
from better_compact.core.options import Options
from better_compact.core.policy import Policy
from better_compact.core.rules import Rule
from better_compact.formats.model_table import UNKNOWN_WINDOW, input_limit, is_assumed, known_window
from better_compact.formats.models import binds_reasoning
from better_compact.store import LastRequest

_USUAL_REPLY = 32_000


def policy_for(options: Options, host: HostState, last: LastRequest | None) -> Policy:
    """With the window and the calibration that the model's earlier requests have led to."""
    if last and last.model != (host.model or ""):
        last = None
    if (window := min(input_limit(host.model, host.window), _learned_window(host, last))) < host.window:
        host = replace(host, window=window)
    if last is None:
        calibration = host.calibration or Calibration()
    else:
        calibration = last.calibration.observe(last.sent, host.usage, last.thoughts) if host.usage else last.calibration
    binds = binds_reasoning(host.model) or Rule.REASONING_BINDS_PREFIX in host.learned_rules
    return Policy(options, host, calibration, binds)


def trigger_of(options: Options, host: HostState) -> int:
    """No smaller first request is cut."""
    return policy_for(options, host, None).trigger


def _learned_window(host: HostState, last: LastRequest | None) -> int:
    """What a refusal has shown holds for as long as the host states the same window for the same model."""
    stated, learned = last.windows if last else (0, 0)
    window, overflow = learned if stated == host.window else host.window, host.overflow
    if overflow and overflow.window:
        reply = min(overflow.window // 4, _USUAL_REPLY) if overflow.reply_tokens is None else overflow.reply_tokens
        return min(window, max(overflow.window - reply, overflow.window // 4))
    if overflow and last and _is_guessed(host):
        return min(window, last.calibration.real(last.sent, last.thoughts))
    return window


def _is_guessed(host: HostState) -> bool:
    return host.window == UNKNOWN_WINDOW or (is_assumed(host.model) and host.window == known_window(host.model))
