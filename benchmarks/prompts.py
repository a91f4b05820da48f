"""Real prompts by category, and generation rates summed over them."""

import json
from collections import Counter, defaultdict
from itertools import cycle, zip_longest
from pathlib import Path

OWN_CATEGORIES = ("translation", "summarization", "qa", "math_reasoning", "rag")  # Spec-Bench's others are chat
EDITING = "editing"
EDITS = (
    "Rename the function `{name}` to `solve`, and write the code out again in full.",
    "Fix any spelling mistakes in this code's docstring, and write the whole code out again.",
    "Add a comment above `{name}` that says what it does. Keep the rest of the code as it is.",
)
ALL = "All of Spec-Bench"


def add_arguments(made):
    made.add_argument("--spec-bench", type=Path, metavar="FILE", help="Spec-Bench's questions, as JSON lines")
    made.add_argument("--humaneval", type=Path, metavar="FILE", help="HumanEval's problems, as JSON lines")
    made.add_argument("--categories", nargs="+", choices=["chat", *OWN_CATEGORIES, EDITING], help="only these")
    made.add_argument("--per-category", type=int, default=8, help="prompts of each category")
    made.add_argument("--skip", type=int, default=0, help="pass over this many prompts of each category first")
    made.add_argument("--temperatures", nargs="+", type=float, default=[0.0, 0.7], help="a table for each")
    made.add_argument("--max-tokens", type=int, default=256, help="the longest answer; the end of text is honoured")


def read(given):
    """Pairs of a category and its messages, with the categories mixed as a server would meet them."""
    groups = defaultdict(list)
    for row in _rows(given.spec_bench):
        groups[row["category"] if row["category"] in OWN_CATEGORIES else "chat"].append(row["turns"][0])
    for row, edit in zip(_rows(given.humaneval), cycle(EDITS)):
        groups[EDITING].append(f"{edit.format(name=row['entry_point'])}\n\n```python\n{row['prompt'].strip()}\n```")
    groups["chat"] = [text for start in range(5) for text in groups["chat"][start::5]]  # the file sorts them by topic
    chosen = [
        [(category, [{"role": "user", "content": text}]) for text in texts[given.skip :][: given.per_category]]
        for category, texts in groups.items()
        if category in (given.categories or groups)
    ]
    if not any(chosen):
        raise SystemExit("There are no prompts: give --spec-bench, --humaneval or both.")
    return [prompt for row in zip_longest(*chosen) for prompt in row if prompt]


def _rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path else []


class Tally:
    """Sums for each category. A rate is all tokens over all seconds, so long answers count for more."""

    def __init__(self):
        self._sums = defaultdict(Counter)

    def add(self, category, engine, **amounts):
        for group in (category,) if category == EDITING else (category, ALL):
            self._sums[group, engine].update(amounts)

    def groups(self):
        return sorted({group for group, _ in self._sums}, key=lambda group: (group == EDITING, group == ALL, group))

    def rate(self, group, engine, per="seconds"):
        return self.ratio(group, engine, "tokens", per)

    def ratio(self, group, engine, amount, per):
        sums = self._sums[group, engine]
        return sums[amount] / sums[per] if sums[amount] and sums[per] else float("nan")
