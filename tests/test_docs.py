"""The examples of the README and the manual do what they say."""

import json
import os
import re
import shlex
import sys
import textwrap
from pathlib import Path

import jsonschema
import pytest
import typer.main
from starlette.applications import Starlette

import dawam
from dawam.embedded.temporal_cli import temporal_binary
from dawam.frontends.cli.main import app
from dawam.session.inputs import inbox
from support.provider import Call, Say
from support.web import Http, at, listening

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*ROOT.glob("*.md"), *MANUAL]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def console_steps(page):
    """Each command of the page's `console` block, with the text that the page says it prints."""
    (block,) = blocks(page, "console")
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


async def run_shell(rig, script):
    """Run a script as a reader would, with this Python, `dawam` and `temporal` on PATH. Return its stdout."""
    path = os.pathsep.join([str(Path(sys.executable).parent), str(temporal_binary().parent), os.environ["PATH"]])
    script = script.replace("KEY=...", f"KEY={rig.provider.key}")
    script = script.replace("localhost:7233", os.environ["TEMPORAL_ADDRESS"])
    process = await rig.start("bash", "-ec", script, env={"PATH": path}).ended(100)
    assert process.code == 0, process.err
    return process.out


async def check_console(rig, page):
    """Run the page's `console` block in one shell, and compare each command's stdout. `...` stands for any lines."""
    steps, separator = console_steps(page), "END-OF-COMMAND"
    printed = await run_shell(rig, "".join(f"{command}\necho {separator}\n" for command, _ in steps))
    for (command, promised), text in zip(steps, printed.split(f"{separator}\n")[:-1], strict=True):
        pattern = ".*".join(re.escape(part) for part in promised.split("...\n"))
        assert re.fullmatch(pattern, text, re.DOTALL), f"{command} printed: {text}"


def save_programs(rig, page, *names):
    for name, program in zip(names, blocks(page, "python"), strict=True):
        assert f"`{name}`" in (ROOT / page).read_text()
        (rig.workspace / name).write_text(program)


@pytest.mark.slow
async def test_first_agent_answers_and_remembers_with_no_key_and_then_with_a_providers_model(rig):
    page = "docs/guides/first-agent.md"
    save_programs(rig, page, "agent.py", "test_agent.py")
    rig.setenv(DAWAM_MODEL=None, **dict.fromkeys(rig.provider.env))
    async with rig.own_server():
        await check_console(rig, page)
        assert rig.provider.requests == []

        rig.setenv(ANTHROPIC_BASE_URL=rig.provider.url)
        rig.provider.script = [Say("It is.")]
        assert await run_shell(rig, blocks(page, "sh")[-1]) == "answered: It is.\n"
    assert "Is invoice 7 paid?" in rig.provider.requests[0].text


@pytest.mark.slow
async def test_first_agents_own_test_passes(rig):
    save_programs(rig, "docs/guides/first-agent.md", "agent.py", "test_agent.py")
    assert "1 passed" in await run_shell(rig, "pytest test_agent.py")


@pytest.mark.slow
async def test_backend_guide_takes_a_ticket_through_a_webhook_and_an_approval(rig):
    page = "docs/guides/backend.md"
    process = await rig.start(sys.executable, "-c", blocks(page, "python")[0]).ended()
    assert (process.code, process.out) == (0, blocks(page, "text")[0]), process.err


@pytest.mark.slow
async def test_backend_guides_worker_serves_a_client_in_another_process(rig):
    program, worker, *_ = blocks("docs/guides/backend.md", "python")
    async with rig.own_server():
        rig.start(sys.executable, "-c", program.replace("asyncio.run(main())", f"{worker}\nasyncio.run(work())"))
        answer = await (await dawam.Client.connect()).ask("user-ann", "Where is order 7?", interim=True)
    assert (answer.state, answer.text) == ("waiting", "One moment, please.")


@pytest.mark.slow
async def test_backend_guide_keeps_tenants_apart(rig):
    rig.provider.script = [Say("Hello")]
    names, app = {}, Starlette()
    exec(blocks("docs/guides/backend.md", "python")[2], names)
    names["mount_agent"](app, rig.client, lambda request: request.cookies.get("tenant"))
    async with (
        listening(app) as url,
        await rig.worker(),
        Http(f"{url}/agent", cookie="tenant=acme") as owner,
        Http(f"{url}/agent", cookie="tenant=globex") as other,
        Http(f"{url}/agent") as stranger,
    ):
        assert (await owner.ask(rig.session, "Hi"))["text"] == "Hello"
        statuses = [(await caller.get(at(rig.session))).status_code for caller in (owner, other, stranger)]
    assert statuses == [200, 404, 401]


def test_backend_guide_quotes_the_hosted_desk_as_it_is():
    example = (ROOT / "examples/hosted_desk.py").read_text()
    quoted = [
        part.strip() for block in blocks("docs/guides/backend.md", "python")[3:] for part in block.split("\n\n\n")
    ]
    assert quoted
    assert [part for part in quoted if part not in example and textwrap.indent(part, "    ") not in example] == []


@pytest.mark.slow
async def test_terminal_guide_makes_a_file_and_takes_it_back(rig):
    write = Call("Write", {"path": "hello.txt", "content": "Hello\n"})
    rig.provider.script = [Say(calls=[write]), Say("I created hello.txt.")]
    rig.setenv(DAWAM_MODEL=None, OPENAI_API_KEY=None, OPENROUTER_API_KEY=None, ANTHROPIC_API_KEY=None)
    await check_console(rig, "docs/guides/terminal.md")


@pytest.mark.slow
async def test_production_guide_answers_from_a_separate_worker(rig):
    page = "docs/guides/production.md"
    save_programs(rig, page, "billing.py", "app.py")
    rig.provider.script = [Say(calls=[Call("get_invoice", {"number": 7})]), Say("Invoice 7 is paid.")]
    rig.setenv(DAWAM_MODEL=None, ANTHROPIC_API_KEY=None)
    async with rig.own_server():
        await check_console(rig, page)
    assert '"paid": true' in rig.provider.requests[1].text


def model(seen):
    if "JSON Schema" in seen.system:
        return Say('{"name": "Ada"}')
    if seen.turn:
        return Say(f"Told: {seen.new[-1].text}")
    calls = {"Agent": {"task": "Look", "agent": "billing"}, "await_carrier": {"order": 7}}
    calls |= {"get_invoice": {"number": 7}, "Compare": {"paths": ["a", "a"]}, "Bash": {"command": "echo listed"}}
    return Say(calls=[next(Call(name, arguments) for name, arguments in calls.items() if name in seen.tools)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", ['"paid": true']),
        ("docs/python.md", ["A result of Bash\n", "Ada\n"]),
        ("docs/extending.md", ["french bash\n", "Told: listed"]),
        ("docs/waiting.md", ["waiting Told: No result yet", "shipped"]),
        ("docs/subagents.md", ['Told: {"name"']),
        ("docs/finding.md", ["ticket-7 "]),
        ("docs/providers.md", ["HELLO\n"]),
    ],
)
async def test_python_program_runs(rig, page, printed):
    rig.provider.script = model
    (program,) = [block for block in blocks(page, "python") if "asyncio.run" in block]
    # Pages use the same ids, and on a shared server a session would wait for the host of an earlier test.
    async with rig.own_server():
        process = await rig.start(sys.executable, "-c", program).ended()
    assert process.code == 0, process.err
    assert [text for text in printed if text not in process.out] == []


@pytest.mark.slow
@pytest.mark.parametrize(("index", "told"), [(0, '"paid": false'), (2, "3 bytes and 3 bytes")])
async def test_tools_of_the_extending_page_work(rig, index, told):
    rig.provider.script = model
    (rig.workspace / "a").write_text("abc")
    names = {}
    exec(blocks("docs/extending.md", "python")[index], names)
    async with await rig.worker(tools=names["tools"]):
        assert told in (await rig.client.ask(rig.session, "Go")).text


@pytest.mark.slow
async def test_first_shell_examples_run(rig):
    rig.provider.script = model
    real_model, temporal_cli = blocks("README.md", "sh")[2], blocks("docs/interface.md", "sh")[0]

    async def shell(script):
        return await run_shell(rig, script.replace("invoices", rig.session))

    assert "Told: listed" in await shell(f"unset DAWAM_MODEL OPENAI_API_KEY OPENROUTER_API_KEY\n{real_model}")
    assert rig.provider.requests[0].protocol == "messages"
    send, query = temporal_cli.replace("\\\n", "").splitlines()
    async with await rig.worker(task_queue="dawam"):
        await shell(send)
        await rig.client.wait(rig.session, "evt-1")
        assert '"state":"answered"' in await shell(query)


@pytest.mark.slow
def test_every_dawam_command_in_the_manual_parses():
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    lines += [command for page in PAGES if blocks(page, "console") for command, _ in console_steps(page)]
    lines = [line.partition(" 2> ")[0] for line in lines]
    examples = [found[1] for line in lines if (found := re.search(r"(?:^|[ /])dawam ([a-z][^|>&]*)", line))]
    assert len(examples) > 10
    for example in examples:
        name, *arguments = shlex.split(example, comments=True)
        commands[name].make_context(name, arguments)


def test_example_inputs_are_read_and_meet_the_published_schema():
    schema = json.loads((ROOT / "docs/schemas/input.json").read_text())
    (block,) = blocks("docs/interface.md", "json")
    for line in block.splitlines():
        jsonschema.validate(json.loads(line), schema)
        assert not isinstance(inbox.read(line), inbox.Malformed)


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_type_checkers_see_the_names_that_are_exported():
    imported = re.findall(r"from \.([\w.]+) import (\w+) as", (ROOT / "__init__.py").read_text())
    assert {name: module for module, name in imported} == dawam._MODULE_OF
    assert all(getattr(dawam, name) for name in dawam.__all__)


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in dawam.__all__ if not re.search(rf"[`.(]{name}\b", manual)] == []


def test_every_page_is_in_the_index():
    index = (ROOT / "docs/README.md").read_text()
    paths = [page.relative_to(ROOT / "docs").as_posix() for page in MANUAL]
    assert [path for path in paths if f"({path})" not in index] == ["README.md"]


def test_no_install_line_names_the_package_on_an_index():
    """The name `dawam` there is not ours."""
    by_name = re.compile(r"""\b(install|add|uvx|pipx run)( +-\S+)* +['"]?dawam(?![\w/-])|['"`]dawam\[""")
    files = [*PAGES, *ROOT.glob("*.py"), *ROOT.glob("examples/**/*.md")]
    files += [path for top in ROOT.glob("[a-z]*/") if top.name != "tests" for path in top.rglob("*.py")]
    assert [path for path in files if by_name.search(path.read_text())] == []
