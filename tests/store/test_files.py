"""Files in the blob store: their chunks, their limit and their references."""

import os
import tracemalloc

import pytest

from dawam import File, FilePart, UsageError
from dawam.session.files import safe_name
from dawam.store.blobs import files
from dawam.store.blobs.base import FolderStore
from dawam.store.blobs.encryption import EncryptedStore, Keyring
from dawam.store.blobs.files import keep_files, put_file, put_reference, read_file, referred_file


@pytest.fixture
def store(tmp_path):
    return EncryptedStore(FolderStore(tmp_path), None)


async def stream(*pieces):
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
        yield piece


async def whole(store, file):
    return b"".join([chunk async for chunk in read_file(store, file)])


@pytest.mark.parametrize("data", [b"", b"12345678", b"123456789", b"\xc1dawam\x01 looks encrypted"])
async def test_file_comes_back_as_it_was_however_it_is_cut(store, monkeypatch, data):
    monkeypatch.setattr(files, "CHUNK_BYTES", 4)
    file = await put_file(store, "s", stream(data[:1], b"", data[1:]), "a.bin")
    assert (file.size, await whole(store, file)) == (len(data), data)


@pytest.mark.parametrize(("last", "error"), [(b"x" * 9, "over the limit"), (UsageError("hung up"), "hung up")])
async def test_failed_upload_leaves_nothing_and_spares_an_equal_file(store, monkeypatch, last, error):
    monkeypatch.setattr(files, "CHUNK_BYTES", 4)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 16)
    earlier = await put_file(store, "s", stream(b"123456789"), "a")
    with pytest.raises(UsageError, match=error):
        await put_file(store, "s", stream(b"123456789", last), "a")
    assert sorted(await store.keys("blobs")) == sorted(earlier.chunks)


async def test_reference_holds_for_its_session_alone_and_cannot_be_forged(store):
    file = await put_file(store, "ann", stream(b"private"), "a.txt")
    part = await put_reference(store, "ann", file)
    assert await referred_file(store, "ann", part) == file
    (forged,) = await keep_files(store, "eve", [File(file.to_json())])
    for ref in (part.ref, file.blob[-64:], forged.blob[-64:]):
        with pytest.raises(UsageError, match="no file with its ref was uploaded to this session"):
            await referred_file(store, "eve", FilePart(name="a.txt", ref=ref))


@pytest.mark.parametrize(
    ("file", "media_type"),
    [
        (File(b"%PDF-1.7", "scan", "text/plain"), "application/pdf"),
        (File(b"\xef\xbb\xbf\r\n%PDF-1.4", "bill.pdf"), "application/pdf"),
        (File(b"<html>", "fake.pdf", "application/pdf"), "application/octet-stream"),
        (File(b"a", "a.csv", "text/html\r\nSet-Cookie: a"), "text/csv"),
        (File(b"a", "a", "Text/Plain; charset=utf-8"), "text/plain"),
    ],
)
async def test_media_type_is_well_formed_and_only_a_pdf_counts_as_one(store, file, media_type):
    assert (await keep_files(store, "s", [file]))[0].media_type == media_type


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("Q3 résumé (2).csv", "Q3 résumé (2).csv"),
        *(("../x", "x"), ("/etc/passwd", "passwd"), ("C:\\Users\\a.txt", "a.txt"), ("a/", "a")),
        *(("", "file"), ("..", "file"), ("/", "file"), (".git", "_git"), (" .envrc", "_envrc"), ("-rf", "_rf")),
        *(("a\nb\0\x1b[2J\u202e\ud800", "a_b__[2J__"), ("$(id);`x`", "_(id)__x_")),
        ("é" * 300 + ".csv", "é" * 98 + ".csv"),
    ],
    ids=ascii,
)
def test_any_name_becomes_a_harmless_one(given, name):
    assert safe_name(given) == name == safe_name(name)


@pytest.mark.slow
async def test_large_file_passes_through_an_encrypted_store_in_little_memory(tmp_path):
    store, piece = EncryptedStore(FolderStore(tmp_path), Keyring({"k": os.urandom(32)})), b"readable" * 2**17
    tracemalloc.start()
    try:
        file = await put_file(store, "s", stream(*[piece] * 100), "large")
        assert sum([chunk.count(b"readable") async for chunk in read_file(store, file)]) == 100 * 2**17
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()
    assert b"readable" not in (tmp_path / file.blob).read_bytes()
