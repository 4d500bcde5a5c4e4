"""An undo takes back the agent's work and nobody else's, and what it replaced can be brought back."""

import subprocess

import pytest

from dawam.client.connection import connect
from dawam.config import Config
from dawam.local.actions import control
from dawam.local.checkpoints import call_history
from dawam.local.checkpoints.store import SnapshotStore
from dawam.session.settings.fields import Settings
from support import durable
from support.obedient import WAIT, obedient
from support.provider import Call, Say, bash
from support.rig import until

pytestmark = pytest.mark.slow


def write(path, content="agent\n"):
    return Call("Write", {"path": path, "content": content})


def edit(path, old, new):
    return Call("Edit", {"path": path, "old": old, "new": new})


class Desk:
    """A workspace that a person shares with a model. The model follows the plan that a prompt names."""

    def __init__(self, rig, inline):
        self.rig, self.inline, self._plans = rig, inline, {}
        rig.provider.script = self._script
        self.sh("printf 'started\\ngo\\n.env\\n' > .gitignore")

    def plan(self, prompt, *steps):
        """A step is a call, made once the one before it has its result, or a person's shell command."""
        self._plans[prompt] = list(steps)

    def sh(self, script):
        subprocess.run(["bash", "-ec", script], cwd=self.rig.workspace, check=True, capture_output=True)

    def files(self):
        paths = [path for path in self.rig.workspace.rglob("*") if path.is_file() and ".git" not in str(path)]
        found = {str(path.relative_to(self.rig.workspace)): path.read_text().split() for path in paths}
        return {path: " ".join(words) for path, words in found.items() if path not in ("started", "go")}

    def start(self, prompt, *flags, session=None):
        return self.rig.spawn("run", "--session", session or self.rig.session, "--checkpoints", prompt, *flags)

    async def run(self, prompt, *flags, session=None):
        process = await self.start(prompt, *flags, session=session).ended()
        assert process.code == 0, process.err

    async def dawam(self, command, *flags, code=0):
        done = await self.inline(command, self.rig.session, *flags)
        assert done.code == code, done.err
        return done.out + done.err

    async def until_started(self):
        await until((self.rig.workspace / "started").exists)

    async def prompts(self):
        return [item.text for item in await self.rig.client.log(self.rig.session) if item.kind == "input"]

    def _script(self, seen):
        prompt = next((text for text in reversed(seen.user_texts) if text in self._plans), None)
        if prompt is None or seen.new[-1].text.startswith(("say ", "bash ")):
            return obedient(seen)
        if "still running" in seen.new[-1].text.lower():
            return Say("Waiting")
        steps = self._plans[prompt]
        while steps and isinstance(steps[0], str):
            self.sh(steps.pop(0))
        return Say(calls=[steps.pop(0)]) if steps else Say(f"Finished {prompt}")


@pytest.fixture
def desk(rig, inline):
    return Desk(rig, inline)


async def test_what_a_person_does_before_between_and_after_the_calls_stays(desk):
    desk.sh("for name in mine gone1 gone2 gone3 old shared edited .env; do echo one > $name; done")
    desk.plan(
        "work",
        "echo more >> mine; echo new > before; rm gone1; echo mine >> shared; echo mine >> edited",
        bash("echo agent >> shared; echo agent > made"),
        "rm gone2; mv old renamed; mkdir dir; echo new > dir/between",
        edit("edited", "one", "agent"),
        edit(".env", "one", "agent"),
        write("deep/er/file"),
        write("dir/file"),
        bash("rm made; echo agent > made2"),
        "rm gone3; echo new > after",
    )
    await desk.run("work")
    done = desk.files()
    assert (done[".env"], done["edited"], done["deep/er/file"]) == ("agent", "agent mine", "agent")
    patch = await desk.dawam("diff")
    in_patch = [line.rpartition(" b/")[2] for line in patch.splitlines() if line.startswith("diff")]
    assert (in_patch, "+mine" in patch) == ([".env", "deep/er/file", "dir/file", "edited", "made2", "shared"], False)

    said = await desk.dawam("undo")
    expected = dict.fromkeys(["before", "dir/between", "after"], "new") | {"renamed": "one", ".env": "one"}
    assert desk.files() == expected | {"mine": "one more", "shared": "one mine", "edited": "one mine"}
    assert not (desk.rig.workspace / "deep").exists()
    assert "agent's work: made2, shared\n" in said
    await desk.dawam("redo")
    assert desk.files() == done


@pytest.mark.parametrize("last", [[], [edit("file", "two", "second")]], ids=["after", "between"])
async def test_file_that_both_changed_is_refused_and_a_forced_undo_is_reversed_after_later_inputs(desk, last):
    desk.sh("printf 'one\\ntwo\\n' > file")
    desk.plan("work", write("other"), edit("file", "one", "first"), "echo mine >> file", *last)
    await desk.run("work")
    done = desk.files()
    assert "+mine" not in await desk.dawam("diff")
    assert ("overwritten in: file" in await desk.dawam("undo", code=2), desk.files()) == (True, done)
    await desk.dawam("undo", "--force")
    assert desk.files() == {"file": "one two"}

    await desk.run("bash echo later > other")
    assert "other (as other.undone)" in await desk.dawam("redo")
    assert desk.files() == done | {"other": "later", "other.undone": "agent"}
    assert await desk.prompts() == ["bash echo later > other"]


async def test_during_a_command_another_sessions_file_stays_and_a_persons_is_named_and_can_come_back(desk):
    desk.plan("work", bash(WAIT + "; echo agent > made"))
    desk.plan("theirs", write("their/file", "theirs"))
    process = desk.start("work", "--no-sandbox")
    await desk.until_started()
    await desk.run("theirs", session=f"{desk.rig.session}-other")
    desk.sh("echo mine > notes; touch go")
    await process.ended()
    said = await desk.dawam("undo")
    assert desk.files() == {"their/file": "theirs"}
    assert [text in said for text in ("work: made, notes\n", "dawam redo", "outside the sandbox")] == [True] * 3
    await desk.run("say Later")
    await desk.dawam("redo")
    assert desk.files() == {"their/file": "theirs", "notes": "mine", "made": "agent"}


async def test_subagents_and_function_tools_are_the_tasks_own_and_a_held_command_has_not_run(desk):
    rig = desk.rig
    (rig.folder / "own_tools.py").write_text(
        "import dawam, pathlib\n@dawam.tool\ndef stamp() -> str:\n    'Stamp.'\n"
        f"    return str(pathlib.Path('{rig.workspace}/stamped').write_text('agent'))\n"
    )
    rig.setenv(PYTHONPATH=rig.folder)
    desk.plan("part", write("by-tool"), "echo mine > beside-child", bash("echo agent > by-command"))
    desk.plan("work", Call("Agent", {"task": "part"}), Call("stamp"), bash("touch held"))
    flags = "--tools", "own_tools:stamp", "--expose", "Agent,Bash,Write,stamp", "--ask", "Bash(touch *)"
    process = desk.start("work", *flags)
    await until(lambda: "dawam approve" in process.err or process.code is not None)
    assert process.code is None, process.err
    desk.sh("echo mine > while-held")
    await desk.dawam("approve", "call00003")
    await process.ended()
    assert len(desk.files()) == 6, process.err
    assert "work: by-command, held, stamped\n" in await desk.dawam("undo")
    assert desk.files() == {"beside-child": "mine", "while-held": "mine"}


async def test_what_a_person_does_after_the_command_of_a_killed_run_has_ended_stays(desk):
    desk.plan("work", bash(WAIT + "; echo agent > made"))
    process = desk.start("work")
    await desk.until_started()
    process.kill()
    desk.sh("touch go")
    await until(lambda: list(desk.rig.home.glob("operations/*/*.report")))
    # File times are as coarse as the kernel's tick, and are consulted only for an end that is a second old.
    desk.sh("sleep 0.05; echo mine > notes; sleep 1")
    await desk.dawam("undo")
    assert desk.files() == {"notes": "mine"}


async def test_undo_after_a_switch_of_branch_is_refused_and_after_a_commit_names_it(desk):
    desk.sh("""git init -qb main; git config user.name a; git config user.email a@b; echo main > file; git add .
        git commit -qm one; git switch -qc topic; echo topic > file; git commit -qam two; git switch -q main""")
    await desk.run("bash git switch topic")
    assert "from the branch main to the branch topic" in await desk.dawam("undo", code=2)
    assert (desk.files(), len(await desk.prompts())) == ({"file": "topic"}, 1)
    await desk.run("bash echo agent > file; git commit -qam three")
    assert "the branch topic has the new commit" in await desk.dawam("undo")
    assert desk.files() == {"file": "topic"}


async def test_steered_task_is_shown_and_taken_back_whole_and_a_queued_input_is_a_task_of_its_own(desk):
    desk.plan("work", write("first"), bash(WAIT + "; echo agent > second"), write("third"))
    desk.plan("next", write("queued"))
    process = desk.start("work")
    await desk.until_started()
    for words in (["say Left"], ["next", "--delivery", "queue"], ["say Right"]):
        await desk.dawam("send", *words)
    await until(lambda: "Right" in desk.rig.provider.requests[-1].text)
    desk.sh("touch go")
    await process.ended()
    assert sorted(desk.files()) == ["first", "queued", "second", "third"]
    assert "Took back: next" in await desk.dawam("undo")
    assert (await desk.dawam("diff")).count("+agent") == len(desk.files()) == 3
    assert "Took back: work" in await desk.dawam("undo")
    assert (desk.files(), await desk.prompts()) == ({}, [])
    assert [item for item in await desk.rig.items("result") if item.is_error] == []


async def test_chat_and_undo_at_a_terminal_list_what_changed_during_a_command_and_ask(desk, terminal):
    rig, screen = desk.rig, terminal(120)
    desk.plan("work", write("by-tool"), bash(WAIT + "; echo agent > made"))
    screen.dawam("chat", "--session", rig.session, "work")
    await desk.until_started()
    desk.sh("echo mine > notes; touch go")
    await screen.shows("Finished work")
    done = desk.files()
    screen.enter("/undo")
    assert "1  made\n   2  notes\nTake" in await screen.shows("Take them back too?")
    screen.press("Escape")
    await screen.shows("the undo was cancelled")
    assert desk.files() == done
    screen.enter("/undo")
    await until(lambda: screen.screen().count("Take them back too?") == 2)
    screen.enter("3")
    await screen.shows("That is not one of the choices")
    screen.enter("2")
    await screen.shows("Took back: work")
    assert desk.files() == {"notes": "mine"}
    screen.enter("/redo")
    await screen.shows("Brought back: work")
    screen.press("C-d")
    await screen.shows("[exit 0]")

    screen.dawam("undo", rig.session)
    await until(lambda: "Brought back" not in screen.screen() and "Take them back too?" in screen.screen())
    screen.enter("n")
    await screen.shows("[exit 0]")
    assert desk.files() == {"notes": "mine", "made": "agent"}


async def test_undo_redo_clear_and_fork_keep_the_rules_and_the_model(desk, terminal):
    rig = desk.rig

    async def still_hold():
        result, request = (await rig.items("result"))[-1], rig.provider.requests[-1]
        assert (result.cause, request.model, desk.files()) == ("not-run", "other", {})

    await desk.run("say One")
    await desk.run("say Two")
    await desk.run("say Three", "--deny", "Bash", "--model", "chat:other")
    for _ in range(3):
        await desk.dawam("undo")
    await desk.run("bash touch made")
    await still_hold()
    for command in ("undo", "redo"):
        await desk.dawam(command)

    chat = terminal(120)
    chat.dawam("chat", "--session", rig.session)
    await chat.shows("/help")
    early = (await rig.items("answer"))[0].seq
    for commands in (["/undo", "/clear"], ["/undo", "/redo"], [f"/fork {early}"]):
        answers = len([item for item in await rig.items("answer") if item.text.startswith("Heard")])
        for line in (*commands, "bash touch made"):
            chat.enter(line)

        async def is_answered(answers=answers):
            return len([item for item in await rig.items("answer") if item.text.startswith("Heard")]) > answers

        await until(is_answered)
        await still_hold()
    assert len(await rig.items("fork")) == 10
    chat.enter(f"/fork {early} {rig.session}-beside")
    await chat.shows("To open it")
    await desk.run("bash touch made", session=f"{rig.session}-beside")
    await still_hold()


async def test_save_during_an_undo_stays_and_comes_back_after_a_forced_second_try(desk, monkeypatch):
    desk.sh("echo one > file")
    desk.plan("work", edit("file", "one", "agent"), bash("echo agent > made"))
    await desk.run("work")
    claimed = call_history.claimed_by_others

    async def save_meanwhile(*arguments):
        desk.sh("echo mine > file")
        return await claimed(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(call_history, "claimed_by_others", save_meanwhile)
        assert "file: something else changed it" in await desk.dawam("undo", code=1)
    assert (desk.files(), await desk.prompts()) == ({"file": "mine"}, ["work"])
    await desk.dawam("undo", "--force")
    await desk.dawam("redo")
    assert desk.files() == {"file": "mine", "made": "agent"}


async def test_what_changes_after_the_answer_beside_a_background_command_stays_if_nobody_is_asked(desk, terminal):
    desk.sh("echo one > mine")
    server = Call("Bash", {"command": "echo up | tee log built; sleep 600", "background": True, "until": "up"})
    desk.plan("work", write("by-tool"), server, bash("until test -s built; do sleep 0.05; done"))
    terminal(120).dawam("chat", "--session", desk.rig.session, "work")
    snapshots = SnapshotStore(Config.load(), desk.rig.session)
    await until(lambda: snapshots.timeline.checkpoints and not snapshots.timeline.open)
    desk.sh("echo more >> mine; echo more >> log; echo more > notes")
    patch = await desk.dawam("diff")
    assert ("b/built" in patch, "more" in patch) == (True, False)
    assert "after the answer: log, mine, notes\n" in await desk.dawam("undo")
    assert desk.files() == {"mine": "one more", "log": "up more", "notes": "more"}


@pytest.mark.parametrize("how", ["fork", "reset"])
async def test_work_on_an_abandoned_branch_is_the_agents_unless_it_was_undone(desk, how):
    rig = desk.rig
    desk.plan("work", write("a"), write("b"), bash("echo agent > c"), edit("a", "agent", "again"))
    desk.plan("next", edit("a", "again", "next"))
    if how == "fork":
        await desk.run("work")
        await desk.run("next")
        await desk.dawam("undo")
        await desk.dawam("fork", "--at", str((await rig.items("call"))[1].seq))
    else:
        desk.plan("work", write("a"), write("b"), bash("echo agent > c"), bash(WAIT))
        process = desk.start("work")
        await desk.until_started()
        await durable.reset(rig, await durable.run_id(rig), 5)
        await until(lambda: rig.items("fork"))
        desk.sh("touch go")
        await process.ended()
    patch = await desk.dawam("diff")
    assert (patch.count("diff --git"), "next" in patch) == (3, False)
    said = await desk.dawam("undo")
    assert (desk.files(), "not the agent's work" in said) == ({}, False)


async def test_redo_after_a_switch_of_branch_is_refused(desk):
    desk.sh("git init -qb main; git add .; git -c user.name=a -c user.email=a@b commit -qm one")
    desk.plan("work", write("file"))
    await desk.run("work")
    await desk.dawam("undo")
    desk.sh("git switch -qc topic")
    assert "from the branch main to the branch topic" in await desk.dawam("redo", code=2)
    assert (desk.files(), await desk.prompts()) == ({}, [])
    desk.sh("git switch -q main")
    await desk.dawam("redo")
    assert desk.files() == {"file": "agent"}


async def test_file_with_both_an_edit_and_a_change_during_a_command_is_called_that(desk, terminal):
    desk.plan("work", write("kept"), write("taken"), bash("echo more | tee -a kept taken plain"))
    await desk.run("work")
    screen = terminal(120)
    screen.dawam("undo", desk.rig.session)
    asked = await screen.shows("Take them back too?")
    assert [f"{name} (also holds an edit" in asked for name in ("kept", "plain", "taken")] == [True, False, True]
    screen.enter("1")
    said = await screen.shows("[exit 0]")
    assert "Kept, with both the agent's edit and what changed while a command ran: kept\n" in said
    assert ("were taken back in: taken\n" in said, "not the agent's work" in said) == (True, False)
    assert desk.files() == {"kept": "agent more"}


async def test_fork_as_a_new_session_keeps_the_rule_of_an_input_that_is_still_queued(desk):
    rig, beside = desk.rig, f"{desk.rig.session}-beside"
    await desk.run("say One")
    process = desk.start(f"bash {WAIT}")
    await desk.until_started()
    await rig.client.send(rig.session, "say Two", delivery="queue", settings=Settings(approvals={"Bash": "deny"}))
    await until(lambda: rig.items("accepted"))
    at = (await rig.items("answer"))[0].seq
    await control.fork(await connect(Config.load()), rig.session, at, new=beside, keep_settings=True)
    desk.sh("touch go")
    await process.ended()
    await desk.run("bash touch made", session=beside)
    assert desk.files() == {}
