"""The examples of the README and the manual do what they say."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import jsonschema
import pytest
import typer.main

import dawam
from dawam.embedded.temporal_cli import temporal_binary
from dawam.frontends.cli.main import app
from dawam.session.inputs import inbox
from support.provider import Call, Say

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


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
    path = os.pathsep.join([str(Path(sys.executable).parent), str(temporal_binary().parent), os.environ["PATH"]])

    async def shell(script):
        script = script.replace("KEY=...", f"KEY={rig.provider.key}").replace("invoices", rig.session)
        process = await rig.start("bash", "-ec", script, env={"PATH": path}).ended()
        assert process.code == 0, process.err
        return process.out

    assert "Told: listed" in await shell(f"unset DAWAM_MODEL OPENAI_API_KEY OPENROUTER_API_KEY\n{real_model}")
    assert rig.provider.requests[0].protocol == "messages"
    send, query = temporal_cli.replace("\\\n", "").splitlines()
    async with await rig.worker(task_queue="dawam"):
        await shell(send)
        await rig.client.wait(rig.session, "evt-1")
        assert '"state":"answered"' in await shell(query)


def test_every_dawam_command_in_the_manual_parses():
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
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


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in dawam.__all__ if not re.search(rf"[`.(]{name}\b", manual)] == []


def test_every_page_is_in_the_index():
    index = (ROOT / "docs/README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index] == ["README.md"]


def test_no_install_line_names_the_package_on_an_index():
    """The name `dawam` there is not ours."""
    by_name = re.compile(r"""\b(install|add|uvx|pipx run)( +-\S+)* +['"]?dawam(?![\w/-])|['"`]dawam\[""")
    files = [*PAGES, *ROOT.glob("*.py"), *ROOT.glob("examples/**/*.md")]
    files += [path for top in ROOT.glob("[a-z]*/") if top.name != "tests" for path in top.rglob("*.py")]
    assert [path for path in files if by_name.search(path.read_text())] == []
