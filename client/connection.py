"""Connecting to the Temporal server and the blob store that the configuration names."""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote
from weakref import WeakValueDictionary

from temporalio.client import Client, Interceptor
from temporalio.envconfig import ClientConfig, ClientConnectConfig
from temporalio.service import GrpcCompression, RPCError

from dawam import embedded
from dawam.config import Config
from dawam.embedded.watchdog import start_watchdog, start_with_room
from dawam.session.errors import DawamError, UnknownSessionError, UsageError
from dawam.session.subagents.protocol import check_session_id
from dawam.session.text import clean_json
from dawam.store.blobs.base import BlobStore, FolderStore
from dawam.store.blobs.codec import data_converter
from dawam.store.blobs.encryption import EncryptedStore, Keyring
from dawam.store.blobs.room import wait_for_room
from dawam.store.live.channel import Backend, Channel
from dawam.store.live.folder import FolderBackend
from dawam.store.live.valkey import ValkeyBackend
from dawam.store.log.descendants import ancestors
from dawam.store.log.reader import Logs, SessionView

_CONNECT_SECONDS = 10
_LOOPBACK = ("127.", "localhost:", "[::1]:")
_channels: WeakValueDictionary[tuple[object, ...], Channel] = WeakValueDictionary()


class ServerError(DawamError):
    """Temporal cannot be reached, or refused a request."""


@dataclass(frozen=True)
class Connection:
    config: Config
    temporal: Client
    store: BlobStore
    logs: Logs
    ui: str | None
    _send_locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary, compare=False)
    _delivered: WeakValueDictionary[str, asyncio.Event] = field(default_factory=WeakValueDictionary, compare=False)

    @property
    def live(self) -> Channel:
        """The live channel. Connections of one event loop share it if their settings allow."""
        config = self.config
        key = asyncio.get_running_loop(), config.live or home_of(config), config.encryption_keys, config.stream_interval
        if (channel := _channels.get(key)) is None:
            channel = _channels[key] = Channel(live_backend(config), keyring_of(config), config.stream_interval)
        return channel

    @property
    def address(self) -> str:
        return self.temporal.service_client.config.target_host

    @property
    def is_open_to_all(self) -> bool:
        """Whether this is the home folder's embedded server, and other users and sandboxed commands can reach it."""
        folder = self.config.folder() / "server"
        return embedded.is_at(folder, self.address) and not embedded.is_private(folder)

    def link(self, session: str) -> str | None:
        """The session's page in the Temporal UI, if its address is known."""
        if not self.ui:
            return self.ui
        namespace = quote(self.temporal.namespace, safe="")
        return f"{self.ui.rstrip('/')}/namespaces/{namespace}/workflows/{quote(session, safe='')}"

    async def view(self, session: str, *, with_pending: bool = False) -> SessionView:
        """Read the session as it is now. It need not exist."""
        with self.explaining():
            return await self.logs.view(session, with_pending=with_pending)

    async def existing_view(self, session: str, *, with_pending: bool = False) -> SessionView:
        check_session_id(session)
        view = await self.view(session, with_pending=with_pending)
        if not view.exists:
            raise UnknownSessionError(session)
        return view

    async def ancestors(self, session: str) -> list[str]:
        with self.explaining():
            return [ancestor async for ancestor in ancestors(self.logs, session)]

    def send_lock(self, session: str) -> asyncio.Lock:
        """The lock that makes this connection send a session one signal at a time.

        Temporal dispatches no workflow task while requests are queued for that workflow, so overlapping signals would
        stall the session.
        """
        return self._send_locks.setdefault(session, asyncio.Lock())

    def deliveries(self, session: str) -> asyncio.Event:
        """An event that is set whenever this connection has delivered an input to the session."""
        return self._delivered.setdefault(session, asyncio.Event())

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn Temporal's errors into ServerError."""
        try:
            yield
        except RPCError as error:
            if "limit for signal events" in error.message:
                raise ServerError(
                    "the session's run holds as many inputs as Temporal allows, so this one was not delivered. "
                    "Send it again once a worker has rolled the run over"
                ) from error
            raise ServerError(
                f"the Temporal server at {self.address} failed a request ({error.status.name}): {error.message}"
            ) from error


def temporal_settings() -> ClientConnectConfig:
    # If the SDK reads the environment itself, it panics on any variable that is not UTF-8, and PWD can be one.
    variables = clean_json(dict(os.environ))
    try:
        return ClientConfig.load_client_connect_config(override_env_vars=variables)
    except (RuntimeError, OSError) as error:
        raise UsageError(f"wrong TEMPORAL_ variable or temporal.toml: {error}") from None


def home_of(config: Config) -> Path:
    """The home folder's path. Unlike `Config.folder`, this creates nothing, so it works on a full disk."""
    return config.home.expanduser().absolute()


async def wait_for_room_in_home(config: Config) -> None:
    await wait_for_room(home_of(config))


def keyring_of(config: Config) -> Keyring | None:
    return Keyring.parse(config.encryption_keys.get_secret_value()) if config.encryption_keys else None


def live_backend(config: Config) -> Backend:
    if config.live:
        return ValkeyBackend(config.live.get_secret_value())
    return FolderBackend(home_of(config) / "live")


def open_store(config: Config, store: BlobStore | None = None) -> tuple[BlobStore, Keyring | None]:
    keyring = keyring_of(config)
    return EncryptedStore(store or _named_store(config), keyring), keyring


def _named_store(config: Config) -> BlobStore:
    if not config.store:
        return FolderStore(config.folder("store"))
    if "://" not in (path := config.store.removeprefix("file://")):
        return FolderStore(Path(path).expanduser().absolute())
    from dawam.store.blobs.s3 import S3Store

    return S3Store(config.store)


async def connect(
    config: Config, store: BlobStore | None = None, interceptors: Sequence[Interceptor] = ()
) -> Connection:
    """Connect to the server that `temporalio.envconfig` names, or else to the embedded one, started if need be."""
    settings = temporal_settings()
    named_address, server = settings.get("target_host"), None
    if not named_address:
        await wait_for_room_in_home(config)
    store, keyring = open_store(config, store)
    # The embedded server is checked even if the address names it and it is running. An earlier release may have started
    # it.
    if not named_address or embedded.is_at(config.folder() / "server", named_address):
        server = await start_with_room(config.folder("server"))
        if not named_address:
            settings = ClientConnectConfig(target_host=server.address)
    address = settings["target_host"]
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            temporal = await Client.connect(
                **settings,
                data_converter=data_converter(store, keyring),
                interceptors=interceptors,
                grpc_compression=GrpcCompression.NONE if address.startswith(_LOOPBACK) else GrpcCompression.GZIP,
            )
    except (RuntimeError, ValueError, TimeoutError) as error:
        # The SDK's message has all its nested Rust errors, and the last one is the cause.
        causes = re.findall(r'(?:message|error): "([^"]+)"', str(error)) or [str(error) or "no answer"]
        advice = "Start it, or correct TEMPORAL_ADDRESS. With that unset, Dawam runs a server of its own"
        if server and embedded.is_private(folder := config.folder("server")):
            advice = f"It admits only its owner, and no sandboxed command. See {folder / 'server.log'}"
        raise ServerError(f"cannot reach the Temporal server at {address}: {causes[-1]}\n{advice}") from None
    if server:
        start_watchdog(config.folder("server"), server, temporal.service_client)
    ui = config.ui_url or (server.ui if server else None)
    return Connection(config, temporal, store, Logs(temporal, store), ui)


def borrow(
    client: Client, config: Config, store: BlobStore | None = None, interceptors: Sequence[Interceptor] = ()
) -> Connection:
    """Use the connection and namespace of an application's client.

    Its plugins and interceptors are left out, since a worker would apply them to the session workflow too.
    """
    if not isinstance(client, Client):
        raise UsageError(f"expected a connected temporalio.client.Client, not a {type(client).__name__}")
    store, keyring = open_store(config, store)
    temporal = Client(
        client.service_client,
        namespace=client.namespace,
        data_converter=data_converter(store, keyring),
        interceptors=interceptors,
    )
    return Connection(config, temporal, store, Logs(temporal, store), config.ui_url)
