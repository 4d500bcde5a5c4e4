import asyncio
import json
import os
import socket
import sys
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from dawam.session.errors import BlobError, StoreUnavailableError, UsageError
from dawam.store.blobs import s3
from dawam.store.blobs.base import FolderStore, can_keep_claims, update_blob
from dawam.store.blobs.encryption import EncryptedStore, Keyring
from dawam.store.blobs.s3 import S3Store
from support.s3 import ACCESS_KEY, SECRET_KEY, answering, seaweed

REQUESTS = {"get": ["a/b"], "put": ["a/b", b"x"], "delete": ["a/b"], "keys": ["a"]}


@pytest.fixture(scope="module")
def weed(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    # With no credentials, botocore would look in the user's files and ask the cloud's metadata service.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)


@pytest.fixture
def server(weed, environment, monkeypatch):
    for name, value in weed.items():
        monkeypatch.setenv(name, value)
    return weed


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(s3, "_RETRY_FOR", timedelta(seconds=0.1))


@pytest.fixture
def profile(monkeypatch, tmp_path):
    """Puts a profile with these settings in the place of every variable."""

    def write(**settings):
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL", "REGION"):
            monkeypatch.delenv(f"AWS_{name}", raising=False)
        monkeypatch.setenv("AWS_PROFILE", "team")
        (tmp_path / ".aws").mkdir(exist_ok=True)
        lines = [f"{name} = {value}" for name, value in settings.items()]
        (tmp_path / ".aws" / "config").write_text("\n".join(["[profile team]", *lines]))

    return write


async def errors_of(store, *methods, kind=BlobError):
    requests = [getattr(store, method)(*REQUESTS[method]) for method in methods or REQUESTS]
    errors = await asyncio.gather(*requests, return_exceptions=True)
    assert [type(error) for error in errors] == [kind] * len(errors)
    return list(map(str, errors))


async def test_blobs_are_put_replaced_and_deleted(server):
    store = S3Store(server["DAWAM_STORE"])
    assert await store.get("blobs/one") is None
    for data in (b"", b"first", os.urandom(6_000_000)):
        await store.put("blobs/one", data)
        assert await store.get("blobs/one") == data
    await store.delete("blobs/one")
    await store.delete("blobs/one")
    assert await store.get("blobs/one") is None


async def test_keys_are_those_of_one_folder_under_one_prefix(server):
    store = S3Store("s3://dawam/team one/")
    for key in ("heads/a", "heads/b/c", "headstrong/d"):
        await store.put(key, b"x")
    await S3Store("s3://dawam/team two").put("heads/e", b"x")

    assert sorted(await store.keys("heads")) == ["heads/a", "heads/b/c"]
    assert await store.keys("nothing") == []
    assert await S3Store("s3://dawam").get("team two/heads/e") == b"x"


async def test_missing_bucket_is_not_taken_for_a_missing_key(server):
    for error in await errors_of(S3Store("s3://absent/x"), "get", "keys"):
        assert "s3://absent/x: NoSuchBucket" in error


async def test_refused_credentials_are_reported_and_not_shown(server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-and-wrong")
    for error in await errors_of(S3Store(server["DAWAM_STORE"])):
        assert "SignatureDoesNotMatch" in error
        assert "made-up" not in error


async def test_profile_gives_the_keys_the_region_and_the_endpoint(server, profile):
    keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    profile(endpoint_url=server["AWS_ENDPOINT_URL"], region="eu-west-3", **keys)
    store = S3Store("s3://dawam")
    await store.put("by/profile", b"x")
    assert await store.get("by/profile") == b"x"
    assert store._bucket().config["region"] == "eu-west-3"


async def test_credentials_that_expire_are_renewed(server, profile, tmp_path):
    def issue(secret):
        soon = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        issued = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": secret, "Expiration": soon}
        (tmp_path / "issued").write_text(json.dumps(issued))

    profile(endpoint_url=server["AWS_ENDPOINT_URL"], credential_process=f"cat {tmp_path / 'issued'}")
    store = S3Store("s3://dawam")
    issue("made-up-and-revoked")
    assert "SignatureDoesNotMatch" in (await errors_of(store, "get"))[0]
    issue(SECRET_KEY)
    assert await store.get("nothing/here") is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Unable to locate credentials"),
        ({"credential_process": "false"}, "custom-process"),
        (
            {"sso_start_url": "made-up", "sso_region": "us-east-1", "sso_account_id": 1, "sso_role_name": "r"},
            "SSO Token",
        ),
    ],
)
async def test_lack_of_credentials_is_named(profile, settings, cause):
    with answering("HTTP/1.0 400 Unexpected\r\n\r\n") as address:
        profile(endpoint_url=address, **settings)
        (error,) = await errors_of(S3Store("s3://dawam"), "get")
    assert cause in error and "aws sso login" in error


def test_unknown_profile_is_named(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(UsageError, match=r"absent.*AWS_PROFILE"):
        S3Store("s3://dawam")


async def test_denied_read_names_the_right_to_list(monkeypatch):
    body = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    with answering(f"HTTP/1.0 403 Forbidden\r\n\r\n{body}") as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        assert "s3:ListBucket" in (await errors_of(S3Store("s3://dawam"), "get"))[0]


@pytest.mark.parametrize("kind", ["folder", "bucket"])
@pytest.mark.parametrize("first", [None, b"first "])
async def test_later_writer_sees_what_came_between_its_read_and_its_write(request, tmp_path, kind, first):
    plain = FolderStore(tmp_path) if kind == "folder" else S3Store(request.getfixturevalue("server")["DAWAM_STORE"])
    store, key, seen = EncryptedStore(plain, Keyring({"k": bytes(32)})), f"heads/{uuid.uuid4().hex}", []
    if first:
        await store.put(key, first)

    async def change(old):
        seen.append(old)
        if len(seen) == 1:
            await store.put(key, b"theirs ")
        return (old or b"") + b"ours"

    await update_blob(store, key, change)
    assert (seen, await store.get(key)) == ([first, b"theirs "], b"theirs ours")


async def test_server_without_conditional_puts_gets_plain_ones(monkeypatch, impatient):
    def reply(request):
        if request.command == "GET":
            return "HTTP/1.0 404 Not Found\r\n\r\n<Code>NoSuchKey</Code>"
        if "if-none-match" in request.headers:
            return "HTTP/1.0 501 Not Implemented\r\n\r\n<Code>NotImplemented</Code>"
        plain.append(request.path)
        return 'HTTP/1.0 200 OK\r\nETag: "1"\r\n\r\n'

    plain = []
    with answering(reply) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        await update_blob(S3Store("s3://dawam"), "a/b", lambda _: asyncio.sleep(0, b"x"))
    assert plain == ["/dawam/a/b"]


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
async def test_unreachable_endpoint_is_unavailable_and_named(monkeypatch, impatient, listens):
    monkeypatch.setattr(s3, "_SILENCE", timedelta(seconds=0.2))
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        if listens:
            endpoint.listen()
        address = f"http://127.0.0.1:{endpoint.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        for error in await errors_of(S3Store("s3://dawam"), kind=StoreUnavailableError):
            assert address in error


@pytest.mark.parametrize(
    ("status", "kind"),
    [*((status, StoreUnavailableError) for status in (429, 500, 503)), (400, BlobError), (403, BlobError)],
)
async def test_status_alone_decides_whether_an_error_may_pass(monkeypatch, impatient, status, kind):
    body = "<Error><Code>Odd</Code><Message>HTTP error: upstream status code: 502</Message></Error>"
    with answering(f"HTTP/1.0 {status} Odd\r\n\r\n{body}") as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        for error in await errors_of(S3Store("s3://dawam"), kind=kind):
            assert "s3://dawam: Odd" in error


def failure(status, code):
    return f"HTTP/1.0 {status} No\r\n\r\n<Error><Code>{code}</Code><Message>Not now</Message></Error>"


RETRIED = [
    (400, "RequestTimeout"),
    (400, "RequestTimeoutException"),
    (409, "PriorRequestNotComplete"),
    (400, "ThrottlingException"),
    (403, "SlowDown"),
    (400, "ExpiredToken"),
]


@pytest.mark.parametrize(("status", "code"), RETRIED)
async def test_error_that_botocore_retries_is_retried_and_is_an_outage_if_it_lasts(monkeypatch, status, code):
    replies = [failure(status, code), 'HTTP/1.0 200 OK\r\nETag: "1"\r\n\r\n']
    with answering(lambda _: replies.pop(0) if replies else failure(status, code)) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        store = S3Store("s3://dawam")
        await store.put("a/b", b"x")
        monkeypatch.setattr(s3, "_RETRIES", 1)
        await errors_of(store, kind=StoreUnavailableError)


@pytest.mark.parametrize(("code", "kind"), [("InternalError", StoreUnavailableError), ("AccessDenied", BlobError)])
async def test_delete_that_fails_in_the_body_of_its_answer_is_judged_by_its_code(monkeypatch, impatient, code, kind):
    body = f"<DeleteResult><Error><Key>a/b</Key><Code>{code}</Code><Message>No</Message></Error></DeleteResult>"
    with answering(f"HTTP/1.0 200 OK\r\n\r\n{body}") as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        await errors_of(S3Store("s3://dawam"), "delete", kind=kind)


async def test_credentials_that_s3_calls_expired_are_read_again(profile):
    def reply(request):
        if "Credential=new/" in request.headers["authorization"]:
            return 'HTTP/1.0 200 OK\r\nETag: "1"\r\n\r\n'
        profile(endpoint_url=address, aws_access_key_id="new", aws_secret_access_key="made-up")
        return failure(400, "ExpiredToken")

    with answering(reply) as address:
        profile(endpoint_url=address, aws_access_key_id="old", aws_secret_access_key="made-up")
        await S3Store("s3://dawam").put("a/b", b"x")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "kind"),
    [("Throttling", StoreUnavailableError), ("IDPCommunicationError", StoreUnavailableError), ("Denied", BlobError)],
)
async def test_refusal_of_a_role_is_judged_by_the_same_rules(monkeypatch, profile, tmp_path, code, kind):
    (tmp_path / "token").write_text("made-up")
    body = f"<ErrorResponse><Error><Code>{code}</Code><Message>No</Message></Error></ErrorResponse>"
    with answering(f"HTTP/1.0 400 No\r\n\r\n{body}") as address:
        role = {"role_arn": "arn:aws:iam::123456789012:role/made-up", "web_identity_token_file": tmp_path / "token"}
        profile(region="us-east-1", max_attempts=1, **role)
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        assert code in (await errors_of(S3Store("s3://dawam"), "get", kind=kind))[0]


async def test_large_write_to_a_failing_store_is_unavailable(monkeypatch, impatient):
    with answering("HTTP/1.0 502 Bad Gateway\r\n\r\n<html>A proxy's page</html>") as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with pytest.raises(StoreUnavailableError, match="502 Bad Gateway"):
            await S3Store("s3://dawam").put("a/b", bytes(6_000_000))


@pytest.mark.parametrize("reply", ["", "HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\n<"], ids=["at once", "midway"])
async def test_store_that_hangs_up_is_unavailable(monkeypatch, impatient, reply):
    with answering(reply) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        await errors_of(S3Store("s3://dawam"), "get", "delete", "keys", kind=StoreUnavailableError)


@pytest.mark.parametrize("url", ["s3://", "s3:/dawam", "s3://key:made-up@dawam/x", "s3://dawam/a//b"])
def test_wrong_url_is_refused(url):
    with pytest.raises(UsageError, match="DAWAM_STORE") as error:
        S3Store(url)
    assert "made-up" not in str(error.value)


def test_endpoint_that_is_no_url_is_refused(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:8333")
    with pytest.raises(UsageError, match="AWS_ENDPOINT_URL"):
        S3Store("s3://dawam")


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(UsageError, match=r"\.\[s3\]"):
        S3Store("s3://dawam")


@pytest.mark.slow
async def test_at_most_one_of_many_writers_creates_a_key(server):
    store = S3Store(server["DAWAM_STORE"])
    assert await can_keep_claims(store)
    for _ in range(20):
        key = f"claims/{uuid.uuid4().hex}"
        created = await asyncio.gather(*(store.put_if_absent(key, bytes([writer])) for writer in range(6)))
        assert sum(created) <= 1 and not await store.put_if_absent(key, b"late")
