"""The terms on which one request is compacted: from the options, the settings and the request itself."""

from dataclasses import dataclass, replace
from functools import lru_cache

from msgspec import Raw

from better_compact.engine.models import UNKNOWN_WINDOW, known_window, usual_cache_ttl
from better_compact.engine.policy import Policy
from better_compact.formats.http.request import RequestBody, parse
from better_compact.history.tokens import overhead_tokens
from better_compact.hosts.proxy.clients import Client
from better_compact.hosts.proxy.console import Console
from better_compact.settings import Settings, SettingsSource

_LONG_WINDOW = 1_000_000
_MOST_MODELS = 1_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each wins over the settings and over what is known of the model."""

    window: int | None = None
    preset: str | None = None
    cache_ttl: float | None = None
    shadow: bool = False
    project: str


class Terms:
    def __init__(self, options: Options, settings: SettingsSource, console: Console) -> None:
        self._options, self._settings, self._console = options, settings, console
        self._learned: dict[tuple[str | None, bool], int] = {}

    def _settings_now(self) -> Settings:
        loaded = self._settings.load()
        for problem in loaded.problems:
            self._console.warn_once(problem)
        return replace(loaded.settings, preset=self._options.preset) if self._options.preset else loaded.settings

    def policy(self, body: RequestBody, client: Client) -> Policy:
        model = body.model
        stated = self._options.window or (_LONG_WINDOW if client.has_long_window else 0)
        learned = self._learned.get((model, client.has_long_window), UNKNOWN_WINDOW)
        window = min(stated or known_window(model) or UNKNOWN_WINDOW, learned)
        threshold = client.threshold(model, stated)
        if window == UNKNOWN_WINDOW and threshold is None:
            self._console.warn_once(
                f"The window of model {model!r} is not known, so it is compacted only once the provider refuses a "
                "request. Start the proxy with --window TOKENS."
            )
        policy = self._settings_now().policy(
            window=window,
            host_threshold=threshold,
            cache_ttl=body.cache_lifetime or usual_cache_ttl(model),
            model=model,
            way_back=client.way_back,
            overhead=sum(_tokens_in(bytes(piece)) for piece in body.overhead),
        )
        return policy if self._options.cache_ttl is None else replace(policy, cache_ttl=self._options.cache_ttl)

    def learn_window(self, body: RequestBody, client: Client, window: int) -> None:
        if len(self._learned) < _MOST_MODELS:
            self._learned[body.model, client.has_long_window] = window


@lru_cache(maxsize=16)
def _tokens_in(piece: bytes) -> int:
    return overhead_tokens(parse(Raw(piece)))
