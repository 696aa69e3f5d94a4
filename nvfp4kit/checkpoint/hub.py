"""Models on the Hugging Face Hub: their names, their cached copies, and why one cannot be had."""

import difflib
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nvfp4kit.arguments import StrPath
from nvfp4kit.errors import CheckpointError, InputError

# Of the wait for the hub to say whether a cached copy is the newest.
CHECK_SECONDS = 5
_REVISION = r"(?!.*\.\.)\w[\w.+/-]{0,254}"
_HUB_ID = re.compile(rf"(?a:\w[\w.-]*(/\w[\w.-]*)?)(@{_REVISION})?")
_COMMIT = re.compile("[0-9a-f]{40}")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def is_hub_id(model: StrPath) -> bool:
    """Whether `model` can only mean a repository on the hub, as NAME or NAME@REVISION."""
    return isinstance(model, str) and bool(_HUB_ID.fullmatch(model)) and not Path(model).exists()


def split_revision(hub_id: str) -> tuple[str, str | None]:
    name, _, revision = hub_id.partition("@")
    return name, revision or None


def at_revision(model: StrPath, revision: str | None) -> StrPath:
    """NAME@REVISION, or `model` as it is if there is no revision."""
    if revision is None:
        return model
    if not is_hub_id(model):
        raise InputError(f"{model} is a folder, and only a model on the hub has a revision")
    if not re.fullmatch(_REVISION, revision):
        raise InputError(f"a revision is a branch, a tag or a commit, not {revision!r}")
    name, named = split_revision(str(model))
    if named not in (None, revision):
        raise InputError(f"{model} names a revision, and {revision} is another")
    return f"{name}@{revision}"


def download(hub_id: str, more_files: Callable[[Path], list[str]], skipped: list[str]) -> Path:
    """The snapshot's folder, whose name is its commit. A cached one serves if the hub does not.

    It takes the files that match no `skipped` pattern, and then those that `more_files` asks for.
    """
    from huggingface_hub import errors, model_info, snapshot_download
    from tqdm.auto import tqdm

    class _Bar(tqdm):
        """Shown only on a terminal, and only if there is something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": None, "delay": 1, "leave": False})

    def fetch(revision: str | None, offline: bool = False) -> Path:
        options: dict[str, Any] = {"local_files_only": offline, "tqdm_class": _Bar}
        top = Path(snapshot_download(name, revision=revision, ignore_patterns=skipped, **options))
        snapshot_download(name, revision=top.name, allow_patterns=more_files(top), **options)
        return top

    name, revision = split_revision(hub_id)
    cached = None
    try:
        cached = _cached(name, revision)
        if cached is None or _COMMIT.fullmatch(revision or ""):
            return fetch(revision)
        # The client's own check has no time limit, so a silent network would hang it.
        if model_info(name, revision=revision, timeout=CHECK_SECONDS).sha == cached.name:
            return fetch(cached.name)
        cached = None
        return fetch(revision)
    except Exception as error:  # The hub client raises its own, its HTTP library's and OS errors.
        if cached is None or isinstance(error, errors.RevisionNotFoundError):
            raise CheckpointError(_explain(name, revision, error)) from error
    try:
        fetch(cached.name, offline=True)
    except errors.LocalEntryNotFoundError as error:  # transformers caches only what it reads.
        missing = re.search(r"\d+ file\(s\) are missing \(.*?\)\.", str(error))
        detail = missing[0] if missing else "files are missing."
        warnings.warn(f"using the cached {name}, of which {detail}", stacklevel=2)
    return cached


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for config in ("config.json", "adapter_config.json"):
        if isinstance(path := try_to_load_from_cache(name, config, revision=revision), str):
            return Path(path).parent
    return None


def _explain(name: str, revision: str | None, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    page = f"{constants.ENDPOINT}/{name}"
    reason = " ".join(str(getattr(error, "server_message", None) or error).split()).rstrip(".")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: {reason}. Ask for access at {page}, then {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no branch, tag or commit {revision!r}. {page}/tree/main lists them."
    # The hub answers 401 for a name that does not exist, so as not to reveal private ones.
    if isinstance(error, errors.HFValidationError) or status in (401, 404):
        return (
            f"{name} is neither a folder nor a model that you can see on the Hugging Face Hub. "
            f"{_nearest(name)} If it is private or your token is old, {_LOG_IN}."
        )
    wanted = f"{name}@{revision}" if revision else name
    missing = f"{wanted} is not a folder, is not in the cache {constants.HF_HUB_CACHE}, and"
    if constants.HF_HUB_OFFLINE:
        return f"{missing} HF_HUB_OFFLINE is set. Unset it to download the model once."
    advice = "Try again when it can be reached, or give the model's folder."
    if status == 403:
        advice = f"Check the name, and that you or your token may read {page}."
    elif isinstance(error, OSError) and error.errno and status is None:
        advice = "HF_HOME moves the cache."
    reason = f"{reason or type(error).__name__}{f' (HTTP {status})' if status else ''}"
    return f"{missing} could not be downloaded from {constants.ENDPOINT}: {reason}. {advice}"


def _nearest(name: str) -> str:
    """A hint from the folders beside `name` and the models in the cache."""
    from huggingface_hub import constants

    known = [str(path.parent) for path in Path(name).parent.glob("*/config.json")]
    cached = Path(constants.HF_HUB_CACHE).glob("models--*")
    known += [path.name.removeprefix("models--").replace("--", "/") for path in cached]
    near = difflib.get_close_matches(name, set(known) - {name}, 1, cutoff=0.8)
    return f"Did you mean {near[0]}?" if near else "Check the spelling of OWNER/NAME."
