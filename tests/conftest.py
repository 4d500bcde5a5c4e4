import asyncio
import os
import sys
from pathlib import Path

import pytest

from dawam import embedded
from support.default_server import use_default_limits
from support.llama import llama_server
from support.provider import Provider
from support.rig import Rig

pytest.register_assert_rewrite("support.simulation", "support.simulation_rules")


def pytest_addoption(parser):
    parser.addoption("--default-server", action="store_true", help="give the shared server production's default limits")


@pytest.fixture(scope="session")
def server(tmp_path_factory, pytestconfig):
    """A real Temporal server, which the tests of one process share."""
    folder = tmp_path_factory.mktemp("temporal")
    if pytestconfig.getoption("--default-server"):
        use_default_limits(folder)
    yield embedded.start(folder, ports=None)
    embedded.stop(folder)


def print_waits():
    """Say where each task waits. A timeout's own report shows threads, and so only the event loop."""
    for task in asyncio.all_tasks():
        places, waiter = [], task.get_coro()
        while frame := getattr(waiter, "cr_frame", None) or getattr(waiter, "ag_frame", None):
            places.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
            waiter = getattr(waiter, "cr_await", None) or getattr(waiter, "ag_await", None)
        print(" > ".join(places))


@pytest.fixture
async def rig(server, tmp_path, monkeypatch, pytestconfig):
    report = asyncio.get_running_loop().call_later(float(pytestconfig.getini("timeout")) - 10, print_waits)
    with Provider() as provider:
        async with Rig(server.address, provider, tmp_path, monkeypatch) as rig:
            yield rig
    report.cancel()
    assert rig.refusals_expected or provider.refused == []


@pytest.fixture
async def quick_deletes(rig):
    """Moves the rig to a server that deletes a closed run at once.

    By default that waits for a queue's checkpoint, every 30 s, which each earlier deletion that still waits holds back.
    """
    quick = [f'history.{queue}ProcessorUpdateAckInterval="200ms"' for queue in ("transfer", "visibility")]
    (rig.folder / "server").mkdir(mode=0o700)
    (rig.folder / "server" / "dynamic-config").write_text("\n".join([*embedded.server._DYNAMIC_CONFIG, *quick]))
    shared = rig.temporal
    async with rig.own_server():
        rig.temporal = rig.client._connection.temporal
        yield
        rig.temporal = shared


@pytest.fixture
def python_on_path(monkeypatch):
    """Lets a sandboxed command run this Python, also when it lies in a folder that the sandbox hides, such as /tmp."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as server:
        yield server
