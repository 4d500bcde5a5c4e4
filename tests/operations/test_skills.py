import os

import pytest

from dawam.activities.workspace import search_paths
from dawam.activities.workspace.instructions import MAX_CHARACTERS, read_instructions
from dawam.activities.workspace.search_paths import MAX_DESCRIPTION_CHARACTERS, MAX_LISTED
from dawam.activities.workspace.skills import discover_skills
from dawam.session.settings.configuration import Skill


def write(root, content, name="demo", client=".agents", file="SKILL.md"):
    path = root / client / "skills" / name / file
    path.parent.mkdir(parents=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def skill(description, body="Body"):
    return f"---\ndescription: {description}\n---\n{body}\n"


async def test_skills_of_every_folder_are_listed_by_name(bench):
    write(bench.workspace, skill("1"), "e", ".agents")
    write(bench.workspace, skill("2"), "d", ".claude")
    write(bench.workspace, skill("3"), "c", ".harness", file="skill.md")
    write(bench.home, skill("4"), "b", ".agents")
    write(bench.home, skill("5"), "a", ".claude")
    write(bench.workspace, "No skill", "notes", file="README.md")
    skills, warnings = discover_skills(bench.workspace, None)
    assert [one.name + one.description for one in skills] == ["a5", "b4", "c3", "d2", "e1"] and not warnings


async def test_nested_skills_are_listed_and_loaded(bench):
    write(bench.workspace, skill("1"), "docs")
    path = write(bench.workspace, skill("2"), "docs/formats/pdf")
    write(bench.home, skill("3"), "team/notes", ".claude")
    skills, warnings = discover_skills(bench.workspace, None)
    assert [one.name + one.description for one in skills] == ["docs1", "notes3", "pdf2"] and not warnings
    assert f"relative to {path.parent}\n" in (await bench.call("SkillUse", name="pdf")).text


async def test_search_of_too_many_nested_folders_ends_with_a_warning(bench, monkeypatch):
    monkeypatch.setattr(search_paths, "MAX_NESTED_FOLDERS", 1)
    for name in ("a/1", "a/2", "b", "c"):
        write(bench.workspace, skill("Does"), name)
    skills, (warning,) = discover_skills(bench.workspace, None)
    assert ([one.name for one in skills], "nested folders" in warning) == (["1", "b", "c"], True)


async def test_use_gives_the_folder_and_the_whole_body(bench):
    path = write(bench.workspace, "---\nname: notes\ndescription: >-\n  One\n  two\n---\n\nAbove\n---\nBelow\n")
    assert discover_skills(bench.workspace, None) == ((Skill(name="notes", description="One two"),), ())
    result = await bench.call("SkillUse", name="notes")
    assert result.text == f"Paths in this skill are relative to {path.parent}\n\nAbove\n---\nBelow"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n\n" + text.replace("---\n", "--- \n").rstrip(),
    ],
)
async def test_file_loads_however_it_was_saved(bench, save):
    write(bench.workspace, save(skill("Café", "One\nTwo")))
    assert discover_skills(bench.workspace, None) == ((Skill(name="demo", description="Café"),), ())
    assert (await bench.call("SkillUse", name="demo")).text.endswith("demo\n\nOne\nTwo")


@pytest.mark.parametrize(
    ("header", "description"),
    [
        ("description: Use when: tests fail", "Use when: tests fail"),
        ("description: Use when: tests\n  fail: twice\nlicense: MIT", "Use when: tests fail: twice"),
        ("description: Fixes issue #12 and more", "Fixes issue #12 and more"),
        ('description: "Quoted: #1" # a comment', "Quoted: #1"),
        ('description: "Ship it" means deploy', '"Ship it" means deploy'),
        ("description: [beta] `x` & *y*", "[beta] `x` & *y*"),
        ("description: no", "no"),
        ("description: |\n\tTabbed\n\tlines", "Tabbed lines"),
        ("description: 'It''s fine'\nargument-hint: [a] [b]", "It's fine"),
        ("metadata:\n  description: inner\ndescription: outer", "outer"),
        ("  description: Indented", "Indented"),
        ("Description:Tight", "Tight"),
        ("name:\ndescription: Blank name", "Blank name"),
        ('description: "a\\0b"', "a\ufffdb"),
    ],
)
async def test_description_reads_as_its_author_meant(bench, header, description):
    write(bench.workspace, f"---\n{header}\n---\nBody")
    assert discover_skills(bench.workspace, None) == ((Skill(name="demo", description=description),), ())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# Just Markdown", "no front matter"),
        ("---\ndescription: never closed\n", "no front matter"),
        ("---\nname: bad\n---\nBody", "no description"),
        (skill("Ship\ndisable-model-invocation: ture"), "Write true or false"),
        (skill("Café").encode("utf-16"), "Save it as UTF-8"),
        (skill("Cafe").encode("utf-16-le"), "Save it as UTF-8"),
        (skill("Long", "x" * 300_000), "over 256000 characters"),
    ],
    ids=range(7),
)
async def test_unusable_file_gives_one_warning_and_the_rest_load(bench, content, cause):
    path = write(bench.workspace, content, "bad")
    write(bench.workspace, skill("Fine"), "good")
    (good,), (warning,) = discover_skills(bench.workspace, None)
    assert good.name == "good" and str(path) in warning and cause in warning
    result = await bench.call("SkillUse", name="bad")
    assert result.is_error and "Skills: good" in result.text and cause in result.text


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("disable-model-invocation: true", False),
        ("disable-model-invocation: True # It deploys", False),
        ('"disable-model-invocation": "yes"', False),
        ("disable_model_invocation:true", False),
        ("argument-hint: [a] [b]\ndisableModelInvocation: true", False),
        ("disable-model-invocation: false", True),
        ("# disable-model-invocation: true", True),
        ("user-invocable: false", True),
    ],
)
async def test_skill_that_is_kept_for_people_is_neither_listed_nor_loaded(bench, line, offered):
    write(bench.workspace, skill(f"Ship it\n{line}"))
    skills, warnings = discover_skills(bench.workspace, None)
    assert (len(skills), warnings) == (offered, ())
    assert ("Body" in (await bench.call("SkillUse", name="demo")).text) == offered
    assert ("demo" in (await bench.call("SkillUse", name="other")).text) == offered


async def test_workspace_wins_a_name_and_only_a_differing_copy_is_warned_of(bench):
    write(bench.workspace, skill("Ours"))
    write(bench.workspace, skill("Ours"), client=".claude")
    shadowed = write(bench.home, skill("Personal"))
    (found,), (warning,) = discover_skills(bench.workspace, None)
    assert found.description == "Ours" and warning.startswith(str(shadowed))


async def test_what_joins_the_prompt_is_bounded(bench):
    for number in range(MAX_LISTED + 1):
        write(bench.workspace, skill("x" * (5000 if number == 0 else 1)), f"s{number:03}")
    skills, warnings = discover_skills(bench.workspace, None)
    assert (len(skills), len(skills[0].description), len(warnings)) == (MAX_LISTED, MAX_DESCRIPTION_CHARACTERS, 2)


async def test_instructions_are_optional_and_load_as_windows_saves_them(bench):
    assert read_instructions(bench.workspace, None) == ("", ())
    (bench.workspace / "AGENTS.md").write_bytes("\ufeff# Café\r\n\r\nRun tests.\r\n".encode())
    assert read_instructions(bench.workspace, None) == (
        "Instructions from the workspace's AGENTS.md:\n\n# Café\n\nRun tests.",
        (),
    )


async def test_long_instructions_are_cut_and_both_model_and_user_are_warned(bench):
    (bench.workspace / "AGENTS.md").write_text("x" * 3_000_000)
    text, (warning,) = read_instructions(bench.workspace, None)
    assert text.count("x") == MAX_CHARACTERS and "The rest is in AGENTS.md" in text
    assert str(MAX_CHARACTERS) in warning


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("gone"), "No such file"),
        (lambda path: path.write_bytes(b"caf\xe9"), "Save it as UTF-8"),
    ],
)
async def test_unusable_instructions_give_a_warning(bench, make, cause):
    make(bench.workspace / "AGENTS.md")
    text, (warning,) = read_instructions(bench.workspace, None)
    assert text == "" and "AGENTS.md" in warning and cause in warning
