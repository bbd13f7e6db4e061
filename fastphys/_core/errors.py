"""The package's own errors."""


class StepError(RuntimeError):
    """A step failed. The message names the time, and the particle or cell."""
