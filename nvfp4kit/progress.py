"""How long jobs report on themselves. The library never prints."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of the stage, the work done and the work in all."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that reports to no one."""
