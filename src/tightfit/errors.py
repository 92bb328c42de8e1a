"""Failures that a user can act on. Each message names the cause and the way out."""


class TightfitError(Exception):
    """Shown without a traceback; the command exits with `exit_status`."""

    exit_status = 1


class BadInput(TightfitError):
    """An argument or a file is not what it has to be."""

    exit_status = 2


class DoesNotFit(TightfitError):
    """No plan keeps what was asked for within the machine's memory."""


class EngineError(TightfitError):
    """The engine failed to start, died, or refused a request."""
