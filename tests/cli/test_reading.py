"""Looking at sessions, and moving them about as wholes."""

import json

import pytest
from rich.cells import cell_len
from rich.console import Console

from dawam.frontends.cli.render.display import markdown
from dawam.frontends.cli.render.results import result_lines
from dawam.frontends.cli.text import Line
from support.durable import handle, run_id
from support.rig import until


@pytest.mark.slow
async def test_log_status_ls_export_import_and_rm(rig, inline):
    session, child, copy = rig.session, f"{rig.session}-子", f"{rig.session}-copy"

    async def has_new_run():
        return await run_id(rig) != before

    async with await rig.worker():
        await rig.client.ask(session, "bash printf '\033[2J 你好'")
        await rig.client.ask(session, "say Abandoned")
        at = (await rig.items("answer"))[0].seq
        before = await run_id(rig)
        await rig.client.fork(session, at)
        await until(has_new_run)
        await handle(rig).query("status")  # Answered once the new run needs its worker no more.
    assert (await inline("fork", session, "--at", at, "--as", child, "--model", "chat:other")).code == 0

    log, everything = (await inline("log", session)).out, (await inline("log", session, "--all")).out
    assert "\\u001b[2J 你好" in log
    assert ("Abandoned" in log, "Abandoned" in everything) == (False, True)
    lines = (await inline("log", session, "--json", "--all")).out.splitlines()
    assert [json.loads(line)["seq"] for line in lines] == [item.seq for item in await rig.items()]
    chart = [row for row in (await inline("log", session, "--timeline")).out.splitlines() if "│" in row]
    assert [row.split()[0] for row in chart] == ["turn", "Bash:", "turn"]
    assert len(set(map(cell_len, chart))) == 1

    assert json.loads((await inline("status", session, "--json")).out)["state"] == "idle"
    assert f"forked from     {session} at {at}" in (await inline("status", child)).out
    _, parent_row, child_row = (await inline("ls", "--tree")).out.splitlines()
    assert parent_row.split()[:2] == [session, "idle"]
    assert child_row.split()[:3] == ["└─", child, "closed"]

    file = (await inline("export", session, rig.folder)).out.strip()
    assert "exists already" in (await inline("import", file)).err
    assert (await inline("import", file, "--as", copy)).out == f"{copy}\n"
    assert "--force" in (await inline("rm", session)).err
    assert (await inline("rm", session, "--force")).code == 0
    assert {json.loads(row)["session"] for row in (await inline("ls", "--json")).out.splitlines()} == {child, copy}
    assert (await inline("log", copy)).out == log
    assert "你好" in (await inline("log", child)).out


def test_markdown_keeps_lines_and_decodes_nothing_into_an_escape():
    console = Console(width=200, color_system=None)
    with console.capture() as drawn:
        console.print(markdown("a.txt\nb.txt\n\n<http://x/%1b[2J> &#27;[2J \x9b2J [red]r[/red] <b>b</b>"))
    rows = [row.rstrip() for row in drawn.get().splitlines()]
    assert rows[:2] == ["a.txt", "b.txt"]
    assert rows[-1].isprintable()
    assert rows[-1].endswith("[red]r[/red] <b>b</b>")


def test_a_result_is_shown_as_the_model_got_it():
    row = "+10%\r\x1b[1;31m1 failed\x1b[0m\x1b[K"
    shown = {tool: result_lines(Line("head"), tool, f"first\n{row}\nlast", False, None) for tool in ("Bash", "Edit")}
    assert (shown["Bash"][-1].text, str(shown["Edit"][1])) == (f"    {row}", f"    {row}")
