"""The one exception that a user's mistake raises."""


class StrataError(Exception):
    """A bad file, flag or request. The message names the cause; the command line prints it and exits with 2."""
