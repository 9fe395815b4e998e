"""Codex's rollouts. Its index and its forks hold byte offsets into them, so they are only ever added to."""

from better_compact.files.codex.rollout import Rollout

FILE_TYPE = Rollout
