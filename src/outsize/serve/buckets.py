"""List and read objects in S3, Google Cloud Storage and Azure, through obstore.

Every failure is an `OSError` whose `strerror` holds no credential.
"""

import asyncio
import contextlib
import errno
import os
import re
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from outsize.serve.codes import one_line
from outsize.serve.settings import Url

MAX_OBJECTS = 100_000
"""In one version."""

_LISTING_SECONDS = 60
_CHUNK_BYTES = 4 << 20
# A download may take any time, so long as it moves.
_CLIENT = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "24h"}
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=30)}
_AZURE_PARTS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


class Object(NamedTuple):
    name: str
    """Under the folder that was listed."""
    size: int
    tag: str | None
    modified: float


class Buckets:
    def __init__(self) -> None:
        self._stores: dict[str, Any] = {}

    async def list_folder(self, url: Url) -> tuple[list[str], list[Object]]:
        """The names of the folders in it, and its own objects."""
        store = await self._store(url)
        with _failing():
            async with asyncio.timeout(_LISTING_SECONDS):
                found = await store.list_with_delimiter_async(url.key or None)
        folders = [name.rpartition("/")[2] for name in found["common_prefixes"]]
        return folders, list(_to_objects(url, found["objects"]))

    async def list_tree(self, url: Url) -> tuple[Object, ...]:
        """Every file under it, by name. Raises `OSError` with `EINVAL` if one cannot be saved."""
        store = await self._store(url)
        found: list[Object] = []
        with _failing():
            async with asyncio.timeout(_LISTING_SECONDS):
                async for page in store.list(url.key, chunk_size=1000):
                    found += _to_objects(url, page)
                    if len(found) > MAX_OBJECTS:
                        raise OSError(errno.EINVAL, f"it has over {MAX_OBJECTS:,} objects")
        # Some tools mark each folder with an empty object.
        folders = {str(parent) for each in found for parent in Path(each.name).parents}
        return tuple(sorted(each for each in found if each.size or each.name not in folders))

    async def read(self, folder: Url, listed: Object) -> AsyncIterator[bytes]:
        """Just what was listed, or it raises."""
        if not listed.size:
            return
        store, size = await self._store(folder), 0
        options = {"if_match": listed.tag} if listed.tag else {}
        with _failing():
            reply = await store.get_async((folder / listed.name).key, options=options)
            async for chunk in reply.stream(_CHUNK_BYTES):
                if (size := size + len(chunk)) > listed.size:
                    break
                yield chunk
        if size != listed.size:
            raise OSError(errno.EIO, f"{listed.name} does not have the size that was listed")

    async def _store(self, url: Url) -> Any:
        if url.root not in self._stores:
            with _failing():
                self._stores[url.root] = await asyncio.to_thread(_open, url.root)
        return self._stores[url.root]


def _to_objects(folder: Url, found: Any) -> Iterator[Object]:
    start = f"{folder.key}/".lstrip("/")
    for each in found:
        if (key := each["path"]) != folder.key:
            name = key.removeprefix(start)
            if not key.startswith(start) or "\0" in name or {"", ".", ".."} & set(name.split("/")):
                raise OSError(errno.EINVAL, f"the name {key!r} leads out of its folder")
            yield Object(name, each["size"], each["e_tag"], each["last_modified"].timestamp())


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise OSError(errno.ETIMEDOUT, f"no answer within {_LISTING_SECONDS} s") from None
    except Exception as error:  # Those of obstore and boto3 share no base class.
        if isinstance(error, OSError) and error.strerror:
            raise
        # A URL's query may be a signature, and the body of a reply may repeat a token.
        text = str(error).partition("\n\nDebug source")[0]
        code = re.search(r"<Code>(\w+)</Code>", text)
        text = re.sub(r" in [\d.]+\w?s\b(, after .*? - )?", " ", text)  # Or no two would be alike.
        text = re.sub(r"\?\S+", "", re.split(r"[<{]", text)[0]).strip(": \n\ufeff.")
        is_bad_name = "illegal character" in text or "empty path segment" in text
        message = " ".join(one_line(f"{text}: {code[1]}" if code else text).split())
        raise OSError(errno.EINVAL if is_bad_name else errno.EIO, message) from None


def _open(root: str) -> Any:
    """obstore reads each cloud's variables by itself, but for those added here."""
    from obstore import store

    scheme, _, place = root.partition("://")
    host, _, bucket = place.rpartition("/")
    kind: Any
    if scheme == "gs":
        kind, options = store.GCSStore, {}
    elif scheme == "s3":
        kind, options = store.S3Store, _s3_options(host)
    else:
        container, _, domain = bucket.partition("@")
        account = host or domain.partition(".")[0]
        kind, options, bucket = store.AzureStore, _azure_options(account), container
    endpoints = [options.get("endpoint", ""), os.environ.get("AZURE_STORAGE_ENDPOINT", "")]
    is_plain = scheme == "gs" or any(each.startswith("http://") for each in endpoints)
    client = _CLIENT | {"allow_http": is_plain}
    return kind(bucket, client_options=client, retry_config=_RETRIES, **options)


def _s3_options(host: str) -> dict[str, Any]:
    env, options = os.environ, dict[str, Any]()
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT")
    if endpoint := host or next(filter(None, map(env.get, names)), ""):
        scheme = "http" if env.get("S3_USE_HTTPS") == "0" else "https"
        options["endpoint"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    files = (
        env.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        env.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    has_profiles = any(os.path.exists(os.path.expanduser(file)) for file in files)  # noqa: PTH110, PTH111
    if has_profiles and not (env.get("AWS_ACCESS_KEY_ID") or env.get("AWS_SKIP_SIGNATURE")):
        from obstore.auth.boto3 import Boto3CredentialProvider

        options["credential_provider"] = Boto3CredentialProvider(ttl=timedelta(minutes=10))
    return options


def _azure_options(account: str) -> dict[str, Any]:
    env = os.environ
    parts = (p.partition("=") for p in env.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    options = {_AZURE_PARTS[key]: value for key, _, value in parts if key in _AZURE_PARTS}
    others = {
        "account_name": account or env.get("AZURE_STORAGE_ACCOUNT"),
        "account_key": env.get("AZURE_STORAGE_KEY"),
    }
    return options | {key: value for key, value in others.items() if value}
