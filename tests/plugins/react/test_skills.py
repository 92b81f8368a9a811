import pydantic
import pytest

from jianmu_core import AgentTeam, ConfigError, Constraints, hookimpl, image_part
from jianmu_react import SkillNode, SkillNodeConfig, load_skill
from jianmu_testing import ScriptedModel, call
from tests.support.react import TreeRole, results

CLEAN = (
    "---\nname: pdf\ndescription: Fills forms. 用于表格\n---\n# Steps\n\n---\n\nUse the script.\n"
)


def write(folder, text=CLEAN, name="pdf"):
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "SKILL.md").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


async def run(model, skills, team_options=None, **options):
    role = TreeRole(lambda: SkillNode(system_prompt="Help.", skills=skills))
    async with AgentTeam([role], default_model_client=model, **(team_options or {})) as team:
        return await team.run("agent", "go", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        "\n\n" + CLEAN.replace("---\n", "---  \n", 2),
        CLEAN.replace("Fills forms. ", ">\n  Fills forms.\n  "),
        CLEAN.replace("Fills forms. ", "|-\n  Fills forms. "),
        CLEAN.replace("name: pdf", "# A comment\nlicense: MIT\nallowed-tools: Bash(git:*) Read"),
    ],
)
def test_a_skill_reads_the_same_however_it_was_saved(tmp_path, text, caplog):
    skill = load_skill(write(tmp_path / "my skills", text))
    assert (skill.name, skill.description) == ("pdf", "Fills forms. 用于表格")
    assert skill.instructions == "# Steps\n\n---\n\nUse the script."
    assert not caplog.records


def test_an_unquoted_colon_is_read_with_a_warning(tmp_path, caplog):
    text = '---\nname: pdf\ndescription: Use when: a "form"\n  is given\nmetadata:\n  v: 1.0\n---\n'
    skill = load_skill(write(tmp_path, text))
    assert (skill.description, skill.metadata) == ('Use when: a "form" is given', {"v": "1.0"})
    assert "colon" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must begin with"),
        ("# No front matter", "must begin with"),
        ("---\n---\n", "must have the keys"),
        ("---\nname: pdf\n---\n", "has no description"),
        ("---\ndescription: [a, b]\n---\n", "description must be text"),
        ('---\nname: pdf\ndescription: "open\n---\n', "line 4: the front matter is not YAML"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        pytest.param(CLEAN + "x" * 2**20, "1 MB", id="large"),
        pytest.param("---\nmetadata:\n  a: " + "[" * 700 + "\n---\n", "not YAML", id="deep"),
    ],
)
def test_an_enabled_skill_that_cannot_load_is_an_error_that_names_the_file(tmp_path, text, cause):
    write(tmp_path, text, "broken")
    write(tmp_path)
    with pytest.raises(ConfigError, match=cause) as raised:
        SkillNodeConfig(tmp_path)
    assert "broken/SKILL.md" in str(raised.value)
    assert list(SkillNodeConfig(tmp_path, ["pdf"]).skills) == ["pdf"]


def test_missing_and_clashing_skills_are_errors(tmp_path, caplog):
    with pytest.raises(ConfigError, match="has no skill"):
        SkillNodeConfig(tmp_path)
    write(tmp_path)
    with pytest.raises(ConfigError, match="Did you mean 'pdf'"):
        SkillNodeConfig(tmp_path, ["pfd"])
    with pytest.raises(ConfigError, match="does not exist"):
        SkillNodeConfig(tmp_path / "elsewhere")
    with pytest.raises(ConfigError, match="cannot be read"):
        SkillNodeConfig(skill_files=[tmp_path / "SKILL.md"])
    with pytest.raises(ConfigError, match="Two skills are named 'pdf'"):
        SkillNodeConfig(tmp_path, skill_files=[write(tmp_path / "more", name="copy")])
    assert "not that of its folder" in caplog.text
    assert list(SkillNodeConfig(tmp_path / "more", ["pdf"]).skills) == ["pdf"]


async def test_summary_mode_gives_instructions_only_on_demand(tmp_path):
    (write(tmp_path) / "fill.py").write_text("print(1)")
    model = ScriptedModel(call("load_skill", name="pdf"), "done")
    await run(model, SkillNodeConfig(tmp_path))
    system = model.requests[0].messages[0].content
    assert system.startswith("Help.") and "Fills forms." in system and "script." not in system
    (loaded,) = results(model.requests[1].messages)
    assert loaded.endswith("Use the script.\n\nFiles of this skill: fill.py")


async def test_full_mode_puts_the_instructions_in_the_system_prompt(tmp_path):
    model = ScriptedModel("done")
    await run(model, SkillNodeConfig(skill_files=[write(tmp_path)], skill_prompt_mode="full"))
    assert "Use the script." in model.requests[0].messages[0].content
    assert [each.name for each in model.requests[0].tools] == ["read_skill_file"]


async def test_bundled_files_are_readable_only_inside_the_skills_folder(tmp_path):
    folder = write(tmp_path)
    outside = tmp_path / "outside.txt"
    for file in (outside, folder / ".env"):
        file.write_text("private")
    (folder / "link.txt").symlink_to(outside)
    (folder / "notes.md").write_text("public")
    paths = ["notes.md", "../outside.txt", str(outside), "link.txt", ".env", "a\0b", "."]
    model = ScriptedModel([call("read_skill_file", name="pdf", path=path) for path in paths], "ok")
    await run(model, SkillNodeConfig(tmp_path))
    allowed, *refused = results(model.requests[1].messages)
    assert allowed == "public"
    assert all(each.startswith("Error:") and "private" not in each for each in refused)
    assert refused[0].endswith("Its files: notes.md.")


async def test_a_long_file_is_read_in_pages_and_an_image_as_an_image(tmp_path):
    folder = write(tmp_path)
    (folder / "long.md").write_text("a" * 20_000 + "the end")
    (folder / "logo.png").write_bytes(b"\x89PNG")
    (folder / "data.bin").write_bytes(b"\xff\xfe\x00")
    reads = [("long.md", 0), ("long.md", 20_000), ("logo.png", 0), ("data.bin", 0)]
    calls = [call("read_skill_file", name="pdf", path=path, offset=at) for path, at in reads]
    model = ScriptedModel(calls, "ok")
    await run(model, SkillNodeConfig(tmp_path))
    first, rest, image, binary = results(model.requests[1].messages)
    assert first.endswith("offset=20000.]") and rest == "the end"
    assert image == [image_part(b"\x89PNG")] and "neither UTF-8 text nor an image" in binary


async def test_the_model_is_told_where_the_sandbox_has_a_skills_scripts(tmp_path):
    mounted = {}

    class Sandbox:
        @hookimpl(tryfirst=True)
        def jianmu_sandbox(self):
            return self

        def mount_skill(self, name, folder):
            mounted[name] = folder
            return f"/skills/{name}"

    folder = write(tmp_path)
    model = ScriptedModel("done")
    options = {"plugins": [Sandbox()], "disabled_plugins": ["sandbox"]}
    await run(model, SkillNodeConfig(tmp_path), options, constraints=Constraints(sandbox=True))
    assert mounted == {"pdf": folder}
    assert "read-only, in /skills/pdf" in model.requests[0].messages[0].content


async def test_a_lone_skill_gives_the_node_its_output_and_key(tmp_path):
    class Form(pydantic.BaseModel):
        fields: int

    skill = load_skill(write(tmp_path), output=Form, output_key="form")
    model = ScriptedModel(call("final_answer", fields=3))
    assert (await run(model, SkillNodeConfig(skill_files=[skill]))).state["form"] == {"fields": 3}
