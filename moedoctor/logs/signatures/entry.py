"""What a signature is."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal

Role = Literal["cause", "symptom", "hint"]


class Signature:
    """One kind of fault, in all the wordings that tools have for it (see `moedoctor.logs.wording`).

    Signatures may share wordings: the first whose conditions hold takes the sighting.

    name: what the wording's group `name` must match in full, with its case.
    member: the same for its group `member`.
    needs: a key of `clues.CIRCUMSTANCES` that the log must show, or the sighting's `origin`.
    unless: one that it must not.
    says: the summary, with fields from the wording's groups and the log's versions. By default the catalog's title.
    role: a symptom gives way to any cause. A hint counts only where a failure that it explains comes with it.
    may_be_harmless: programs also catch this error and carry on, so its label ("warning", "info") is believed.
    """

    def __init__(
        self,
        finding_id: str,
        *wordings: str,
        name: str | None = None,
        member: str | None = None,
        needs: str | None = None,
        unless: str | None = None,
        says: str | None = None,
        role: Role = "cause",
        may_be_harmless: bool = False,
    ) -> None:
        self.id, self.wordings, self.name, self.needs, self.unless = finding_id, wordings, name, needs, unless
        self.member, self.says, self.role, self.may_be_harmless = member, says, role, may_be_harmless

    def fits(self, values: Mapping[str, str], circumstances: set[str]) -> bool:
        applies = self.needs in (None, *circumstances) and self.unless not in circumstances
        wanted = (("name", self.name), ("member", self.member))
        return applies and all(re.fullmatch(pattern, values.get(group, "")) for group, pattern in wanted if pattern)
