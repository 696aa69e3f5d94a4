"""How long jobs report on themselves. The library never prints."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of the stage, the work done and the work in all."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that reports to no one."""


def counter(progress: Progress, stage: str, total: int) -> Callable[[int], None]:
    """Starts a stage. The result is called with each amount of work as it is done."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(stage, done, total)

    advance(0)
    return advance
