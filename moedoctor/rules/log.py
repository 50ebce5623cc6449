"""Join a log from this machine to the machine's findings: the log says what failed, and the machine says why."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from moedoctor.actions import Action, ByHand, Install, SetVariable
from moedoctor.facts import Facts, LoggedFailure
from moedoctor.findings import Finding, Fix
from moedoctor.rules import module, packages, torch

_SEEN_AT_IMPORT = ("abi.", "loader.", "extension.not-built", "python.dependency-missing", "link.symbol-undefined")


def join(facts: Facts, log: LoggedFailure, findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings with those that explain the log first, each quoting it."""
    joined, rest = [], list(findings)
    for logged in log.findings:
        quote = tuple(f"In the log, {line}" for line in logged.evidence[:1])
        if cause := _cause(facts, logged, rest):
            rest.remove(cause)
        elif not (cause := packages.conflict_behind(facts, log.error, log.modules)):
            joined.append(_from_the_log_alone(facts, log, logged))
            continue
        severity = "error" if logged.severity == "error" else cause.severity
        joined.append(replace(cause, severity=severity, evidence=(*cause.evidence, *quote)))
    return [*joined, *rest]


def _cause(facts: Facts, logged: Finding, findings: Sequence[Finding]) -> Finding | None:
    """Find the machine's finding with the same id, else one that stops the log's packages, else one of its subject."""
    of_imports = [*torch.installation(facts), *module.modules(facts)] if facts.request.modules else []
    errors = [each for each in findings if each.severity == "error"]
    candidates = (
        *(each for each in findings if each.severity != "info" and each.id == logged.id),
        *(each for each in errors if logged.id in (effect.id for effect in each.consequences)),
        *(each for each in errors if each in of_imports),
        *(each for each in errors if each.id.partition(".")[0] == logged.id.partition(".")[0]),
    )
    return next(iter(candidates), None)


def _from_the_log_alone(facts: Facts, log: LoggedFailure, logged: Finding) -> Finding:
    """Word a fault that the machine does not confirm. It is only `info` if it has been cured since."""
    imports = [each.imported for each in facts.modules if each.asked]
    imports_now = imports and all(each and not (each.error or each.failures) for each in imports)
    is_gone = imports_now and (log.at_import or logged.id.startswith(_SEEN_AT_IMPORT))
    settings = logged.fixes[0].actions if logged.fixes else ()
    is_set = all(isinstance(each, SetVariable) and facts.variables.get(each.name) == each.value for each in settings)
    if is_gone or (settings and is_set):
        note = "The packages that the log names import now." if is_gone else "Its fix is in effect now."
        return Finding(logged.id, "info", logged.summary, (*logged.evidence[:1], note))

    def unproven(action: Action) -> Action:
        """No later check could show that it helped, so only a variable is set without a person."""
        if isinstance(action, Install):
            action = replace(action, installer=facts.python.installer)
        return action if isinstance(action, SetVariable) or not action.command else ByHand(action.command)

    return replace(logged, fixes=tuple(Fix(fix.summary, *map(unproven, fix.actions)) for fix in logged.fixes))
