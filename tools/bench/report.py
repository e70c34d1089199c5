"""The results, and their table."""

import statistics
from collections.abc import Container
from dataclasses import dataclass, field

from tools.bench.engines import CONTROLS, OURS


@dataclass
class Result:
    rounds: list[float] = field(default_factory=list)  # Seconds per call.
    first_result: float | None = None  # Seconds, with the building of the model.
    distance: float | None = None  # From eager's answer.
    failure: str | None = None


@dataclass
class Row:
    workload: str
    suite: str
    flops: int
    results: dict[str, Result]

    def seconds(self, engine: str) -> float | None:
        result = self.results[engine]
        return None if result.failure else statistics.median(result.rounds)

    def best(self, among: Container[str]) -> float | None:
        times = [self.seconds(engine) for engine in self.results if engine in among]
        return min(filter(None, times), default=None)

    def speedup(self, engine: str) -> float | None:
        """Over the fastest peer."""
        peer, ours = self.best(self.results.keys() - OURS - CONTROLS.keys()), self.seconds(engine)
        return peer / ours if peer and ours else None


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "failed"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def ratio(value: float | None) -> str:
    return f"{value:.2f}x" if value else "-"


class Markdown:
    """Prints a table a row at a time. Its first column has names up to `name_width` long."""

    def __init__(self, titles: list[str], name_width: int, width: int = 8) -> None:
        self._widths = [name_width, *(max(len(title), width) for title in titles[1:])]
        self.add(*titles)
        self.add(*("-" * each for each in self._widths))

    def add(self, name: str, *cells: str) -> None:
        padded = [cell.rjust(width) for cell, width in zip(cells, self._widths[1:], strict=True)]
        print("|", " | ".join([name.ljust(self._widths[0]), *padded]), "|", flush=True)


class Table:
    """Each engine's time, our gains and our share of the peak."""

    def __init__(self, workloads: list[str], engines: list[str], peak: float) -> None:
        self.engines = engines
        self.ours = [engine for engine in engines if engine in OURS]
        self.peak = peak
        titles = ["workload", *engines, *(f"{engine} gain" for engine in self.ours), "of peak"]
        self._table = Markdown(titles, max(map(len, [*workloads, "geomean of operators"])))

    def add(self, row: Row) -> None:
        best = row.best(OURS)
        share = row.flops / best / self.peak if best else 0
        times = [duration(row.seconds(engine)) for engine in self.engines]
        gains = [ratio(row.speedup(engine)) for engine in self.ours]
        self._table.add(row.workload, *times, *gains, f"{share:.0%}" if share else "-")

    def add_geomean(self, suite: str, rows: list[Row]) -> None:
        """An engine that failed on one of the rows gets no mean."""
        columns = [[row.speedup(engine) for row in rows] for engine in self.ours]
        means = [statistics.geometric_mean(column) if all(column) else None for column in columns]
        self._table.add(f"geomean of {suite}", *[""] * len(self.engines), *map(ratio, means), "")
