"""Keeps the latest runs of a benchmark in a JSON file, and prints the range across them."""

import json
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def add_flags(parser, name, seconds, rounds, turn):
    """The flags that the benchmarks with a results file share."""
    add = parser.add_argument
    add("--seconds", type=float, default=seconds, help="rounds are left out to end by then")
    add("--rounds", type=int, default=rounds, choices=range(2, 1000), metavar="N", help="at most")
    add("--turn", type=float, default=turn, help="seconds")
    add("--out", type=Path, default=DOCS / name, help="the JSON file that the run is added to")
    add("--keep", type=int, default=3, choices=range(1, 10), help="runs of a row; 1 starts afresh")


class Results:
    """The file is `{title: [{"name": ..., "runs": [...]}]}`, with the latest run last."""

    def __init__(self, path, keep):
        self.path, self.keep = path, keep
        self.sections = json.loads(path.read_text()) if path.exists() else {}
        for rows in self.sections.values():  # a lone run may stand in its row's place
            rows[:] = [{"name": row.pop("name"), "runs": row.get("runs", [row])} for row in rows]

    def add(self, title, rows):
        """Saves at once. Rows that this run did not measure stay as they were."""
        known = {row["name"]: row["runs"] for row in self.sections.get(title, [])}
        for row in rows:
            run = {key: value for key, value in row.items() if key != "name"}
            known[row["name"]] = [*known.get(row["name"], []), run][-self.keep :]
        if known:
            self.sections[title] = [{"name": name, "runs": runs} for name, runs in known.items()]
        rounded = json.loads(json.dumps(self.sections), parse_float=lambda x: round(float(x), 3))
        self.path.write_text(json.dumps(rounded, indent=1) + "\n")

    def table(self, titles, absolute=()):
        """Markdown, with a column for each title. The `absolute` rows show frames a second."""
        columns = {
            title: {row["name"]: row["runs"] for row in self.sections[title]}
            for title in titles
            if title in self.sections
        }
        cells = [runs for column in columns.values() for runs in column.values()]
        if not cells:
            return ""
        most = max(map(len, cells))
        lines = ["| | " + " | ".join(columns) + " |", "|---" * (len(columns) + 1) + "|"]
        for name in dict.fromkeys(name for column in columns.values() for name in column):
            shown = [_cell(c.get(name), name in absolute, most) for c in columns.values()]
            lines.append(f"| {name} | " + " | ".join(shown) + " |")
        steal = [run for runs in cells for run in runs if "steal" in run]
        if steal:
            lines.append(f"\nRuns: {most}. Steal time: {span(steal, 'steal', '.0f')}%.")
        return "\n".join(lines)


def span(runs, key, form):
    values = [run[key] for run in runs]
    return " to ".join(dict.fromkeys(format(value, form) for value in (min(values), max(values))))


def _cell(runs, absolute, most):
    if not runs:
        return ""
    text = span(runs, "share", ".2f")
    if absolute:
        text = span(runs, "frames_per_second", ",.0f") + " frames/s"
    return text if len(runs) == most else f"{text} ({len(runs)} of {most} runs)"
