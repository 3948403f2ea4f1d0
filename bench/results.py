"""What a race measured, the comparisons drawn from it, and its JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from bench.peers import GRADES, Grade


@dataclass
class Row:
    name: str
    label: str
    grade: Grade
    ours: bool
    version: str | None
    fidelity: dict[str, float] | None = None  # "kl" and "top1"
    rates: dict[str, list[float]] = field(default_factory=dict)  # tokens/s by workload; index i is round i

    def rate(self, workload: str) -> float | None:
        return median(self.rates[workload]) if workload in self.rates else None


@dataclass
class Results:
    model: str
    text: str
    processor: str
    threads: int
    workloads: list[str]
    rows: list[Row] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # engine: why it could not run
    failed: dict[str, str] = field(default_factory=dict)  # engine: what went wrong

    def fastest_peer(self, grade: Grade, workload: str) -> Row | None:
        """The fastest peer that is at least as true to the model as `grade`."""
        allowed = GRADES[: GRADES.index(grade) + 1]
        peers = [row for row in self.rows if not row.ours and row.grade in allowed and workload in row.rates]
        return max(peers, key=lambda row: median(row.rates[workload]), default=None)

    def lead(self, row: Row, workload: str) -> tuple[float, Row] | None:
        """One of our rows' ratio to its fastest peer, and that peer. Pairing by round cancels the drift."""
        peer = self.fastest_peer(row.grade, workload)
        if not row.ours or peer is None or workload not in row.rates:
            return None
        rounds = zip(row.rates[workload], peer.rates[workload], strict=False)
        return median(ours / theirs for ours, theirs in rounds), peer

    def save(self, path: Path) -> None:
        document = asdict(self)
        for row, entry in zip(self.rows, document["rows"], strict=True):
            leads = {workload: self.lead(row, workload) for workload in row.rates}
            entry["summary"] = {
                workload: {"median": row.rate(workload)}
                | ({"ratio": lead[0], "peer": lead[1].name} if lead else {})
                for workload, lead in leads.items()
            }
        path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        document = json.loads(path.read_text(encoding="utf-8"))
        for entry in document["rows"]:
            del entry["summary"]  # derived from the rates
        return cls(**document | {"rows": [Row(**entry) for entry in document["rows"]]})
