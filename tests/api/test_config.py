import pytest

from jianmu_core import AgentTeam, ConfigError

ROLES = """
from jianmu_core import role

@role
def lead(profile, state, ctx):
    return {"output": [NAME, profile.budget and profile.budget.max_tokens, ctx.deps]}

NAME = "%s"
"""
CLEAN = """\
# 项目
entry: 领导
deps: "team_roles:NAME"
store: sqlite:///data/team.db

roles:
  领导:
    use: team_roles:lead
    budget: {max_tokens: "${LIMIT:-7}"}
"""


def project(folder, text, name="one"):
    folder.mkdir(exist_ok=True)
    (folder / "team_roles.py").write_text(ROLES % name)
    (folder / "jianmu.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
    ],
    ids=["clean", "bom", "crlf", "utf-16"],
)
def test_a_project_loads_the_same_however_it_was_saved(tmp_path, saved):
    folder = project(tmp_path / "my 项目", saved)
    assert AgentTeam.from_config(folder).run_sync("领导").output == ["one", 7, "one"]
    assert (folder / "data/team.db").exists()


def test_the_environment_is_read_and_two_projects_keep_their_own_modules(tmp_path, monkeypatch):
    monkeypatch.setenv("LIMIT", "9")
    teams = [AgentTeam.from_config(project(tmp_path / name, CLEAN, name)) for name in ("a", "b")]
    assert [team.run_sync("领导").output for team in teams] == [["a", 9, "a"], ["b", 9, "b"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("entry: a\nrolse: {}", "line 2: .*Did you mean 'roles'"),
        (
            "roles:\n  a:\n    use: team_roles:lead\n    budgit: {}",
            "line 4: .*Did you mean 'budget'",
        ),
        (
            "roles:\n  a:\n    use: team_roles:lead\n    budget:\n      max_tokens: lots",
            "line 5: .*integer",
        ),
        ("roles:\n  a:\n    use: team_roles:lead\n    system_prompt: x", "line 4: .*takes only"),
        ("roles:\n  a: team_roles:laed", "line 2: .*Did you mean 'lead'"),
        ("roles:\n  a: team_rols:lead", "line 2: .*Did you mean 'team_roles'"),
        ("roles:\n  a: team_roles:NAME", "line 2: .*build_tree"),
        ("entry: b\nroles:\n  a: team_roles:lead", "line 1: No role named 'b'. Valid choices: a"),
        ("entry: a\nentry: b", "line 2: .*twice"),
        ("\nstore: ${NO_SUCH_VARIABLE}", "line 2: .*NO_SUCH_VARIABLE is not set"),
        ("runtime:\n  mailbox_limt: 1", "line 2: .*Did you mean 'mailbox_limit'"),
        ("runtime:\n  max_restarts: -1", "line 2: .*from 0 up"),
        ("plugins:\n  nope: {}", "line 1: No plugin named 'nope'"),
        ("model:\n  use: openai:x\n  rpn: 1", "line 3: .*Did you mean 'rpm'"),
        ("roles:\n\ta: b", "line 2: this is not valid YAML"),
        ("entry: !!python/object/apply:os.getcwd []", "line 1"),
        ("entry：a\nroles: {}", "line 2: .*full-width colon"),
        ("- a list", "must be a mapping"),
        ("a: &a [*a]", "50 levels"),
        ("entry: 领导".encode("gbk"), "UTF-8"),
    ],
)
def test_a_mistake_gets_its_line_and_the_valid_choices(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        AgentTeam.from_config(project(tmp_path, text))


def test_the_file_supplies_limits_and_checkpoint_defaults(tmp_path):
    text = "runtime: {mailbox_limit: 3}\ncheckpoint: {thread_id: main}\nplugins: {otel: false}"
    options = AgentTeam.from_config(project(tmp_path, text), history_limit=4).runtime.options
    assert (options.mailbox_limit, options.history_limit, options.checkpoint_thread_id) == (
        3,
        4,
        "main",
    )
    assert options.checkpointer == {"use": f"file:{tmp_path}/.jianmu/checkpoints"}
