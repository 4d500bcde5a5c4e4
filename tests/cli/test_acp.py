"""`dawam acp`, driven by the official package's client."""

import asyncio
import base64
import io
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import acp
import PIL.Image
import pytest
from acp import schema

from dawam import Settings
from dawam.frontends.acp.updates import Updates
from dawam.local.approval_card import UNSANDBOXED
from dawam.store.live import Live
from support.durable import expire
from support.obedient import WAIT, obedient
from support.provider import Call, Fail, Say, bash
from support.rig import until
from support.sandbox import needs_sandbox
from support.strict_hooks import REFUSED, Strict


class Editor:
    """Records what it is told, and answers each request for permission with the next of `choices`."""

    def __init__(self, *choices):
        self.choices, self.updates, self.asked = list(choices), [], []

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.append(tool_call)
        if not self.choices:
            await asyncio.Event().wait()
        kind = self.choices.pop(0)
        chosen = next(one.option_id for one in options if kind in (one.kind, one.option_id))
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id=chosen))

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]

    def said(self, who="agent"):
        return "".join(update.content.text for update in self.of(f"{who}_message_chunk"))

    def statuses(self, call_id):
        return [one.status for one in self.updates if getattr(one, "tool_call_id", None) == call_id and one.status]


@asynccontextmanager
async def opened(editor, *flags):
    command = [sys.executable, "-P", "-m", "dawam", "acp", *flags]
    async with acp.spawn_agent_process(editor, *command, env=dict(os.environ), cwd="/") as (agent, _):
        assert (await agent.initialize(protocol_version=1)).agent_capabilities.load_session
        yield agent


async def new(rig, agent, servers=()):
    rig.session = (await agent.new_session(cwd=str(rig.workspace), mcp_servers=list(servers))).session_id


async def prompt(rig, agent, *blocks):
    blocks = [schema.TextContentBlock(text=one) if isinstance(one, str) else one for one in blocks]
    return (await agent.prompt(session_id=rig.session, prompt=blocks)).stop_reason


def image():
    PIL.Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    return schema.ImageContentBlock(data=base64.b64encode(png.getvalue()).decode(), mime_type="image/png")


async def test_edit_is_shown_as_a_diff_and_each_permission_is_heeded(rig):
    edit = Call("Edit", {"path": "a.py", "old": "1", "new": "2"})
    steps = [Say("Looking.", calls=[edit]), *(Say(calls=[bash(f"touch {name}")]) for name in "xyy"), Say("Done ```")]
    rig.provider.script = lambda seen: steps[seen.turn]
    (rig.workspace / "a.py").write_text("a = 1\n")
    editor = Editor("allow_once", "reject_once", "allow_always")
    async with opened(editor, "--ask", "Bash") as agent:
        await new(rig, agent)
        assert await prompt(rig, agent, "Go") == "end_turn"
        assert (editor.said(), editor.said("user"), len(editor.asked)) == ("Looking.Done ```", "", 3)
    (diff,) = editor.asked[0].content
    assert (diff.path, diff.old_text, diff.new_text) == (str(rig.workspace / "a.py"), "a = 1\n", "a = 2\n")
    assert editor.statuses("call00001") == ["pending", "in_progress", "completed"]
    assert editor.statuses("call00002") == ["pending", "failed"]
    assert {path.name: path.read_text() for path in rig.workspace.iterdir()} == {"a.py": "a = 2\n", "y": ""}
    assert editor.of("usage_update")[-1].used > 0


@pytest.mark.slow
async def test_editor_plans_in_a_mode_and_keeps_a_rule_for_the_workspace(rig):
    async with opened(editor := Editor("keep"), "--ask", "Bash", "--plan") as agent:
        begun = await agent.new_session(cwd=str(rig.workspace), mcp_servers=[])
        rig.session = begun.session_id
        assert begun.modes.current_mode_id == "plan"
        assert [one.id for one in begun.modes.available_modes] == ["act", "plan"]
        with pytest.raises(acp.RequestError, match="there is no mode 'yolo'"):
            await agent.set_session_mode(session_id=rig.session, mode_id="yolo")
        await agent.set_session_mode(session_id=rig.session, mode_id="act")
        await prompt(rig, agent, "bash touch a")
        (rig.workspace / "a").unlink()

        await new(rig, agent)
        await agent.set_session_mode(session_id=rig.session, mode_id="plan")
        await prompt(rig, agent, "bash touch a")
        assert not (rig.workspace / "a").exists()
        await rig.client.configure(rig.session, Settings(plan=False))
        await until(lambda: [one.current_mode_id for one in editor.of("current_mode_update")] == ["act"])
        await prompt(rig, agent, "bash touch a")
    assert ((rig.workspace / "a").exists(), len(editor.asked)) == (True, 1)


@pytest.mark.slow
@needs_sandbox
async def test_a_request_shows_what_a_write_removes_and_that_a_command_leaves_the_sandbox(rig):
    names = ["a.txt", "new.txt", "a.bin"]
    calls = [Call("Write", {"path": name, "content": "new\u202e\n"}) for name in names]
    calls.append(Call("Bash", {"command": "echo out", "unsandboxed": True}))
    rig.provider.script = lambda seen: Say("Done") if seen.turn else Say(calls=calls)
    (rig.workspace / "a.txt").write_text("gone\n")
    (rig.workspace / "a.bin").write_bytes(b"\0")
    async with opened(editor := Editor(*["reject_once"] * 4), "--ask", "Write") as agent:
        await new(rig, agent)
        assert await prompt(rig, agent, "Go") == "end_turn"
    over, made, binary, command = editor.asked
    assert [(one.old_text, one.new_text) for one in (*over.content, *made.content)] == [
        ("gone\n", "new\\u202e\n"),
        (None, "new\\u202e\n"),
    ]
    assert "content: new\\u202e\n\n[No diff: it has NUL bytes" in binary.content[0].content.text
    assert (command.title, command.content[0].content.text) == ("Bash: (unsandboxed) echo out", UNSANDBOXED)
    assert "command: echo out" in command.content[1].content.text


@pytest.mark.slow
async def test_work_goes_on_while_the_editor_is_closed_and_a_held_call_is_asked_again(rig):
    steps = [
        Say("Waiting.", calls=[bash(WAIT)]),
        Say(calls=[Call("Write", {"path": "made", "content": ""})]),
        Say("All done"),
    ]
    rig.provider.script = lambda seen: steps[seen.turn]
    async with opened(first := Editor(), "--ask", "Write") as agent:
        await new(rig, agent)
        asking = asyncio.create_task(prompt(rig, agent, "Build"))
        await until(lambda: first.statuses("call00001"))
    await asyncio.gather(asking, return_exceptions=True)
    (rig.workspace / "go").touch()
    await until(lambda: len(rig.provider.requests) == 2)

    async with opened(second := Editor("allow_once")) as agent:
        await agent.load_session(cwd=str(rig.workspace), session_id=rig.session, mcp_servers=[])
        assert (second.said("user"), second.statuses("call00001")) == ("Build", ["in_progress", "completed"])
        await until(lambda: second.said() == "Waiting.All done")
    assert any("built-42" in one.content[0].content.text for one in second.of("tool_call_update") if one.content)
    assert (rig.workspace / "made").exists()


@pytest.mark.slow
async def test_text_streams_cancel_ends_the_prompt_and_errors_name_their_cause(rig):
    async with opened(editor := Editor()) as agent:
        with pytest.raises(acp.RequestError, match="no-such"):
            await agent.load_session(cwd=str(rig.workspace), session_id="no-such", mcp_servers=[])
        await new(rig, agent)
        for text, has_begun in [
            ("stall Half", lambda: editor.said() == "Half"),
            (f"bash {WAIT}", (rig.workspace / "started").exists),
        ]:
            asking = asyncio.create_task(prompt(rig, agent, text))
            await until(has_begun)
            await agent.cancel(session_id=rig.session)
            assert await asking == "cancelled"
        assert (editor.said(), editor.statuses("call00001")[-1]) == ("Half\n\n[Cut off]\n\n", "failed")
        editor.updates.clear()
        await agent.load_session(cwd=str(rig.workspace), session_id=rig.session, mcp_servers=[])
        assert editor.said() == "Half\n\n[Cut off]\n\n"
        with pytest.raises(acp.RequestError, match="cannot use image 1"):
            await prompt(rig, agent, schema.ImageContentBlock(data="AAAA", mime_type="image/png"))
        for finish, reason, cause in [("refusal", "refusal", "refused"), ("length", "max_tokens", "max_output_tokens")]:
            rig.provider.script = [Say("No", finish=finish)] * 4
            assert (await prompt(rig, agent, "Hello"), cause in editor.said()) == (reason, True)
        rig.provider.script = lambda _: Fail(401, "Bad key")
        with pytest.raises(acp.RequestError, match="Bad key"):
            await prompt(rig, agent, "Hello")
        rig.provider.script = obedient
        asking = asyncio.create_task(prompt(rig, agent, "stall Again"))
        await until(lambda: editor.said().endswith("Again"))
        await agent.load_session(cwd=str(rig.workspace), session_id=rig.session, mcp_servers=[])
        with pytest.raises(acp.RequestError, match="loaded again"):
            await asking


@pytest.mark.slow
async def test_a_write_is_shown_as_a_new_file_only_if_it_made_one(rig):
    old = {"a.txt": "old\n", "empty.txt": "", "long.txt": "line\n" * 100_000}
    for name, text in old.items():
        (rig.workspace / name).write_text(text)
    reads = [Call("Read", {"path": name, "limit": 1}) for name in old]
    writes = [Call("Write", {"path": name, "content": "new\n"}) for name in (*old, "new.txt")]
    rig.provider.script = lambda seen: Say(calls=[reads, writes][seen.turn]) if seen.turn < 2 else Say("Done")
    async with opened(editor := Editor()) as agent:
        await new(rig, agent)
        await prompt(rig, agent, "Go")
        await agent.load_session(cwd=str(rig.workspace), session_id=rig.session, mcp_servers=[])
    shown = [one for row in editor.of("tool_call") + editor.of("tool_call_update") for one in row.content or ()]
    diffs = sorted((Path(one.path).name, one.old_text) for one in shown if one.type == "diff")
    assert diffs == [("a.txt", "old\n")] * 2 + [("empty.txt", "")] * 2 + [("new.txt", None)] * 2


@pytest.mark.slow
async def test_a_refused_prompt_is_dropped_unless_the_model_would_forget_what_it_did(rig):
    refusal, read = Say("No", finish="refusal"), Say(calls=[Call("Read", {"path": "absent"})])
    turns = [
        ("Bad first", [refusal], "refusal"),
        ("Fine", [Say("Yes")], "end_turn"),
        ("Bad to read", [read, refusal], "refusal"),
        ("Acted on", [Say(calls=[Call("Write", {"path": "made", "content": ""})]), refusal], "end_turn"),
        ("Last", [Say("Yes")], "end_turn"),
    ]
    async with opened(Editor(), "--deny", "BashInput", "--max-turns", "7") as agent:
        await new(rig, agent)
        for text, rig.provider.script, reason in turns:
            assert await prompt(rig, agent, text) == reason
    assert rig.provider.requests[-1].user_texts == ["Fine", "Acted on", "Last"]
    assert [one.configuration for one in await rig.items("settings") if one.configuration][-1].settings.max_turns == 7


@pytest.mark.slow
async def test_whoever_answers_a_request_too_late_is_told_what_was_decided_and_by_whom(rig):
    class Late(Editor):
        async def request_permission(self, **request):
            await rig.client.approve(rig.session, "call00001", by="ann")
            await until(lambda: "completed" in self.statuses("call00001"))
            return await super().request_permission(**request)

    async with opened(editor := Late("reject_once"), "--ask", "Bash") as agent:
        await new(rig, agent)
        await prompt(rig, agent, "bash true")
        await until(lambda: "it was already approved by ann" in editor.said())


@pytest.mark.slow
async def test_replies_stay_apart_and_an_image_answers_a_question(rig):
    def script(seen):
        if seen.turn == 1:
            (rig.workspace / "go").touch()
        if seen.turn < 3:
            return [Say(calls=[bash(WAIT), bash("true")]), Say("Waiting."), Say("Built.", calls=[ask])][seen.turn]
        return Say(pieces=["Seen", "."], delay=0.2)

    rig.provider.script, ask = script, Call("AskUser", {"question": "Which?"})
    async with opened(editor := Editor()) as agent:
        await new(rig, agent)
        assert (await prompt(rig, agent, "Go"), editor.said()) == ("end_turn", "Waiting.\n\nBuilt.\n\nWhich?\n\n")
        assert (await prompt(rig, agent, "This", image()), editor.said()[-5:]) == ("end_turn", "Seen.")
        assert editor.statuses("call00003")[-1] == "completed"
    assert sum(message.images for message in rig.provider.requests[-1].messages) == 1


@pytest.mark.slow
async def test_image_question_and_the_editors_mcp_server_reach_the_model(rig):
    def script(seen):
        tool = next(name for name in seen.tools if name.endswith("process"))
        steps = [Say(calls=[Call("AskUser", {"question": "Which one?"})]), Say(calls=[Call(tool)])]
        return steps[seen.turn] if seen.turn < 2 else obedient(seen)

    rig.provider.script = script
    env = [schema.EnvVariable(name="MARK", value="${kept}"), schema.EnvVariable(name="A_TOKEN", value="sesame-1234567")]
    path = str(Path(__file__).parents[1] / "support/mcp_server.py")
    async with opened(editor := Editor()) as agent:
        await new(rig, agent, [schema.McpServerStdio(name="own", command=sys.executable, args=[path], env=env)])
        assert (await prompt(rig, agent, "Like this", image()), editor.said().strip()) == ("end_turn", "Which one?")
        assert await prompt(rig, agent, "The red one") == "end_turn"
    assert (await rig.items("input"))[0].images and rig.provider.requests[1].new[-1].text == "The red one"
    assert ("${kept}" in editor.said(), "sesame" in editor.said()) == (True, False)


@pytest.mark.slow
async def test_without_the_extra_it_says_what_to_install(rig):
    program = "import sys; sys.modules['acp'] = None; from dawam.frontends.cli.main import main; main(['acp'])"
    process = await rig.start(sys.executable, "-c", program).ended()
    assert (process.code, process.out, "pip install '.[acp]'" in process.err) == (2, "", True)


@pytest.mark.slow
async def test_stdout_holds_only_the_protocol(rig):
    module = "import dawam\nprint('Loading', flush=True)\n@dawam.tool\ndef hello() -> None: 'Greet.'"
    (rig.workspace / "noisy.py").write_text(module)
    command, pipe = [sys.executable, "-m", "dawam", "acp", "--tools", "noisy:hello"], asyncio.subprocess.PIPE
    agent = await asyncio.create_subprocess_exec(*command, cwd=rig.workspace, stdin=pipe, stdout=pipe, stderr=pipe)
    calls = {"initialize": {"protocolVersion": 1}, "session/new": {"cwd": str(rig.workspace), "mcpServers": []}}
    for method, params in calls.items():
        agent.stdin.write(
            json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params}).encode() + b"\n"
        )
        assert "result" in json.loads(await agent.stdout.readline())
    agent.stdin.close()
    assert (await agent.communicate(), agent.returncode) == ((b"", b"Loading\n"), 0)


def test_live_text_is_held_back_by_its_gap_and_not_by_what_it_begins_with():
    def said(*lives):
        updates = Updates("/")
        lives = [Live(turn=1, attempt=1, text=text, has_gap=has_gap) for text, has_gap in lives]
        return [update.content.text for live in lives for update in updates.of_live(live)]

    assert said(("· one", None), ("· one, two", None)) == ["· one", ", two"]
    assert said(("one", None), ("one······late", True)) == ["one"]


@pytest.mark.slow
async def test_prompt_ends_with_an_error_if_the_workflow_is_deleted_and_the_next_goes_on(rig):
    async with opened(editor := Editor()) as agent:
        await new(rig, agent)
        first = asyncio.create_task(prompt(rig, agent, f"bash {WAIT}"))
        await until((rig.workspace / "started").exists)
        await expire(rig)
        await until(first.done)
        with pytest.raises(acp.RequestError, match="The work has stopped"):
            await first
        assert editor.statuses("call00001")[-1] == "failed"
        assert await prompt(rig, agent, "say Again") == "end_turn"
        assert editor.said().endswith("Again")


@pytest.mark.slow
async def test_files_go_in_and_out_and_hooks_give_their_reasons(rig):
    def blob(name, data):
        resource = schema.BlobResourceContents(uri=f"file:///a/{name}", blob=data)
        return schema.EmbeddedResourceContentBlock(resource=resource)

    calls = [Call("Attach", {"path": "uploads/my data.bin"}), bash("echo risky"), bash("echo banned")]
    rig.provider.script = lambda seen: Say("Done") if seen.turn else Say(calls=calls)
    async with (
        await rig.worker(hooks=Strict()),
        opened(editor := Editor("allow_once"), "--task-queue", rig.queue) as agent,
    ):
        await new(rig, agent)
        with pytest.raises(acp.RequestError, match="No fruit here"):
            await prompt(rig, agent, REFUSED)
        assert await prompt(rig, agent, blob("my%20data.bin", "AP8="), blob("dot", image().data)) == "end_turn"
    (sent,) = await rig.items("input")
    assert ([one.name for one in sent.files], [one.name for one in sent.images]) == (["my data.bin"], ["dot"])
    *_, named, embedded = editor.of("agent_message_chunk")
    assert ("File: my data.bin (2 B). To save it" in named.content.text, embedded.content.resource.blob) == (
        True,
        "AP8=",
    )
    assert "Held because: It is over \\u202e100 euros" in editor.asked[0].content[0].content.text
    assert "Not run: Not on a Sunday" in str(editor.updates) and editor.statuses("call00003")[-1] == "failed"


@pytest.mark.slow
async def test_editor_is_told_the_title_and_lists_the_sessions_of_its_folder(rig):
    async with opened(editor := Editor()) as agent:
        await new(rig, agent)
        await prompt(rig, agent, "say One")
        await prompt(rig, agent, "say Two")
        assert [one.title for one in editor.of("session_info_update")] == ["say One"]
        await agent.new_session(cwd=str(rig.workspace), mcp_servers=[])
        (listed,) = (await agent.list_sessions(cwd=str(rig.workspace))).sessions
        assert (listed.session_id, listed.title, listed.cwd) == (rig.session, "say One", str(rig.workspace))
        assert listed in (await agent.list_sessions()).sessions
        assert (await agent.list_sessions(cwd=str(rig.folder))).sessions == []
        with pytest.raises(acp.RequestError, match="cursor"):
            await agent.list_sessions(cursor="x")
        await agent.load_session(cwd=str(rig.workspace), session_id=rig.session, mcp_servers=[])
        assert len(editor.of("session_info_update")) == 2


@pytest.mark.slow
async def test_skills_are_commands_and_a_loaded_thread_shows_what_was_typed(rig):
    (skill := rig.workspace / ".claude/skills/fix/SKILL.md").parent.mkdir(parents=True)
    skill.write_text("---\ndescription: Mends\n---\nMend issue $ARGUMENTS")
    rig.provider.script = [Say("Done")]
    async with opened(editor := Editor()) as agent:
        await new(rig, agent)
        (offer,) = await until(lambda: editor.of("available_commands_update"))
        assert [(one.name, one.description) for one in offer.available_commands] == [("fix", "Mends")]
        assert await prompt(rig, agent, "/fix 12", "Soon") == "end_turn"
        assert rig.provider.requests[0].text.endswith("Mend issue 12\nSoon")
        await agent.load_session(cwd=str(rig.workspace), session_id=rig.session, mcp_servers=[])
        assert await until(lambda: editor.said("user")) == "/fix 12\nSoon"
