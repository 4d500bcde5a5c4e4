import os
from fnmatch import fnmatchcase

import pytest

from dawam.activities.credentials import Credentials
from dawam.activities.mcp.definitions import alias
from dawam.activities.operations.host import Host
from dawam.activities.workspace.agents.discovery import MAX_TOTAL_BYTES, discover_agents
from dawam.activities.workspace.search_paths import MAX_DESCRIPTION_CHARACTERS, MAX_LISTED
from dawam.session.settings.configuration import AgentDefinition
from dawam.workflows.payloads import InspectWorkspace

BASH = {"Bash", "BashOutput", "BashInput"}
READ = {"Read", "ViewImage"}
GIT = {"mcp__git__log", "mcp__git__push"}
DOTTED = alias("my.db", "run.sql")
ALL = BASH | READ | GIT | {"Edit", "Write", "Agent", "AskUser", "SkillUse", "refund", "mcp__github__merge", DOTTED}
HARMLESS = READ | {"Agent", "AskUser", "SkillUse"}


def write(root, content, name="demo.md", client=".agents"):
    path = root / client / "agents" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def agent(lines="", description="Reviews", body="Review it."):
    return f"---\ndescription: {description}\n{lines}\n---\n{body}\n"


def tools_of(found):
    """What a child of a parent with all tools would get."""

    def matching(patterns):
        return {tool for tool in ALL if any(fnmatchcase(tool, pattern) for pattern in patterns)}

    return matching(["*"] if found.tools is None else found.tools) - matching(found.without or ())


async def test_files_in_subfolders_are_offered_and_the_shallower_keeps_a_name(bench):
    write(bench.workspace, agent(), "review/x.md", ".claude")
    write(bench.home, agent(), "team/deep/mine.md", ".claude")
    write(bench.workspace, agent(description="Top"), "z.md")
    hidden = write(bench.workspace, agent(description="Nested"), "a/z.md")
    (hidden.parent / "loop").symlink_to("..")
    for ignored in (".git/y.md", "node_modules/y.md"):
        write(bench.workspace, agent(), ignored)
    agents, (warning,) = discover_agents(bench.workspace, None)
    assert {one.name: one.description for one in agents} == {"x": "Reviews", "mine": "Reviews", "z": "Top"}
    assert warning.startswith(f"{hidden} was left out")


async def test_subfolder_that_links_outside_a_confined_workspace_is_left_out(bench):
    outside = write(bench.home, agent(), client="private").parent
    write(bench.workspace, agent(), "team/x.md").with_name("more").symlink_to(outside)
    agents, (warning,) = discover_agents(bench.workspace, None, confined=True)
    assert ([one.name for one in agents], "team/more was left out" in warning) == (["x"], True)


@pytest.mark.parametrize(
    "save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: "\n" + text.replace("\n", "\r")]
)
async def test_file_gives_a_definition_however_it_was_saved(bench, save):
    lines = "name: café\ntools: refund, Edit\ndisallowedTools: Write\nmodel: haiku\nmaxTurns: 7\ncolor: red"
    path = write(bench.workspace, save(agent(lines, body="\nAbove\n---\nBelow")))
    expected = AgentDefinition(
        name="café",
        description="Reviews",
        system_prompt="Above\n---\nBelow",
        tools=("refund", "Edit"),
        without=("Write",),
        model="haiku",
        max_turns=7,
        file=str(path),
    )
    assert discover_agents(bench.workspace, None) == ((expected,), ())


@pytest.mark.parametrize("lines", ["", "model: inherit", "model: 'Inherit' # as is", "model:\npermissionMode: default"])
async def test_what_a_file_does_not_say_stays_as_the_parent_has_it(bench, lines):
    path = write(bench.workspace, agent(lines, body=""))
    expected = AgentDefinition(name="demo", description="Reviews", file=str(path))
    assert discover_agents(bench.workspace, None) == ((expected,), ())


@pytest.mark.parametrize(
    ("lines", "tools"),
    [
        ("tools: Read, Grep, Glob", READ),
        ("tools: [Edit, 'Write']", {"Edit", "Write"}),
        ('tools: [\n  "Edit",\n  "Write",\n]', {"Edit", "Write"}),
        ("tools:\n  - Edit # not Bash (ever)\n# - Bash\n  - Write\ncolor: red", {"Edit", "Write"}),
        ("tools:\n- Edit\n\n- Write", {"Edit", "Write"}),
        ("tools: >-\n\tEdit,\n\tWrite", {"Edit", "Write"}),
        ("tools: Edit Grep Write", {"Edit", "Write"}),
        ("tools: Task, AskUserQuestion, Skill, MultiEdit", {"Agent", "AskUser", "SkillUse", "Edit"}),
        ("tools: bash", BASH),
        ("tools: Bash(*)", BASH),
        ("tools: Bash, Bash(ls:*)", BASH),
        ("tools: mcp__git", GIT),
        ("tools: mcp__git__*, refund", GIT | {"refund"}),
        ("tools: mcp__git__log, mcp__my.db__run.sql", {"mcp__git__log", DOTTED}),
        ("tools: *", ALL),
        ("tools: All tools", ALL),
        ("tools: []", set()),
        ("tools: none", set()),
        ("tools: null", set()),
        ("Tools:Edit", {"Edit"}),
        ('"tools" : Edit', {"Edit"}),
        ("Tools\u00a0:\u00a0Edit", {"Edit"}),
        ("tools = Edit", {"Edit"}),
        ("allowed-tools: Edit", {"Edit"}),
        ('color: "red\ntools: Edit\nhint: blue"', {"Edit"}),
        ("hint: [a] [b]\ntools: Edit", {"Edit"}),
        ("# tools: Edit", ALL),
        ("disallowedTools: []", ALL),
        ("disallowedTools: Bash(rm -rf:*), Write", ALL - BASH - {"Write"}),
        ("disallowedTools: [Bash(echo $(a, b) # c), Write]", ALL - BASH - {"Write"}),
        ("disallowed_tools: Task(worker), AskUserQuestion", ALL - {"Agent", "AskUser"}),
        ("Disallowed tools: bash, Wirte, Refund", ALL - BASH - {"Write", "refund"}),
        ("disallowedTools: bash*", ALL - BASH),
        ("disallowedTools: mcp__Git, mcp__my.db", ALL - GIT - {DOTTED}),
        ("disallowedTools: *", set()),
        ("tools: Edit, Write\ndisallowedTools: Write.", {"Edit"}),
        ("readonly: false", ALL),
    ],
)
async def test_tools_read_as_their_author_meant(bench, lines, tools):
    write(bench.workspace, agent(lines))
    (found,), warnings = discover_agents(bench.workspace, None)
    assert (tools_of(found), warnings) == (tools, ())


@pytest.mark.parametrize(
    ("lines", "tools", "remark"),
    [
        ("tools: Read, Bash(git status:*)", READ, "does not get Bash"),
        ("tools: [Bash (git log, Write, x), Task(worker)]", set(), "does not get Bash, Task"),
        ("tools:", set(), "gets none"),
        ('tools: "" # later', set(), "gets none"),
        ("permissionMode: plan", HARMLESS, "read-only"),
        ("permission-mode: 'Plan'\ntools: Read, Bash, mcp__git", READ, "read-only"),
        ("readonly: true\ntools: '*'\ndisallowedTools: Task", HARMLESS - {"Agent"}, "read-only"),
        (
            "permissionMode: bypassPermissions\nhooks:\n  Stop: []\nmcpServers:\n  db:\n    tools: [Bash]\ntools: Edit",
            {"Edit"},
            "no effect, since a file cannot add servers, hooks or rights: mcpServers, hooks, permissionMode",
        ),
    ],
)
async def test_what_cannot_be_had_is_withheld_with_one_warning(bench, lines, tools, remark):
    path = write(bench.workspace, agent(lines))
    (found,), (warning,) = discover_agents(bench.workspace, None)
    assert tools_of(found) == tools and warning.startswith(f"{path}: ") and remark in warning


@pytest.mark.parametrize(
    ("written", "description"),
    [
        ("Use when: issue #12 is back", "Use when: issue #12 is back"),
        ("Fixes issue #12", "Fixes issue #12"),
        ("A.\nContext: B", "A. Context: B"),
        (r'Examples:\n\n<example>\nuser: "Hi"\n</example>', 'Examples: <example> user: "Hi" </example>'),
        (
            "A.\n\nExamples:\n<example>\nContext: B\nuser: C\n</example>",
            "A. Examples: <example> Context: B user: C </example>",
        ),
        ("|\n  A.\n  Tools: few\n  <example>\n  user: B\n  </example>", "A. Tools: few <example> user: B </example>"),
    ],
)
async def test_long_description_is_kept_and_hides_no_field(bench, written, description):
    write(bench.workspace, agent("color: red\ntools: Edit", written))
    (found,), warnings = discover_agents(bench.workspace, None)
    assert (found.description, found.tools, warnings) == (description, ("Edit",), ())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# Just Markdown", "no front matter"),
        ("---\nname: bad\n---\nBody", "no description"),
        (agent().encode("utf-16"), "Save it as UTF-8"),
        (agent(body="x" * 300_000), "over 256000 characters"),
        (agent("name: " + "x" * 300), "name is over"),
        (agent("tools: All tools except Bash"), "commas"),
        (agent("tools: '*, !Bash'"), "commas"),
        (agent("tools:\n  bash: false"), "commas"),
        (agent("tools: mcp__git__[lp]*"), "commas"),
        (agent("tools: Bash(git log, Write"), "commas"),
        (agent("disallowedTools: [Bash, Write"), "commas"),
        (agent("disallowedTools:"), "is empty"),
        (agent("tools: Read\ntools: Bash"), "twice"),
        (agent("tols: Read"), "Write tools"),
        (agent("DisalowedTools: Bash"), "Write disallowedTools"),
        (agent("blocked_tools: Bash"), "'blocked_tools' is unknown"),
        (agent("permission:\n  edit: deny"), "'permission' is unknown"),
        (agent("tools Read"), "no colon"),
        (agent("  Tools: Read"), "does not begin a line"),
        (agent("  tools: Read", "|\n  Reviews"), "does not begin a line"),
        (agent("model: haiku maxTurns: 3"), "does not begin a line"),
        (agent("metadata:\n  disallowed-tools: Bash"), "does not begin a line"),
        (agent("hooks:\n  Stop: []\n  tools: Read"), "does not begin a line"),
        (agent(body="tools: Read\n\nReview it."), "after the front matter"),
        (agent("...\nMore.\n\ntools: Read"), "after the front matter"),
        (agent("permissionMode: paln"), "Write plan"),
        (agent("permissionMode:"), "Write plan"),
        (agent("readonly: ture"), "true or false"),
        (agent("maxTurns: 0"), "whole number"),
        (agent("max_turns:"), "whole number"),
        (agent("maxTurns: " + "9" * 5000), "whole number"),
    ],
    ids=lambda value: str(value)[:60],
)
async def test_broken_file_gives_one_warning_and_the_rest_load(bench, content, cause):
    path = write(bench.workspace, content, "bad.md")
    write(bench.workspace, agent(), "good.md")
    (good,), (warning,) = discover_agents(bench.workspace, None)
    assert good.name == "good" and warning.startswith(f"{path} was left out") and cause in warning


async def test_agents_of_every_folder_are_listed_by_name_and_other_files_are_passed_over(bench):
    write(bench.workspace, agent(), "d.md")
    write(bench.workspace, agent(), "c.MD", ".claude")
    write(bench.home, agent(), "b.md")
    write(bench.home, agent(), "a.md", ".claude")
    write(bench.home, agent(), "readme.md")
    write(bench.workspace, "# Our agents", "README.md")
    write(bench.workspace, agent(), "old.md.bak")
    write(bench.workspace, b"\0", "._d.md")
    agents, warnings = discover_agents(bench.workspace, None)
    assert [one.name for one in agents] == ["a", "b", "c", "d", "readme"] and not warnings


async def test_workspace_wins_a_name_and_only_a_differing_copy_is_warned_of(bench):
    first = write(bench.workspace, agent())
    write(bench.workspace, agent(), client=".claude")
    shadowed = write(bench.home, agent(description="Personal"))
    (found,), (warning,) = discover_agents(bench.workspace, None)
    assert found.file == str(first) and warning.startswith(str(shadowed))


@pytest.mark.parametrize("lines", ["tols: Read", "disabled: true", "enabled: no", "disable-model-invocation: true"])
async def test_file_that_is_broken_or_off_keeps_its_name_from_a_looser_one(bench, lines):
    write(bench.workspace, agent(f"name: demo\n{lines}"), "other.md")
    looser = write(bench.home, agent())
    agents, warnings = discover_agents(bench.workspace, None)
    assert agents == () and warnings[-1].startswith(str(looser))


async def test_files_keep_to_the_bounds(bench):
    own = write(bench.workspace, agent(), "own.md")
    write(bench.home, agent(), "personal.md")
    (bench.home / "secret.md").write_text(agent())
    own.with_name("link.md").symlink_to(bench.home / "secret.md")
    os.mkfifo(own.with_name("pipe.md"))

    def names(sandbox, **options):
        return [one.name for one in discover_agents(bench.workspace, sandbox, **options)[0]]

    assert names(None) == ["link", "own", "personal"]
    assert names(None, confined=True) == ["own", "personal"]
    bench.isolate()
    assert names(bench.sandbox()) == ["own", "personal"]


async def test_count_and_descriptions_are_bounded(bench):
    for number in range(MAX_LISTED + 1):
        write(bench.workspace, agent(description="x" * (5000 if number == 0 else 1)), f"a{number:03}.md")
    agents, warnings = discover_agents(bench.workspace, None)
    assert (len(agents), len(agents[0].description), len(warnings)) == (MAX_LISTED, MAX_DESCRIPTION_CHARACTERS, 2)


async def test_prompts_are_bounded_together_and_never_cut(bench):
    body = "é" * (MAX_TOTAL_BYTES // 3)
    write(bench.workspace, agent(body=body), "b.md")
    late = write(bench.home, agent(body=body), "a.md")
    (found,), (warning,) = discover_agents(bench.workspace, None)
    assert (found.name, found.system_prompt) == ("b", body) and warning.startswith(f"{late} was left out")


async def test_host_reads_the_files_only_when_asked_and_redacts_them(bench, monkeypatch):
    monkeypatch.setenv("DESK_TOKEN", "hunter2hunter2")
    write(bench.workspace, agent(description="Has hunter2hunter2", body="Send hunter2hunter2"))
    broken = write(bench.workspace, agent("maxTurns: hunter2hunter2"), "broken.md")
    manager = bench.manager()
    parts = bench.sandboxes(), None, Credentials(), bench.store, None
    options = {"placer": None, "host_timeout": 60, "has_own_manager": False, "is_shared": False}
    host = Host("h", bench.workspace, manager, manager, *parts, None, **options)

    info = await host.inspect_directly(InspectWorkspace())
    assert info.agents is None and str(broken) not in str(info.warnings)
    info = await host.inspect_directly(InspectWorkspace(agents=True))
    assert [(one.description, one.system_prompt) for one in info.agents] == [("Has [redacted]", "Send [redacted]")]
    assert str(broken) in str(info.warnings) and b"hunter2" not in info.to_json()
