"""The side model that the settings ask for."""

import os

from better_compact.errors import InvalidInput
from better_compact.settings.model import Settings
from better_compact.summaries.exchange import Transport
from better_compact.summaries.summarizer import Summarizer
from better_compact.summaries.transports import AnthropicModel, OpenAIModel


def summarizer_for(settings: Settings, lent: Transport | None = None) -> Summarizer | None:
    """The model that the person configured, else the one that a host lends, else none. Keep what it returns.

    Raises InvalidInput for a side model that is configured by halves, or has no key.
    """
    if not (settings.side_provider or settings.side_model or settings.side_base_url):
        return Summarizer(lent, effort=settings.summary_effort) if lent else None
    if not (settings.side_provider and settings.side_model):
        raise InvalidInput("A side model needs both sideModel.provider and sideModel.model in the global settings.")
    key = os.environ.get(settings.side_key_variable) if settings.side_key_variable else None
    if settings.side_key_variable and not key:
        raise InvalidInput("The variable that sideModel.apiKeyEnv names is not set. Set it to the side model's key.")
    kind = AnthropicModel if settings.side_provider == "anthropic" else OpenAIModel
    model = kind(settings.side_model, base_url=settings.side_base_url, api_key=key)
    return Summarizer(model, effort=settings.summary_effort, window=settings.side_window)
