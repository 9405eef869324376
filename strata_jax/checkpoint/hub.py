"""A repository on the Hugging Face hub as a folder: its files are read in place until they are downloaded."""

import contextlib
import functools
import hashlib
import logging
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
from huggingface_hub import constants, errors, file_download, hf_api, utils

from strata_jax.checkpoint.gguf_file import shard_names
from strata_jax.checkpoint.storage import LocalFile, StoredFile
from strata_jax.errors import StrataError
from strata_jax.files import OWN_FILE, write_text
from strata_jax.sizes import format_size

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 10  # before the cache is used alone


class Repository:
    """A `Folder`. A GGUF that is complete in the cache is taken from there, even if the hub's is newer."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.offline: str | None = None  # why the hub did not answer, if it did not
        self._cache = _cache_of(repo)
        self._cached = self._cached_ggufs()
        self._remote: dict[str, int] = {}  # sizes
        self.pending: dict[str, _RemoteFile] = {}  # opened, and not yet downloaded
        try:
            with _asking_the_hub():
                self._commit, self._remote = _main_branch(repo)
        except StrataError as error:
            if not self._cached:
                raise StrataError(f"no such file, and {error}") from error
            self.offline = str(error)
            logger.warning("%s: using only the cache, as %s", repo, error)

    @property
    def sizes(self) -> dict[str, int]:
        return self._remote | {name: path.stat().st_size for name, path in self._cached.items()}

    @property
    def snapshot(self) -> Path:
        """Where downloaded files appear."""
        return self._cache / "snapshots" / self._commit

    def names(self) -> list[str]:
        return sorted(self._remote.keys() | self._cached.keys())

    def holds(self, name: str) -> bool:
        return name in self._remote or name in self._cached

    def open(self, name: str) -> StoredFile:
        if not self.holds(name):
            raise StrataError(f"{name} is missing")
        path = self._cached.get(name) or self.snapshot / name
        if path.exists():
            return LocalFile(path)
        url = huggingface_hub.hf_hub_url(self.repo, name, revision=self._commit)
        return self.pending.setdefault(name, _RemoteFile(name, url, self._remote[name], self._cache))

    @contextlib.contextmanager
    def only_looking(self) -> Iterator[None]:
        wanted = dict(self.pending)
        try:
            yield
        finally:
            self.pending = wanted

    def download(self, name: str) -> None:
        with _asking_the_hub():
            # The client takes larger files only through Xet.
            if name in self.pending and self._remote[name] <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                self.pending[name].download_blob()
            path = huggingface_hub.hf_hub_download(self.repo, name, revision=self._commit)
        (self._cache / "refs").mkdir(exist_ok=True)
        write_text(self._cache / "refs" / "main", self._commit, OWN_FILE)  # the client skips this for a given commit
        if name in self.pending:
            self.pending.pop(name).local = LocalFile(Path(path))

    def _cached_ggufs(self) -> dict[str, Path]:
        """All the shards of a model come from one snapshot: the latest that has them all."""
        found = {}
        for snapshot in snapshots(self.repo):
            for path in snapshot.rglob("*.gguf"):
                name = path.relative_to(snapshot).as_posix()
                if all((snapshot / shard).exists() for shard in shard_names(name)):
                    found[name] = path
        return found


def _main_branch(repo: str) -> tuple[str, dict[str, int]]:
    """Its commit, and the size of each file."""
    api = huggingface_hub.HfApi()
    api.model_info(repo, timeout=_SECONDS_TO_ANSWER)  # a listing has no timeout
    tree = api.list_repo_tree(repo, recursive=True)
    sizes = {each.path: each.size for each in tree if isinstance(each, hf_api.RepoFile)}
    if not sizes:
        raise StrataError("that repository on the Hugging Face hub is empty")
    # From a file, as the client has it. A mirror's `model_info` can name a later commit than the one that it holds.
    any_file = huggingface_hub.hf_hub_url(repo, min(sizes, key=sizes.__getitem__))
    return str(huggingface_hub.get_hf_file_metadata(any_file).commit_hash), sizes


def _cache_of(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=repo, repo_type="model"))


def snapshots(repo: str) -> list[Path]:
    """The repository's folders in the cache, oldest first, and that of its main branch last."""
    reference = _cache_of(repo) / "refs" / "main"
    main = reference.read_text("utf-8") if reference.exists() else None
    return sorted(_cache_of(repo).glob("snapshots/*/"), key=lambda path: (path.name == main, path.stat().st_mtime_ns))


def download_pending(repositories: Collection[Repository]) -> None:
    """Download the files that were opened on the hub, if they all fit the disk. They are read from there after."""
    files = [file for each in repositories for file in each.pending.values()]
    if not files:
        return
    needed = sum(file.bytes_to_fetch() for file in files)
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise StrataError(
            f"the download needs {format_size(needed)}, and {cache} has {format_size(free)} free;"
            " make room, or set HF_HUB_CACHE to a folder on another disk"
        )
    logger.info("downloading %s from the Hugging Face hub to %s", format_size(needed), cache)
    for each in repositories:
        for name in list(each.pending):
            each.download(name)


class _RemoteFile:
    """A `StoredFile` that asks the hub for each range, until it has a `local` copy."""

    def __init__(self, name: str, url: str, size: int, cache: Path) -> None:
        self._name = name
        self._url = url
        self._cache = cache
        self.size = size
        self.local: LocalFile | None = None

    @functools.cached_property
    def _blob(self) -> Path:
        """Where the client looks for the contents: under their hash."""
        with _asking_the_hub():
            etag = huggingface_hub.get_hf_file_metadata(self._url).etag
        if not etag or not re.fullmatch(r"[\w-]+", etag):
            raise StrataError(f"the Hugging Face hub gives {self._name} the unusable hash {etag!r:.80}")
        return self._cache / "blobs" / etag

    @property
    def _partial(self) -> Path:
        return self._blob.with_suffix(".incomplete")

    def bytes_to_fetch(self) -> int:
        """Less what an interrupted download has left."""
        held = [path.stat().st_size for path in (self._blob, self._partial) if path.exists()]
        return self.size - max(held, default=0)

    def download_blob(self) -> None:
        """Unlike the client's own download, this one takes up where an earlier process stopped."""
        locks = self._cache.parent / ".locks" / self._cache.name
        for folder in (self._blob.parent, locks):
            folder.mkdir(parents=True, exist_ok=True)
        with utils.WeakFileLock(locks / f"{self._blob.name}.lock"):
            if self._blob.exists():
                return
            with self._partial.open("ab") as file:
                kept = file.tell()
                file_download.http_get(
                    self._url,
                    file,
                    resume_size=kept,
                    headers=utils.build_hf_headers(),
                    expected_size=self.size,
                    displayed_filename=self._name,
                )
            is_sha256 = len(self._blob.name) == 64
            if kept and is_sha256 and _sha256(self._partial) != self._blob.name:  # a crash may have left anything
                self._partial.unlink()
                raise StrataError(f"the interrupted download of {self._name} was damaged, and is deleted; try again")
            self._partial.replace(self._blob)

    def read(self, offset: int, count: int) -> np.ndarray:
        if self.local:
            return self.local.read(offset, count)
        if not count:
            return np.empty(0, np.uint8)
        headers = utils.build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        data = bytearray()
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with _asking_the_hub(), utils.http_stream_backoff("GET", self._url, headers=headers, timeout=timeout) as reply:
            utils.hf_raise_for_status(reply)
            skipped = 0 if reply.status_code == 206 else offset  # some mirrors answer with the whole file
            for piece in reply.iter_bytes():
                data += piece[skipped:]
                skipped = max(0, skipped - len(piece))
                if len(data) >= count and reply.status_code != 206:
                    break
        if len(data) < count:
            raise StrataError(f"the Hugging Face hub sent {len(data)} bytes in place of {count}")
        return np.frombuffer(data, np.uint8, count)

    def gather(self, offsets: np.ndarray, count: int) -> np.ndarray:
        if not self.local:
            raise StrataError(f"{self._name} was opened without downloading it, so its rows cannot be looked up")
        return self.local.gather(offsets, count)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _asking_the_hub() -> Iterator[None]:
    try:
        yield
    except StrataError:
        raise
    except errors.GatedRepoError as error:
        raise StrataError("the Hugging Face hub wants its terms accepted on its page, and `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise StrataError("the Hugging Face hub has no such repository, or only after `hf auth login`") from error
    except Exception as error:  # the client lets its HTTP library's errors through
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StrataError(f"fetching from the Hugging Face hub failed: {reason}") from error
