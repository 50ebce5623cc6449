import functools

import pytest

from moedoctor.catalog.explanations import EXPLANATIONS
from moedoctor.logs import explain, text
from moedoctor.logs.clues import CIRCUMSTANCES, VERSIONS
from moedoctor.logs.scan import scan
from moedoctor.logs.signatures import SIGNATURES, failures
from moedoctor.logs.wording import Wording
from tests.moedoctor.logs.corpus import EXAMPLES

WORDINGS = [Wording(pattern) for pattern in dict.fromkeys(each for entry in SIGNATURES for each in entry.wordings)]


@functools.cache
def sightings():
    scans = (scan(text.blocks([example.text])) for example in EXAMPLES)
    return [(each.pattern, each.signature(seen.circumstances)) for seen in scans for each in seen.sightings]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_the_first_cause(example):
    findings = explain(example.text)
    assert example.accepts(findings), findings
    assert all(finding.evidence and finding.fixes for finding in findings)


def test_examples_are_filed_under_their_id_and_say_where_they_come_from():
    assert [e.name for e in EXAMPLES if not e.label.startswith(e.name.partition(":")[0])] == []
    assert {example.kind for example in EXAMPLES} == {"report", "run", "message", "composed"}


def test_every_signature_has_an_example():
    shown = {signature for _, signature in sightings()}
    assert [(entry.id, entry.name or entry.wordings[0]) for entry in SIGNATURES if entry not in shown] == []


def test_every_wording_has_an_example():
    shown = {pattern for pattern, _ in sightings()}
    assert [wording.pattern for wording in WORDINGS if wording.pattern not in shown] == []


def test_ids_and_circumstances_exist():
    special = {failures.NOISE, failures.PROGRAM_ERROR, failures.SUCCESS}
    assert {entry.id for entry in SIGNATURES} - set(EXPLANATIONS) == special
    asked_for = {name for entry in SIGNATURES for name in (entry.needs, entry.unless)}
    assert asked_for <= {None, "library", "program", *CIRCUMSTANCES}


def test_every_wording_compiles_and_has_a_cue():
    clues = [Wording(pattern) for group in (*VERSIONS.values(), *CIRCUMSTANCES.values()) for pattern in group]
    for wording in (*WORDINGS, *clues):
        assert wording.is_raised or len(wording.cue) >= 2, wording.pattern
        assert wording.regex.pattern


def test_no_match_is_lost_to_the_filter():
    anywhere = [wording for wording in WORDINGS if not wording.is_raised]
    for first in range(0, len(EXAMPLES), 80):
        block = text.Block("".join(example.text[:1000] for example in EXAMPLES[first : first + 12]), 1)
        found = {wording.pattern for wording in anywhere if wording.may_occur(block) and any(wording.find(block))}
        assert found == {wording.pattern for wording in anywhere if wording.regex.search(block.folded)}
