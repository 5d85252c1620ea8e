"""The exception for mistakes that the user can mend."""


class UserError(ValueError):
    """Bad settings, data or folders. Commands print the message alone, with no traceback."""


class Stopped(KeyboardInterrupt):
    """Training received SIGINT or SIGTERM, saved its progress and ended."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal
