"""Failures that a person can act on. Each message says what happened and what to do."""


class BetterCompactError(Exception):
    """Base of every expected failure."""


class InvalidInput(BetterCompactError, ValueError):
    """An argument, history, file or setting cannot be used as given."""


class DoesNotFit(BetterCompactError):
    """What may never be removed is larger than the room for it."""


class UnknownRef(BetterCompactError, LookupError):
    """The archive holds nothing under this ref."""


class StoreError(BetterCompactError):
    """The store cannot be read or written."""


class SessionInUse(BetterCompactError):
    """Its host has the session open, or wrote to it while we worked."""
