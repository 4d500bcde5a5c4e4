"""What can be checked of the container files with no Docker engine."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from dawam.activities.llm.providers import PROVIDERS
from dawam.config import Config, parse_duration
from dawam.embedded import server
from dawam.embedded.temporal_cli import temporal_binary
from support.rig import until

ROOT = Path(__file__).parents[1]
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
SERVICES = COMPOSE["services"]
SESSIONS, OPERATIONS, WEB = SERVICES["sessions"], SERVICES["operations"], SERVICES["web"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROVIDER_VARIABLES = {name for each in PROVIDERS.values() for name in (each.key_variable, each.base_variable)}


def mounts(service):
    """Each volume by the folder that it covers."""
    return dict(reversed(volume.rsplit(":", 1)) for volume in service["volumes"])


def command(service):
    """As it is when no variable is set."""
    return re.sub(r"\$\{\w+:\+.*?}", "", service["command"])


def flags(worker):
    _, *words = command(worker).split()
    return dict(zip(words[::2], words[1::2], strict=True))


def test_images_are_pinned_and_the_schema_is_that_of_the_server():
    images = [service["image"] for service in SERVICES.values() if "build" not in service]
    for image in [*images, re.search(r"^ARG BASE=(.*)", DOCKERFILE, re.M)[1]]:
        assert re.fullmatch(r"[\w/-]+:\d+\.\d+[\w.-]*", image)
    assert SERVICES["schema"]["image"].partition(":")[2] == SERVICES["temporal"]["image"].partition(":")[2]


def test_nothing_runs_as_root():
    built = re.findall(r"^USER (.*)", DOCKERFILE, re.M)[-1]
    for service in SERVICES.values():
        user = service.get("user", built) if "build" in service else service["user"]
        assert user.partition(":")[0] not in ("root", "0")
        assert service["cap_drop"] == ["ALL"]


def test_only_temporal_its_ui_and_the_page_are_published_and_on_loopback():
    hosts = {name: {port.split(":")[0] for port in each["ports"]} for name, each in SERVICES.items() if "ports" in each}
    assert hosts == {"temporal": {"127.0.0.1"}, "ui": {"127.0.0.1"}, "web": {"127.0.0.1"}}


def test_commands_share_no_network_with_the_database():
    assert not set(OPERATIONS.get("networks", ["default"])) & set(SERVICES["postgres"]["networks"])


def test_each_service_is_a_job_that_others_wait_for_or_has_a_health_check():
    waits = [each for service in SERVICES.values() for each in service.get("depends_on", {}).items()]
    jobs = {name for name, wait in waits if wait["condition"] == "service_completed_successfully"}
    assert jobs == {name for name, service in SERVICES.items() if "healthcheck" not in service}
    assert jobs == {name for name, service in SERVICES.items() if "restart" not in service}


def test_one_worker_has_the_keys_and_the_other_the_workspace():
    assert SESSIONS["environment"].keys() >= PROVIDER_VARIABLES
    assert not OPERATIONS["environment"].keys() & PROVIDER_VARIABLES
    assert "env_file" not in OPERATIONS
    assert flags(OPERATIONS)["--workspace"] in mounts(OPERATIONS).keys() - mounts(SESSIONS).keys()
    assert flags(SESSIONS)["--operations-queue"] == flags(OPERATIONS)["--task-queue"]


def test_workers_share_the_store_and_each_keeps_its_own_home():
    def volumes(variable):
        return {mounts(worker)[worker["environment"][variable]] for worker in (SESSIONS, OPERATIONS)}

    assert len(volumes("DAWAM_STORE")) == 1
    assert len(volumes("DAWAM_HOME")) == 2
    assert volumes("DAWAM_STORE") | volumes("DAWAM_HOME") <= COMPOSE["volumes"].keys()


@pytest.mark.parametrize("worker", [SESSIONS, OPERATIONS], ids=["sessions", "operations"])
def test_worker_is_set_up_as_dawam_needs(worker):
    known = {f"DAWAM_{field.upper()}" for field in Config.model_fields} | PROVIDER_VARIABLES
    others = {name for name in worker["environment"].keys() - known if not name.startswith("OTEL_")}
    assert others <= {"TEMPORAL_ADDRESS"}
    assert parse_duration(worker["stop_grace_period"]) > Config.model_fields["shutdown_timeout"].default
    assert worker["init"]
    port = worker["environment"]["DAWAM_HEALTH_ADDRESS"].rpartition(":")[2]
    assert worker["healthcheck"]["test"][-1].endswith(f":{port}/readyz")
    assert mounts(worker).keys() <= set(re.search(r"install -d -o dawam (.*)", DOCKERFILE)[1].split())


def test_every_setting_reaches_a_worker_and_the_sandbox_that_of_the_operations():
    passed = SESSIONS["environment"].keys() | OPERATIONS["environment"].keys() | WEB["environment"].keys()
    assert {f"DAWAM_{field.upper()}" for field in Config.model_fields} - passed == set()
    assert "DAWAM_SANDBOX" in OPERATIONS["environment"].keys() - SESSIONS["environment"].keys()
    assert re.search(r"apt-get install .* bubblewrap ", DOCKERFILE)


def test_the_page_reads_what_the_workers_write_and_alone_has_its_token():
    assert flags(WEB)["--task-queue"] == flags(SESSIONS)["--task-queue"]
    assert mounts(WEB) == {WEB["environment"]["DAWAM_STORE"]: mounts(SESSIONS)["/store"]}
    assert {each["environment"]["DAWAM_LIVE"] for each in (SESSIONS, OPERATIONS, WEB)} == {"redis://valkey:6379"}
    assert "DAWAM_ENCRYPTION_KEYS" in WEB["environment"]
    assert not WEB["environment"].keys() & PROVIDER_VARIABLES
    assert [name for name, each in SERVICES.items() if "DAWAM_SERVE_TOKEN" in each.get("environment", ())] == ["web"]
    assert WEB["ports"][0].endswith(f":{flags(WEB)['--port']}")


@pytest.mark.slow
async def test_the_pages_command_passes_its_health_check(rig):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    # A test listens on loopback alone, and on a free port.
    process = rig.spawn(*command(WEB).replace("0.0.0.0", "127.0.0.1").replace("8400", "0").split())
    port = (await until(lambda: re.search(r":(\d+)/#token=", process.out)))[1]
    check = [word.replace("8400", port) for word in WEB["healthcheck"]["test"][1:]]
    assert (await rig.start(*check).ended()).code == 0


def test_build_context_has_the_whole_package_and_nothing_private():
    everything, *rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] != "#"]
    assert everything == "*"
    context = {path for rule in rules for path in ROOT.glob(rule.removeprefix("!"))}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = [ROOT.joinpath(*package.split(".")[1:]) for package in project["tool"]["setuptools"]["packages"]]
    needed = {path for folder in folders for path in folder.glob("*.py")}
    needed |= {ROOT / name for name in ("pyproject.toml", "py.typed", project["project"]["readme"])}
    needed |= set((ROOT / "frontends/web/page").rglob("*"))
    assert context - set(ROOT.glob("LICENSE*")) == needed


@pytest.mark.slow
async def test_namespace_job_sets_a_long_retention_and_can_run_again(tmp_path):
    job = SERVICES["namespace"]
    script = [*job["entrypoint"], job["command"][0].replace("$$", "$")]
    path = f"{temporal_binary().parent}{os.pathsep}{os.defpath}"
    try:
        address = server.start(tmp_path, ports=None).address
        environment = {"PATH": path, "HOME": str(tmp_path), "TEMPORAL_ADDRESS": address, "TEMPORAL_NAMESPACE": "new"}
        for _ in range(2):
            subprocess.run(script, env=environment, check=True, timeout=30)  # noqa: ASYNC221
        client = await Client.connect(address)
        found = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="new"))
    finally:
        server.stop(tmp_path)
    assert found.config.workflow_execution_retention_ttl.ToTimedelta() >= timedelta(days=36500)


@pytest.fixture
def compose(tmp_path):
    """Gives the services as Compose reads them, with this `.env` and override file."""
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose on PATH")

    def compose(variables, override="services: {}"):
        (tmp_path / ".env").write_text(variables)
        (tmp_path / "override.yml").write_text(override)
        files = ["--env-file", tmp_path / ".env", "-f", "docker-compose.yml", "-f", tmp_path / "override.yml"]
        command = ["docker-compose", *files, "config", "--format", "json"]
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        # Its output is a Compose file again, in which a dollar sign is doubled.
        return json.loads(done.stdout.replace("$$", "$"))["services"]

    return compose


def test_password_reaches_the_database_and_its_drivers_as_it_was_written(compose):
    password = 'a "b\\c$d#e@f/g:h%i'
    services = compose(f"POSTGRES_PASSWORD='{password}'\n")
    holders = {
        (name, variable)
        for name, service in services.items()
        for variable, value in service.get("environment", {}).items()
        if value == password
    }
    assert holders == {("postgres", "POSTGRES_PASSWORD"), ("schema", "PGPASSWORD"), ("temporal", "PGPASSWORD")}


def test_override_of_the_manual_turns_the_sandbox_on_and_keeps_the_rest(compose):
    override = re.search(r"```yaml\n(services:.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    assert compose("")["operations"]["environment"]["DAWAM_SANDBOX"] == "false"
    operations = compose("", override)["operations"]
    assert (operations["environment"]["DAWAM_SANDBOX"], operations["cap_drop"]) == ("true", ["ALL"])
    assert {"no-new-privileges:true", "seccomp=unconfined"} <= set(operations["security_opt"])


def test_codec_server_is_on_only_with_its_token(compose):
    assert "--codec" not in compose("")["web"]["command"]
    assert compose("DAWAM_CODEC_TOKEN=made-up-token\n")["web"]["command"][-1] == "--codec"


def test_compose_gives_a_key_to_the_session_worker_alone(compose, tmp_path):
    services = compose(f"ANTHROPIC_API_KEY=made-up-key\nDAWAM_WORKSPACE={tmp_path}/project\n")

    assert [name for name, service in services.items() if "made-up-key" in json.dumps(service)] == ["sessions"]
    (workspace,) = [volume for volume in services["operations"]["volumes"] if volume["target"] == "/workspace"]
    assert (workspace["type"], workspace["source"]) == ("bind", f"{tmp_path}/project")
