import asyncio
import json
import signal
import subprocess
import sys

from jianmu_core import connect
from tests.support import JIANMU, ROOT, jianmu

EXAMPLES = ROOT / "contrib/examples"
FUNCTION = '''
def {name}(values, {limit}):
    """{name} is documented."""
    total = 0
    for value in values:
        if value > {limit} and value % 2 == 0:
            total += value * {factor}
        elif value < 0:
            total -= abs(value) + len(values)
    return total / max(len(values), 1)
'''


def test_the_coordinator_gets_its_workers_reply(tmp_path):
    done = jianmu("run", EXAMPLES / "coordinator", "count", "--store", f"sqlite:///{tmp_path}/a.db")
    assert done.stdout == "Done: Please count\n"
    script = subprocess.check_output(
        [sys.executable, EXAMPLES / "coordinator/collaboration.py"], text=True
    )
    assert script.endswith("Done: Please tidy the desk\n")


def test_clones_finds_renamed_copies_and_reports_unreadable_files(tmp_path):
    code = tmp_path / "my 代码"
    code.mkdir()
    (code / "a.py").write_text(FUNCTION.format(name="mean", limit="limit", factor=2))
    copy = FUNCTION.format(name="average", limit="cap", factor=2).replace("\n", "\r\n")
    (code / "b.py").write_bytes(copy.encode("utf-8-sig"))
    (code / "different.py").write_text(FUNCTION.format(name="mean", limit="limit", factor=3))
    (code / "syntax.py").write_text("def broken(:")
    (code / "binary.py").write_bytes(b"\xff\xfe\x00")
    (code / "gone.py").symlink_to("nowhere")
    done = jianmu("run", EXAMPLES / "clones", code, "--json", "--store", "memory:")
    output = json.loads(done.stdout)["output"]
    assert output["clones"] == [{"lines": 9, "copies": ["a.py:2 mean", "b.py:2 average"]}]
    assert sorted(output["unreadable"]) == ["binary.py", "gone.py", "syntax.py"]
    assert "No such file" in output["unreadable"]["gone.py"]


def test_clones_gives_the_same_findings_after_an_interruption(tmp_path):
    for number in range(400):
        (tmp_path / f"m{number}.py").write_text(
            FUNCTION.format(name="f", limit="x", factor=number % 50)
        )
    store = ("--store", f"sqlite:///{tmp_path}/team.db")
    arguments = [EXAMPLES / "clones", tmp_path, "--json", *store]
    expected = json.loads(jianmu("run", *arguments).stdout)["output"]
    assert len(expected["clones"]) == 50

    async def halfway(client):
        while not any(info.runs > 20 for info in await client.agents()):
            await asyncio.sleep(0.005)

    process = subprocess.Popen(
        [JIANMU, "run", *arguments, "--session", "cut"], stdout=subprocess.DEVNULL
    )
    asyncio.run(halfway(connect(store[1], "cut")))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert (
        json.loads(jianmu("resume", EXAMPLES / "clones", "--json", *store).stdout)["output"]
        == expected
    )
