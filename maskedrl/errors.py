"""The exception for mistakes that the user can mend."""


class UserError(ValueError):
    """Bad settings, data or folders. Commands print the message alone, with no traceback."""
