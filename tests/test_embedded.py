# ruff: noqa: ASYNC220
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from dawam import Config, embedded
from dawam.client.connection import connect
from dawam.embedded import gate
from dawam.embedded.server import _free_ports
from dawam.embedded.temporal_cli import temporal_binary
from dawam.session.errors import DawamError

START = (
    "import pathlib, sys; from dawam import embedded; print(embedded.start(pathlib.Path(sys.argv[1]), ports=None).pid)"
)
needs_gate = pytest.mark.skipif(gate.find_obstacle([]) is not None, reason="needs network namespaces")


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "my temporal?#%41"
    for process in processes_in(tmp_path):
        kill(process.pid)


def processes_in(folder):
    """Servers, and their gates and relays."""
    found = psutil.process_iter(["cwd", "cmdline"])
    # A process that ends between the two reads has a folder and no command line.
    inside = [p for p in found if (p.info["cwd"] or "").startswith(str(folder))]
    return [p for p in inside if "start-dev" in (p.info["cmdline"] or ())]


def servers_in(folder):
    return [each for each in processes_in(folder) if each.info["cmdline"][1:3] == ["server", "start-dev"]]


def listening_in(folder):
    """What can be reached from this network namespace."""
    sockets = [each for process in processes_in(folder) for each in process.net_connections()]
    return {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kill(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.kill()
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1)


def free_ports():
    return tuple(_free_ports())


def ports_of(server):
    return int(server.address.rpartition(":")[2]), int(server.ui.rpartition(":")[2])


async def start_workflow(server, name):
    client = await Client.connect(server.address)
    await client.start_workflow("Any", id=name, task_queue="nobody")


async def is_open(server, name):
    client = await Client.connect(server.address)
    return (await client.get_workflow_handle(name).describe()).close_time is None


async def retention(server):
    client = await Client.connect(server.address)
    namespace = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
    return namespace.config.workflow_execution_retention_ttl.ToTimedelta()


@pytest.mark.slow
async def test_server_is_ready_and_private_and_ignores_the_users_settings(folder, tmp_path, monkeypatch):
    settings = tmp_path / ".config" / "temporalio"
    settings.mkdir(parents=True)
    (settings / "temporal.toml").write_text('[profile.default]\napi_key = "made-up"\n')
    (settings / "temporal.yaml").write_text("env:\n  default:\n    tls: 'true'\n    headless: 'true'\n")
    monkeypatch.setenv("PATH", f"{temporal_binary().parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TEMPORAL_TLS", "true")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-canary")
    ports = free_ports()
    assert embedded.running(folder) is None

    server = embedded.start(folder, ports=ports)

    await start_workflow(server, "first")
    assert await retention(server) == timedelta(hours=876000)
    assert ports_of(server) == ports
    assert embedded.running(folder) == embedded.start(folder, ports=None) == server
    process = psutil.Process(server.pid)
    assert {ip for ip, _ in listening_in(folder)} == {"127.0.0.1"}
    assert not {"OPENAI_API_KEY", "TEMPORAL_TLS"} & set(process.environ())
    assert os.getsid(server.pid) != os.getsid(0)
    assert (folder / "temporal.db-wal").exists()
    assert [path for path in [folder, *folder.iterdir()] if path.stat().st_mode & 0o077] == []


@pytest.mark.slow
async def test_killed_server_comes_back_on_its_ports_and_spares_the_process_that_reuses_its_pid(folder):
    first = embedded.start(folder, ports=None)
    await start_workflow(first, "kept")
    kill(first.pid)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as heir:
        (folder / "pid").write_text(str(heir.pid))
        assert embedded.running(folder) is None
        second = embedded.start(folder, ports=free_ports())
    assert heir.returncode == 0
    assert ports_of(second) == ports_of(first)
    assert await is_open(second, "kept")


@pytest.mark.slow
def test_server_waits_for_a_port_that_is_still_being_released(folder, monkeypatch):
    first = embedded.start(folder, ports=None)
    kill(first.pid)
    wait_until(lambda: not processes_in(folder))
    create_server = socket.create_server

    def let_go_once_asked_for(address):
        try:
            return create_server(address)
        except OSError:
            holder.close()
            raise

    with create_server(("127.0.0.1", ports_of(first)[0])) as holder:
        monkeypatch.setattr(socket, "create_server", let_go_once_asked_for)
        assert ports_of(embedded.start(folder, ports=None)) == ports_of(first)


@pytest.mark.slow
async def test_stopped_server_keeps_its_workflows_and_moves_when_its_ports_are_taken(folder):
    assert not embedded.stop(folder)
    first = embedded.start(folder, ports=None)
    await start_workflow(first, "kept")

    assert embedded.stop(folder)
    assert embedded.running(folder) is None
    assert not embedded.stop(folder)

    wait_until(lambda: not processes_in(folder))
    port, ui_port = ports_of(first)
    with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.1", ui_port)):
        second = embedded.start(folder, ports=(port, ui_port))
    assert not {port, ui_port} & set(ports_of(second))
    assert await is_open(second, "kept")
    await start_workflow(second, "new")


@pytest.mark.slow
def test_commands_started_at_once_share_one_server(folder):
    commands = [subprocess.Popen([sys.executable, "-c", START, folder], stdout=subprocess.PIPE) for _ in range(5)]
    pids = {int(command.communicate()[0]) for command in commands}
    assert [server.pid for server in servers_in(folder)] == list(pids)


@pytest.mark.slow
async def test_folders_that_race_for_a_port_each_get_their_own_server(folder):
    ports = free_ports()
    with ThreadPoolExecutor() as pool:
        servers = list(pool.map(lambda name: embedded.start(folder / name, ports=ports), "ab"))

    for name, server in zip("ab", servers, strict=True):
        await start_workflow(server, "the same id")
        assert set(ports_of(server)) <= {port for _, port in listening_in(folder / name)}


@pytest.mark.slow
async def test_next_command_finishes_the_job_of_a_killed_starter(folder):
    with subprocess.Popen([sys.executable, "-c", START, folder], start_new_session=True) as starter:
        wait_until((folder / "temporal.db").exists)
        os.killpg(starter.pid, signal.SIGKILL)
    assert embedded.running(folder) is None

    server = embedded.start(folder, ports=None)

    assert await retention(server) == timedelta(hours=876000)
    assert [each.pid for each in servers_in(folder)] == [server.pid]


@pytest.mark.slow
async def test_server_killed_while_it_makes_its_database_starts_afresh(folder):
    with subprocess.Popen([sys.executable, "-c", START, folder]) as starter:
        wait_until((folder / "temporal.db").exists)
        starter.kill()
    kill(int((folder / "pid").read_text()))

    server = embedded.start(folder, ports=None)

    await start_workflow(server, "first")
    assert await is_open(server, "first")


@pytest.mark.slow
@needs_gate
@pytest.mark.parametrize("victims", [[0], [1], [2], [1, 2]], ids=["server", "relay", "gate", "relay and gate"])
def test_only_the_gate_listens_and_it_ends_together_with_the_relay_and_the_server(folder, victims):
    server = embedded.start(folder, ports=None)
    assert embedded.is_private(folder)
    assert listening_in(folder) == {("127.0.0.1", port) for port in ports_of(server)}
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).parents()[:2]]

    for index in victims:
        processes[index].suspend()
    for index in victims:
        kill(processes[index].pid)

    wait_until(lambda: not processes_in(folder) and not embedded.running(folder))
    wait_until(lambda: not embedded.is_private(folder))


@pytest.mark.slow
@needs_gate
@pytest.mark.parametrize("host", [pytest.param(None, marks=pytest.mark.slow), "localhost"])
async def test_open_server_of_an_earlier_release_is_restarted_on_its_ports(folder, monkeypatch, capfd, host):
    with monkeypatch.context() as released:
        released.setattr(gate, "find_obstacle", lambda _: "it is an earlier release")
        old = embedded.start(folder / "server", ports=None)
    (folder / "server/open.lock").unlink()
    client = await Client.connect(old.address)
    kept = await client.start_workflow("Any", id="kept", task_queue="nobody")
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    if host:
        monkeypatch.setenv("TEMPORAL_ADDRESS", f"{host}:{ports_of(old)[0]}")

    connection = await connect(Config.model_construct(home=folder))

    new = embedded.running(folder / "server")
    assert (new.pid != old.pid, ports_of(new)) == (True, ports_of(old))
    assert embedded.is_private(folder / "server") and not connection.is_open_to_all
    assert (await kept.describe()).close_time is None
    assert capfd.readouterr().err.count("Restarting") == 1
    assert set(json.loads((folder / "server/ready.json").read_text())) == {"address", "ui", "pid"}


@pytest.mark.slow
async def test_without_namespaces_the_server_runs_open_and_says_so_once(rig, folder):
    forbid = 'for kind in user net; do echo 0 >/proc/sys/user/max_${kind}_namespaces || exit; done; exec "$@"'
    confined = ["unshare", "--user", "--map-root-user", "sh", "-c", forbid, "sh"]
    if not shutil.which("unshare") or (await rig.start(*confined, "true").ended()).code:
        pytest.skip("needs a user namespace in which to forbid others")
    rig.setenv(DAWAM_HOME=folder)

    first = await rig.start(*confined, sys.executable, "-c", START, folder / "server").ended()
    assert not (await connect(Config.load())).is_open_to_all, "another server is none of our business"
    rig.setenv(TEMPORAL_ADDRESS=None)
    doctor = await rig.start(*confined, sys.executable, "-P", "-m", "dawam", "doctor").ended()

    assert first.err.count("Warning: Every user") == 1 and "unshare" in first.err and "dawam down" in first.err
    assert (doctor.code, doctor.err, "Every user" in doctor.out) == (0, "", True)
    assert (await connect(Config.load())).is_open_to_all and not embedded.is_private(folder / "server")
    assert embedded.running(folder / "server").pid == int(first.out)


@pytest.mark.slow
def test_damaged_database_is_left_alone_and_the_error_quotes_the_log(folder):
    folder.mkdir()
    (folder / "temporal.db").write_bytes(b"precious" * 1000)

    with pytest.raises(DawamError, match=r"(?s)server\.log, ends:.*not a database"):
        embedded.start(folder, ports=None)
    assert (folder / "temporal.db").read_bytes() == b"precious" * 1000


@pytest.mark.slow
def test_fetch_without_a_network_says_what_to_do_and_leaves_no_binary(tmp_path, monkeypatch, capfd):
    for name in ("PATH", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(DawamError, match=r"cannot fetch .* conda-forge.*TEMPORAL_ADDRESS"):
            temporal_binary()

    assert "Fetching the Temporal server" in capfd.readouterr().err
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["fetch.lock"]


@pytest.mark.live
def test_first_use_fetches_the_server_once(tmp_path, monkeypatch, capfd):
    for name in ("PATH", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with ThreadPoolExecutor() as pool:
        (binary,) = set(pool.map(lambda _: temporal_binary(), range(3)))

    assert b"temporal version" in subprocess.check_output([binary, "--version"])
    assert capfd.readouterr().err.count("Fetching the Temporal server") == 1
    binary.unlink()


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2"])
def test_port_is_taken_whichever_address_its_holder_listens_on(address):
    # Linux lets loopback be bound beside 127.0.0.2, as macOS does beside a server on every address.
    free = free_ports()[0]
    with socket.create_server((address, 0)) as holder:
        taken = holder.getsockname()[1]
        port, ui_port = _free_ports((taken, free))
    assert port != taken and ui_port == free


@pytest.mark.skipif(sys.platform != "linux", reason="reads the range from /proc")
def test_spare_ports_are_none_that_the_system_hands_out_while_the_server_restarts():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    if first < 32_768:
        pytest.skip("this system hands out low ports too")
    assert not [port for _ in range(50) for port in _free_ports() if first <= port <= last]
