"""What a benchmark is: the processes that it runs, and the rows that it makes of their figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from contrib.benchmarks.harness import Figures

OURS = "ours"
SIDES = {
    OURS: "Jianmu",
    "peers.agent_framework": "Agent Framework",
    "peers.autogen_chat": "AutoGen AgentChat",
    "peers.autogen_core": "AutoGen core",
    "peers.dbos": "DBOS",
    "peers.langgraph": "LangGraph",
    "peers.pykka": "Pykka",
}
"""Each side's module under `contrib.benchmarks`, and its name."""

Samples = Mapping[str, Sequence[Figures]]
"""For each case's key, its figures in each run. Runs at the same index were made in turns."""


@dataclass(frozen=True)
class Case:
    """One workload of one side, at one size."""

    side: str
    workload: str
    n: int

    @property
    def key(self) -> str:
        """`python -m contrib.benchmarks.KEY` runs it."""
        return f"{self.side} {self.workload} {self.n}"

    def values(self, samples: Samples, figure: str) -> list[float]:
        """One figure, from each run."""
        return [run[figure] for run in samples[self.key]]


def ratios(samples: Samples, figure: str, above: Case, below: Case) -> list[float]:
    """One case's figure over another's, within each run, so that a slow spell cancels out."""
    pairs = zip(above.values(samples, figure), below.values(samples, figure), strict=True)
    return [top / bottom for top, bottom in pairs]


@dataclass(frozen=True)
class Versus:
    """Jianmu beside a peer. The target is how many times as much the peer should need."""

    title: str
    ours: Case
    peer: Case
    target: float | None = None
    figure: str = "us"

    @property
    def cases(self) -> tuple[Case, ...]:
        return self.ours, self.peer

    def value(self, samples: Samples) -> float:
        return median(ratios(samples, self.figure, self.peer, self.ours))

    def is_met(self, samples: Samples) -> bool | None:
        return None if self.target is None else self.value(samples) >= self.target


@dataclass(frozen=True)
class Reading:
    """One of Jianmu's figures, and the most that it should be."""

    title: str
    case: Case
    figure: str
    target: float | None = None

    @property
    def cases(self) -> tuple[Case, ...]:
        return (self.case,)

    def value(self, samples: Samples) -> float:
        return median(self.case.values(samples, self.figure))

    def is_met(self, samples: Samples) -> bool | None:
        return None if self.target is None else self.value(samples) <= self.target


@dataclass(frozen=True)
class Growth:
    """The cost of one unit of work at two sizes. At ten times the size, quadratic work gives 10."""

    title: str
    small: Case
    large: Case
    target: float
    figure: str = "us"

    @property
    def cases(self) -> tuple[Case, ...]:
        return self.small, self.large

    def value(self, samples: Samples) -> float:
        return median(ratios(samples, self.figure, self.large, self.small))

    def is_met(self, samples: Samples) -> bool:
        return self.value(samples) <= self.target


Row = Versus | Reading | Growth


@dataclass(frozen=True)
class Benchmark:
    """Rows whose cases are run in turns, and are saved and replaced together."""

    name: str
    rows: Sequence[Row]
    once: bool = False
    """Whether one run is enough, because it measures a size and takes long."""
    service: str | None = None
    """The environment variable through which its cases find a server."""

    @property
    def cases(self) -> list[Case]:
        return list(dict.fromkeys(case for row in self.rows for case in row.cases))
