"""A check as a report for a bug tracker, with nothing in it that names the user or the machine."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from moedoctor.cli.check_tables import Section, verdict_rows
from moedoctor.findings import Finding
from moedoctor.rules.works import Works
from moedoctor.system.redaction import redact

# Names that are also words of a report are replaced only within paths, or where they name an owner.
_ORDINARY_WORDS = re.compile(r"root|user|build(er)?|test|admin|cuda|torch|python|conda|gpu|host|docker|[a-z]{1,3}")


def render(tables: Sequence[Section], findings: Iterable[Finding], works: Works) -> str:
    """All values stand in code blocks, where neither Markdown nor HTML is read."""
    hide = anonymiser()

    def block(lines: Iterable[str]) -> str:
        text = "\n".join(lines)
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
        return f"{fence}text\n{text}\n{fence}"

    def table(rows: Sequence[tuple[str, str]]) -> str:
        width = max(len(label) for label, _ in rows) + 2
        return block(label.ljust(width) + hide(value) for label, value in rows)

    (_, machine), *details = tables
    parts = ["## moedoctor check", table(machine)]
    for finding in findings:
        parts += [f"### {finding.severity}: `{finding.id}`", block(map(hide, _lines(finding)))]
    parts += ["### What works", block(f"{a:3}  {label}: {hide(reason)}" for a, label, reason in verdict_rows(works))]
    for title, rows in details:
        heading, _, subject = title.partition(" /")
        rows = [("Folder", f"/{subject}"), *rows] if subject else rows
        parts += [f"<details><summary>{hide(heading)}</summary>", table(rows), "</details>"]
    return "\n\n".join(parts)


def _lines(finding: Finding) -> Iterator[str]:
    yield finding.summary
    yield from (f"  {line}" for line in finding.evidence)
    for consequence in finding.consequences:
        first, *rest = _lines(consequence)
        yield from (f"  Leads to [{consequence.id}] {first}", *(f"  {line}" for line in rest))
    for number, fix in enumerate(finding.fixes):
        yield f"  {'Or' if number else 'Fix'}: {fix.summary}"
        yield from [f"      {fix.command}"] if fix.command else []


def anonymiser(env: Mapping[str, str] = os.environ) -> Callable[[str], str]:
    """A function that takes secrets, the home folder, and the names of the user and the host out of a text."""
    homes, users = {env.get("HOME", "")}, {env.get("USER", ""), env.get("LOGNAME", ""), env.get("SUDO_USER", "")}
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(os.getuid())
        homes.add(account.pw_dir)
        users.add(account.pw_name)
    homes = {path.rstrip("/") for home in homes if home for path in (home, os.path.realpath(home))}
    hosts = {
        part for host in (socket.gethostname(), env.get("HOSTNAME", "")) for part in (host, host.partition(".")[0])
    }

    rules = [(r"(?:(?<=; owner )|(?<=belongs to ))[^\s).]+", "<user>")]
    rules += [(rf"(?:(?<![\w./])|(?<=-[IL])){re.escape(home)}(?![\w.-]*\w)", "~") for home in _longest_first(homes)]
    for names, placeholder in ((hosts, "<host>"), (users, "<user>")):
        for name in _longest_first(names):
            word = re.escape(name)
            if _ORDINARY_WORDS.fullmatch(name):
                rules.append((rf"(?:(?<=/)|(?<=-of-)){word}(?![\w.-])", placeholder))
            else:
                rules.append((rf"(?<![A-Za-z0-9<]){word}(?![A-Za-z0-9>])", placeholder))

    def hide(text: str) -> str:
        text = redact(text, env)
        for pattern, placeholder in rules:
            text = re.sub(pattern, placeholder, text)
        return text

    return hide


def _longest_first(texts: Iterable[str]) -> list[str]:
    return sorted(filter(None, texts), key=len, reverse=True)
