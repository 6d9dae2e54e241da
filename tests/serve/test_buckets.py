"""Base paths in buckets, against a mock on loopback. No other address is contacted."""

import base64
import hashlib
import json
import os
import threading
from datetime import UTC, datetime
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

from outsize.serve import buckets
from outsize.serve.codes import ServingError
from outsize.serve.config import to_location
from outsize.serve.settings import Downloads, ModelSettings, Repositories

PAGE = 2
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


class Bucket(ThreadingHTTPServer):
    """It answers as S3 and Google's XML API do, or as Azure does."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.authorizations, self.modified = {}, set(), LONG_AGO
        self.fails = lambda key, query: False


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        url, bucket = urlsplit(self.path), self.server
        key, query = unquote(url.path).partition("/models")[2][1:], dict(parse_qsl(url.query))
        bucket.authorizations.add(self.headers["Authorization"])
        if bucket.fails(key, query):
            self.reply(403, b"<Error><Code>Down</Code><Token-0>SECRET</Token-0></Error>")
        elif not key:
            self.reply(200, self.listing(query).encode())
        elif key not in bucket.objects:
            self.reply(404, b"")
        else:
            is_same = self.headers["If-Match"] == tag(bucket.objects[key])
            self.reply(200 if is_same else 412, bucket.objects[key])

    def listing(self, query):
        objects, prefix, is_azure = self.server.objects, query.get("prefix", ""), "comp" in query
        names = {key for key in objects if key.startswith(prefix)}
        folders = set()
        if "delimiter" in query:
            inner = {key for key in names if "/" in key[len(prefix) :]}
            folders = {key[: key.index("/", len(prefix)) + 1] for key in inner}
            names -= inner
        start = int(query.get("continuation-token") or query.get("marker") or 0)
        names, text, when = sorted(names | folders), "", self.server.modified
        for key in names[start : start + PAGE]:
            name, data = escape(key), objects.get(key, b"")
            if key in folders:
                outer, inner = ("BlobPrefix", "Name") if is_azure else ("CommonPrefixes", "Prefix")
                text += f"<{outer}><{inner}>{name}</{inner}></{outer}>"
            elif is_azure:
                text += f"""<Blob><Name>{name}</Name><Properties><Etag>{tag(data)}</Etag>
                    <Last-Modified>{format_datetime(when, True)}</Last-Modified><Content-Type/>
                    <Content-Length>{len(data)}</Content-Length></Properties></Blob>"""
            else:
                text += f"""<Contents><Key>{name}</Key><Size>{len(data)}</Size><ETag>{tag(data)}
                    </ETag><LastModified>{when.isoformat()}</LastModified></Contents>"""
        text = f"<Blobs>{text}</Blobs>" if is_azure else "".join(map(str.strip, text.split("\n")))
        if start + PAGE < len(names):
            token = "NextMarker" if is_azure else "NextContinuationToken"
            text += f"<{token}>{start + PAGE}</{token}>"
        return f"<Result>{text}</Result>"

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", tag(body))
        self.send_header("Last-Modified", format_datetime(LONG_AGO, True))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def tag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    with Bucket() as bucket:
        for name in list(os.environ):
            if (
                name.upper().startswith(("AWS", "AZURE", "GOOGLE", "S3_"))
                or "PROXY" in name.upper()
            ):
                monkeypatch.delenv(name)
        account = {"gcs_base_url": bucket.url, "disable_oauth": True, "client_email": ""}
        key = base64.b64encode(b"dummy").decode()
        environment = {
            "HOME": str(tmp_path),
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_ENDPOINT_URL": bucket.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            # Should a library look for a metadata service all the same, it finds only the mock.
            **dict.fromkeys(("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"), bucket.url),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), bucket.url[7:]),
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
                account | {"private_key": "", "private_key_id": ""}
            ),
            "AZURE_STORAGE_CONNECTION_STRING": (
                f"AccountName=dummy;AccountKey={key};BlobEndpoint={bucket.url}/dummy"
            ),
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=bucket.serve_forever, args=[0.01]).start()
        yield bucket
        bucket.shutdown()


@pytest.fixture
def start(stage, bucket, tmp_path):
    def start(url="s3://models/m", **downloads):
        downloads = Downloads(tmp_path / "cache", **{"poll_seconds": 0} | downloads)
        stage.server = stage._start_server(
            [ModelSettings("m", to_location(url, None))], downloads=downloads
        )
        return stage.server

    return start


def cached(tmp_path):
    return sorted(path.read_text() for path in tmp_path.glob("cache/.*/*/*/factor"))


@pytest.mark.parametrize(
    "root", ["s3://models", "gs://models", "az://models", "as://dummy/models", "s3://{}/models"]
)
def test_versions_are_polled_downloaded_and_cleared_away(stage, bucket, start, tmp_path, root):
    bucket.objects |= {f"my m/{n}/factor": b"%d" % n for n in range(1, 12)}
    odd = {"": b"", "assets/": b"", "assets/é 100%25 [a]#?+.txt": b"odd", "assets/empty": b""}
    bucket.objects |= {f"my m/11/{name}": data for name, data in odd.items()}
    server = start(f"{root.format(bucket.url)}/my m/", poll_seconds=0.02)
    assert (stage.predict(), cached(tmp_path)) == (11, ["11"])
    found = {path.name: path.read_bytes() for path in tmp_path.glob("cache/.*/*/11/assets/*")}
    assert found == {"é 100%25 [a]#?+.txt": b"odd", "empty": b""}
    bucket.objects["my m/12/factor"] = b"12"
    stage.until(lambda: stage.predict() == 12 and len(list(tmp_path.glob("cache/.*/*/"))) == 1)
    server.close()
    assert list((tmp_path / "cache").iterdir()) == []


def test_no_outage_unloads_a_good_version(stage, bucket, start, caplog):
    bucket.objects |= {f"m/{n}/factor": b"%d" % n for n in range(1, 6)}
    server = start()
    for bucket.fails in (lambda *_: True, lambda _, query: "continuation-token" in query):
        server.refresh()
        server.refresh()
        assert server.states() == {5: "AVAILABLE"}
    assert caplog.text.count("cannot list") == 1
    bucket.objects["m/6/factor"] = b"6"
    bucket.fails = lambda key, _: key
    server.refresh()
    assert (stage.predict(), server.failure("m", 6)[0]) == (5, "UNAVAILABLE")
    bucket.objects.clear()
    server.refresh()
    assert stage.predict() == 5
    assert "Down" in caplog.text
    assert "SECRET" not in caplog.text


def test_a_version_that_is_being_uploaded_does_not_take_over(stage, bucket, start, tmp_path):
    def upload_more(key, _):
        if key:
            bucket.objects["m/2/rest"] = b"more"

    bucket.objects["m/1/factor"] = b"1"
    server = start(quiet_seconds=0.05)
    bucket.objects["m/2/first"], bucket.modified = b"part", datetime.now(UTC)
    server.refresh()
    assert (stage.predict(), server.failure("m", 2)[0]) == (1, "NOT_FOUND")
    bucket.objects["m/2/factor"], bucket.fails = b"2", upload_more
    server.refresh()
    assert (stage.predict(), server.failure("m", 2)[0]) == (1, "ABORTED")
    assert cached(tmp_path) == ["1"]
    server.refresh()
    assert stage.predict() == 2


@pytest.mark.parametrize("name", ["../../../out", "a/../../../../out", "/out", "factor/out"])
def test_an_objects_name_cannot_lead_out_of_the_cache(stage, bucket, start, tmp_path, name):
    bucket.objects |= {"m/1/factor": b"1", "m/2/factor": b"2", f"m/2/{name}": b"out"}
    server = start()
    assert (stage.predict(), server.states()[2]) == (1, "END")
    assert list(tmp_path.rglob("out")) == []


def test_our_own_check_of_names():
    for key in ("m/1/../x", "m/1//x", "m/2/x", "m/1/a\0"):
        with pytest.raises(OSError, match="leads out of its folder"):
            list(buckets._to_objects(to_location("s3://b/m/1", None), [{"path": key}]))


def test_the_cache_is_bounded(stage, bucket, start):
    bucket.objects |= {"m/1/factor": b"1", "m/1/weights": bytes(600)}
    server = start(max_bytes=1000)
    bucket.objects |= {"m/2/factor": b"2", "m/2/weights": bytes(600)}
    server.refresh()
    code, message = server.failure("m", 2)
    assert (stage.predict(), code) == (1, "RESOURCE_EXHAUSTED")
    assert "--max_model_cache_bytes" in message


def test_a_reload_stays_under_the_operators_urls(bucket, start):
    bucket.objects |= {"m/1/factor": b"1", "m2/1/factor": b"2"}
    server = start()
    for url, message in [("s3://models/m2", "not under"), ("s3://models/m/no", "cannot list")]:
        with pytest.raises(ServingError, match=message):
            server.begin(
                server.service.reload([ModelSettings("m", to_location(url, None))])
            ).result()


def test_a_repository_in_a_bucket_with_a_profiles_credentials(stage, bucket, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        "[default]\naws_access_key_id = fromfile\naws_secret_access_key = dummy\n"
    )
    bucket.objects |= {"m/1/factor": b"1", "m/2/factor": b"2", "b/3/factor": b"3"}
    bucket.objects["m/config.pbtxt"] = b"version_policy { specific { versions: 1 } }"
    stage.server = stage._start_server(
        [],
        repositories=Repositories((to_location("s3://models", None),)),
        downloads=Downloads(tmp_path / "cache", poll_seconds=0),
    )
    assert (stage.predict(), stage.predict(model="b")) == (1, 3)
    assert all("Credential=fromfile/" in each for each in bucket.authorizations)
