"""A Hub repository as a folder, from which only the files that are read are fetched."""

import glob
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

from loaders.files.folder import FileSnapshot, Folder, matching
from loaders.files.stored_file import download
from loaders.names import listing

# The first that fits an error gives its reason.
_REASONS = {
    errors.GatedRepoError: "it is gated: ask for access on its page, and log in with `hf auth login`",
    errors.RevisionNotFoundError: "it has no revision {revision!r}",
    errors.LocalEntryNotFoundError: "there was no answer, and the cache lacks {files}",
    errors.RepositoryNotFoundError: "there is no such repository, or it is private and you are not logged in",
}


class HubError(FileNotFoundError):
    """The Hub's own error is its cause."""

    @property
    def may_be_misnamed(self) -> bool:
        """False if the repository exists, or if something else stood in the way."""
        unknown = errors.RepositoryNotFoundError | errors.HFValidationError | errors.LocalEntryNotFoundError
        return isinstance(self.__cause__, unknown) and not isinstance(self.__cause__, errors.GatedRepoError)


class Repository(Folder):
    """The files under `prefix` in one commit, which the cache keeps in `snapshot`."""

    def __init__(
        self,
        name: str,
        cache_folder: Path,
        listed: set[str],
        snapshot: FileSnapshot,
        prefix: str = "",
        *,
        is_cut_off: bool,
    ) -> None:
        super().__init__(cache_folder / prefix, snapshot)
        self.name, self.cache_folder, self.listed, self.prefix = name, cache_folder, listed, prefix
        self.is_cut_off = is_cut_off  # from the Hub, and with no listing in the cache to fetch by
        self.names = {file.removeprefix(prefix) for file in listed if file.startswith(prefix)}

    @property
    def commit(self) -> str:
        return self.cache_folder.name

    def sub(self, name: str) -> "Repository":
        prefix = f"{self.prefix}{name}/" if name else self.prefix
        return Repository(
            self.name, self.cache_folder, self.listed, self.snapshot, prefix, is_cut_off=self.is_cut_off
        )

    def has(self, name: str) -> bool:
        return name in self.names

    def glob(self, pattern: str) -> list[str]:
        return matching(self.names, pattern)

    def fetch(self, names: Iterable[str]) -> None:
        absent = self._absent(names)
        if absent and not self.is_cut_off:
            _download(self.name, self.commit, [self.prefix + name for name in absent])

    def obtainable(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        try:
            self.fetch(names)
        except HubError as error:
            if not isinstance(error.__cause__, errors.LocalEntryNotFoundError):
                raise
        return [name for name in names if (self.path / name).is_file()]

    def _absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.has(name) and not (self.path / name).is_file()]


def open_repository(name: str, revision: str | None, subfolder: str, snapshot: FileSnapshot) -> Repository:
    """Offline, it is the commit that the cache has."""
    configs = [Path(subfolder, config).as_posix() for config in ("config.json", "adapter_config.json")]
    cache_folder = _download(name, revision, configs)
    is_cut_off = False
    try:
        listed = {file.path for file in get_cached_repo_tree(name, revision=cache_folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        # The files were cached one by one, and the Hub is out of reach.
        is_cut_off = True
        listed = _known_to_the_cache(name, cache_folder, subfolder)
    return Repository(name, cache_folder, listed, snapshot, is_cut_off=is_cut_off).sub(subfolder)


def _known_to_the_cache(name: str, cache_folder: Path, subfolder: str) -> set[str]:
    """The cached files, and those that nearly every model has, unless the cache knows otherwise."""
    cached = {path.relative_to(cache_folder).as_posix() for path in cache_folder.rglob("*") if path.is_file()}
    usual = [Path(subfolder, file).as_posix() for file in ("generation_config.json", "tokenizer_config.json")]
    if Path(subfolder, "adapter_config.json").as_posix() in cached:
        return cached
    return cached | {
        file for file in usual if try_to_load_from_cache(name, file, revision=cache_folder.name) is None
    }


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    try:
        return download(name, revision, [glob.escape(file) for file in files])
    except Exception as error:  # those of the HTTP client and of Xet have no common base
        known = (
            reason.format(revision=revision, files=listing(files))
            for kind, reason in _REASONS.items()
            if isinstance(error, kind)
        )
        reason = next(known, " ".join(f"{type(error).__name__}: {error}".split()))
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            reason += f" ({' '.join(str(error.__cause__).split())})"
        raise HubError(f"{name} is no folder, and the Hub did not give it: {reason}") from error
