"""A Hub repository as a folder, from which only the files that are read are fetched."""

import glob
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache
from huggingface_hub.utils import tqdm

from loaders.errors import listing
from loaders.files.folder import FileSnapshot, Folder, matching

# Some of these errors are subclasses of later ones, so the first that fits gives the reason.
_REASONS = {
    errors.GatedRepoError: "it is gated: ask for access on its page, and log in with `hf auth login`",
    errors.RevisionNotFoundError: "it has no revision {revision!r}",
    errors.LocalEntryNotFoundError: "there was no answer, and the cache lacks {files}",
    errors.RepositoryNotFoundError: "there is no such repository, or it is private and you are not logged in",
}


class HubError(FileNotFoundError):
    """A download failed. Its `__cause__` is the error that huggingface_hub raised."""

    @property
    def may_be_misnamed(self) -> bool:
        """False if the repository exists, or if something other than its name stood in the way."""
        unknown = errors.RepositoryNotFoundError | errors.HFValidationError | errors.LocalEntryNotFoundError
        return isinstance(self.__cause__, unknown) and not isinstance(self.__cause__, errors.GatedRepoError)


class Repository(Folder):
    """The files under `prefix` in one commit of a repository, which the Hub's cache keeps in `cache_folder`.

    `all_files` lists the whole commit. If `is_cut_off`, the Hub is out of reach and the cache has no listing
    to fetch files by, so none is fetched.
    """

    def __init__(
        self,
        name: str,
        cache_folder: Path,
        all_files: set[str],
        snapshot: FileSnapshot,
        prefix: str = "",
        *,
        is_cut_off: bool,
    ) -> None:
        super().__init__(cache_folder / prefix, snapshot)
        self.name = name
        self.cache_folder = cache_folder
        self.all_files = all_files
        self.prefix = prefix
        self.is_cut_off = is_cut_off
        self.names = {file.removeprefix(prefix) for file in all_files if file.startswith(prefix)}

    @property
    def commit(self) -> str:
        return self.cache_folder.name

    def sub(self, name: str) -> "Repository":
        prefix = f"{self.prefix}{name}/" if name else self.prefix
        return Repository(
            self.name, self.cache_folder, self.all_files, self.snapshot, prefix, is_cut_off=self.is_cut_off
        )

    def has(self, name: str) -> bool:
        return name in self.names

    def glob(self, pattern: str) -> list[str]:
        return matching(self.names, pattern)

    def fetch(self, names: Iterable[str]) -> None:
        uncached = [name for name in names if self.has(name) and not self._is_cached(name)]
        if uncached and not self.is_cut_off:
            _download(self.name, self.commit, [self.prefix + name for name in uncached])

    def obtainable(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        try:
            self.fetch(names)
        except HubError as error:
            is_offline = isinstance(error.__cause__, errors.LocalEntryNotFoundError)
            if not is_offline:
                raise
        return [name for name in names if self._is_cached(name)]

    def _is_cached(self, name: str) -> bool:
        return (self.path / name).is_file()


def open_repository(name: str, revision: str | None, subfolder: str, snapshot: FileSnapshot) -> Repository:
    """Pin `revision` to a commit, and fetch its config. Offline, it is the commit that the cache has."""
    configs = [Path(subfolder, config).as_posix() for config in ("config.json", "adapter_config.json")]
    cache_folder = _download(name, revision, configs)
    is_cut_off = False
    try:
        all_files = {file.path for file in get_cached_repo_tree(name, revision=cache_folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        # The files were cached one by one, and the Hub is out of reach.
        is_cut_off = True
        all_files = _presumed_files(name, cache_folder, subfolder)
    return Repository(name, cache_folder, all_files, snapshot, is_cut_off=is_cut_off).sub(subfolder)


def _presumed_files(name: str, cache_folder: Path, subfolder: str) -> set[str]:
    """The cached files, and those that nearly every whole model has, unless the cache knows them absent."""
    files = {path.relative_to(cache_folder).as_posix() for path in cache_folder.rglob("*") if path.is_file()}
    if Path(subfolder, "adapter_config.json").as_posix() in files:
        return files
    for usual_name in ("generation_config.json", "tokenizer_config.json"):
        file = Path(subfolder, usual_name).as_posix()
        is_unknown_to_cache = try_to_load_from_cache(name, file, revision=cache_folder.name) is None
        if is_unknown_to_cache:
            files.add(file)
    return files


class _DelayedBar(tqdm):
    """A progress bar that shows nothing for files that arrive at once."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["delay"] = 2
        super().__init__(*args, **options)


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    """Download those of `files` that the repository has, and return the cache's folder for the commit."""
    patterns = [glob.escape(file) for file in files]
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, tqdm_class=_DelayedBar
        )
    except Exception as error:  # the errors of the HTTP client and of Xet have no common base
        reason = _reason_for(error, revision, files)
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            reason += f" ({_on_one_line(str(error.__cause__))})"
        raise HubError(f"{name} is no folder, and the Hub did not give it: {reason}") from error
    return Path(folder)


def _reason_for(error: Exception, revision: str | None, files: list[str]) -> str:
    for error_type, reason in _REASONS.items():
        if isinstance(error, error_type):
            return reason.format(revision=revision, files=listing(files))
    return _on_one_line(f"{type(error).__name__}: {error}")


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
