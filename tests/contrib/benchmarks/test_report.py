"""From samples to verdicts, the performance page and its chart."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from contrib.benchmarks import results
from contrib.benchmarks.catalog import BENCHMARKS
from contrib.benchmarks.chart import chart
from contrib.benchmarks.report import fill_page, quantity, tables
from tests.support import ROOT

PAGE = ROOT / "docs" / "performance.md"


def result(name, command="made up", **runs_by_side):
    """Samples of a benchmark. `pykka=[1, 2]` gives that side's time in each run."""
    samples = {
        case.key: [{"us": us} for us in runs_by_side.get(case.side.split(".")[-1], [100] * 3)]
        for case in BENCHMARKS[name].cases
    }
    return {name: {"setup": {"Command": command}, "samples": samples}}


def test_a_ratio_is_the_median_of_the_ratios_within_each_run():
    # The quotient of the medians would be 10, which meets the target.
    measured = result("fanout", ours=[1, 2, 10], autogen_core=[7, 20, 30])
    row = tables(measured)["peers"].rows[0]
    assert row[1:] == (
        "2.00 µs",
        "AutoGen core",
        "20.0 µs",
        "7.00× (3.00 to 10.0)",
        "8×",
        "**missed**",
    )


def test_a_peer_that_wins_is_listed_and_drawn():
    measured = result("fanout", ours=[4, 4, 4], pykka=[1, 1, 1])
    assert [row[1:] for row in tables(measured)["wins"].rows] == [("Pykka", "4.00× as much")]
    labels = set(ElementTree.fromstring(chart(measured)).itertext())
    assert {"Pykka", "0.250×", "AutoGen core", "25.0×"} <= labels


@pytest.mark.parametrize(("large", "verdict"), [(11, "met"), (100, "**missed**")])
def test_work_that_grows_faster_than_its_size_misses_the_limit(large, verdict):
    keys = [case.key for case in BENCHMARKS["map"].cases]
    samples = dict(zip(keys, ([{"us": 10}], [{"us": large}]), strict=True))
    (row,) = tables({"map": {"setup": {}, "samples": samples}})["growth"].rows
    assert verdict in row


@pytest.mark.parametrize(
    ("value", "figure", "shown"),
    [
        (99.97, "us", "100 µs"),
        (123456, "us", "123 ms"),
        (0.6712, "kb_each", "0.671 KB"),
        (3207.2, "file_kb", "3,207 KB"),
        (1.5, "wall_s", "1.50 s"),
    ],
)
def test_a_figure_is_shown_with_its_unit(value, figure, shown):
    assert quantity(value, figure) == shown


def test_a_partial_run_keeps_the_other_results_with_their_own_commands(tmp_path):
    saved = tmp_path / "results.json"
    results.merge(saved, result("fanout", "first") | result("pingpong", "first"))
    page = fill_page(PAGE.read_text("utf-8"), results.merge(saved, result("fanout", "second")))
    assert "| Command | first |\n| --- | --- |\n| Benchmarks | `pingpong` |" in page
    assert "| Command | second |\n| --- | --- |\n| Benchmarks | `fanout` |" in page


def test_a_saved_result_is_dropped_once_its_benchmark_has_other_sizes(tmp_path):
    saved = tmp_path / "results.json"
    saved.write_text(json.dumps(result("fanout")).replace("ours fanout ", "ours fanout 9"))
    assert list(results.merge(saved, result("pingpong"))) == ["pingpong"]


def test_the_page_and_its_chart_show_the_saved_results():
    saved, page = json.loads(results.SAVED.read_text()), PAGE.read_text("utf-8")
    assert fill_page(page, saved) == page
    assert chart(saved) == (PAGE.parent / "images" / "performance.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["pingpog"], "Did you mean 'pingpong'"), (["--write", "--runs", "2"], "5 or more")],
)
def test_a_wrong_command_is_refused_before_anything_runs(arguments, complaint):
    command = [sys.executable, "-m", "contrib.benchmarks", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert complaint in done.stderr
