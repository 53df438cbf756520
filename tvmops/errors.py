"""The failures that tvmops explains to its user, as opposed to its own bugs."""


class TvmopsError(RuntimeError):
    """The request was valid but could not be carried out."""


class InputError(ValueError):
    """The request was not valid."""
