"""The example logs, in a file for each finding id. Each begins with a line `### IDS KIND SOURCE`.

IDS is the first cause, or `none`. `a|b` accepts either, and `a+b` wants both in that order. All are model-labelled.

KIND says where the text comes from. Personal details are replaced in all.
    report      the diagnostic lines of a public GitHub report
    run         the output of the real tool
    message     a message as it stands in a tool's source or binary, with its values filled in
    composed    written for the tests: prose, near misses and combinations
"""

import re
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent / "examples"


class Example(NamedTuple):
    name: str
    label: str
    kind: str
    text: str

    def accepts(self, findings):
        ids = [finding.id for finding in findings] or ["none"]
        return ids == self.label.split("+") if "+" in self.label else ids[0] in self.label.split("|")


def load(path):
    _, *parts = re.split(r"^### (\S+) (\w+) (.+)\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    entries = zip(parts[::4], parts[1::4], parts[2::4], parts[3::4], strict=True)
    return [Example(f"{path.stem}:{source}", label, kind, text) for label, kind, source, text in entries]


EXAMPLES = [example for path in sorted(FOLDER.glob("*.txt")) for example in load(path)]
