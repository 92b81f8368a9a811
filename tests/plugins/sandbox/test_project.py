"""A whole project: YAML roles with sandboxes, a skill's script and a scripted model."""

from jianmu_core import AgentTeam
from jianmu_testing import ScriptedModel, call
from tests.support import program

PROJECT = """
roles:
  analyst:
    skills_dir: ./skills
    can_create: [roamer]
    sandbox: {workspace: ./work, timeout: 30, memory: 256MB}
  roamer: {sandbox: ./other}
"""


async def test_a_model_runs_a_skills_script_and_cannot_create_a_wider_child(tmp_path):
    program("bwrap")
    skill = tmp_path / "skills/count"
    skill.mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: count\ndescription: Counts.\n---\nRun count.sh.")
    (skill / "count.sh").write_text('wc -w < "$1" > count.txt')
    (tmp_path / "jianmu.yaml").write_text(PROJECT)
    with ScriptedModel(
        call("write_file", path="text.txt", content="one two three"),
        call("run_command", command="sh /skills/count/count.sh text.txt"),
        call("read_file", path="../jianmu.yaml"),
        call("create", role="roamer", guidance="Look around."),
        "Three.",
    ) as model:
        async with AgentTeam.from_config(tmp_path, default_model_client=model) as team:
            assert (await team.run("analyst", "Count.")).output == "Three."
    assert "/skills/count" in model.requests[0].messages[0].content
    assert (tmp_path / "work/count.txt").read_text().strip() == "3"
    assert "outside the workspace" in model.requests[3].messages[-1].content
    assert "cannot be wider than its parent's" in model.requests[4].messages[-1].content
