"""Files of a model on the Hugging Face hub. What is cached is used without asking the network."""

import errno
import shutil
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from ssd_runtime.checkpoint.errors import HubClosed
from ssd_runtime.errors import InputError


def hub_file(repo: str, filename: str, revision: str | None) -> Path | None:
    """Returns the file's path in the cache, downloading it if need be; None if the model has no such file."""
    try:
        cached = hub.try_to_load_from_cache(repo, filename, revision=revision)
        if cached is not None:  # a path, or the cache's record that the file does not exist
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(repo, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client's transports share no base class
        if any(type(a) is errors.HfHubHTTPError and a.response.status_code == 404 for a in _answers(error)):
            return None  # from a mirror, which sends no error code
        kind = HubClosed if constants.HF_HUB_OFFLINE or _is_refusal(error) else InputError
        raise kind(_explain(error, repo, filename, revision)) from error


def _answers(error: Exception) -> list[errors.HfHubHTTPError]:
    return [each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError)]


def _is_refusal(error: Exception) -> bool:
    return any(
        isinstance(answer, errors.RepositoryNotFoundError) or answer.response.status_code in (401, 403)
        for answer in _answers(error)
    )


def _explain(error: Exception, repo: str, filename: str, revision: str | None) -> str:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    move_cache = "set HF_HOME to a folder that has room and can be written"
    if isinstance(error, errors.GatedRepoError):
        return f"The model {repo} is gated. Ask for access at {constants.ENDPOINT}/{repo}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The model {repo} has no revision {revision!r}. Give a branch, tag or commit."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"There is no folder or Hugging Face model named {repo!r}. Check the spelling; "
            f"if the model is private, {log_in}."
        )
    if _is_refusal(error):
        return (
            f"The hub refused access to {repo!r}. Check the spelling; if the model is private or gated, "
            f"{log_in}."
        )
    code = error.errno if isinstance(error, OSError) else None
    if code in (errno.ENOSPC, errno.EDQUOT) or _is_disk_too_small(error, repo, filename, revision):
        return (
            f"The disk is full: {filename} of {repo} does not fit in {constants.HF_HUB_CACHE}. "
            f"Free some space, or {move_cache}."
        )
    if code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return (
            f"Cannot store {filename} of {repo} in {constants.HF_HUB_CACHE}: it cannot be written. "
            f"Give a folder that holds the model, or {move_cache}."
        )
    cause = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    return (
        f"{filename} of {repo!r} is not cached, and the model hub did not provide it ({cause}). "
        f"Check the name and the connection, or run `hf download {repo} --local-dir DIR` on a connected "
        "machine and give that folder."
    )


def _is_disk_too_small(error: Exception, repo: str, filename: str, revision: str | None) -> bool:
    """Compares the file's size with the free space, for the Xet transport, whose errors carry no errno."""
    if type(error) not in (RuntimeError, OSError):
        return False
    try:
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repo, filename, revision=revision)).size
        return size is not None and size > shutil.disk_usage(constants.HF_HUB_CACHE).free
    except Exception:  # the caller reports the first error
        return False
