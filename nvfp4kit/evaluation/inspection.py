"""`inspect`, which imports torch only if it has to read scales."""

import os

from nvfp4kit.checkpoint.summary import Summary, summarize


def inspect(checkpoint: str | os.PathLike[str], *, check: bool = False) -> Summary:
    """Describe an NVFP4 checkpoint, from any tool, by its headers.

    `check` also reads its scales, and lists in `problems` what a server would load without
    complaint and then compute wrongly. A checkpoint that cannot be described raises.
    """
    summary = summarize(checkpoint)
    if check:
        from nvfp4kit.evaluation.audit import find_problems

        summary.problems = find_problems(checkpoint)
    return summary
