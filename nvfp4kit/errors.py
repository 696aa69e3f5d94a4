"""The errors that bad input raises. Each message names the input and the cause in one line."""


class NVFP4KitError(Exception):
    """Base of every error that a user can mend."""


class InputError(NVFP4KitError, ValueError):
    """An argument, tensor or text cannot be used."""

    prompt: int | None = None  # the index of the one that `generate` refused


class PromptTooLong(InputError):
    """A prompt leaves no room in the model's context."""


class CalibrationError(InputError):
    """A model cannot be calibrated, though it may still be quantized without data."""


class RecipeError(NVFP4KitError, ValueError):
    """A recipe cannot be found, read or validated."""


class CheckpointError(NVFP4KitError):
    """A model's files are missing, damaged or of a kind that is not supported."""


class OutputError(NVFP4KitError):
    """The output folder cannot be written."""


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut down to fit in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip() if lines else type(error).__name__
