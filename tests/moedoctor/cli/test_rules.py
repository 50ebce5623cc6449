import json

import pytest
from click.testing import CliRunner

from moedoctor.catalog.explanations import EXPLANATIONS
from moedoctor.cli import main


def rules(*arguments):
    return CliRunner().invoke(main, ["rules", *arguments])


def test_every_id_is_listed():
    assert [line.split()[0] for line in rules().output.splitlines() if line[0] != " "] == sorted(EXPLANATIONS)
    assert [rule["id"] for rule in json.loads(rules("--json").output)["rules"]] == sorted(EXPLANATIONS)


@pytest.mark.parametrize("typed", ["ninja.no-op", "[ninja.no-op]"])
def test_one_is_explained(typed):
    result = rules(typed)
    assert result.exit_code == 0
    assert EXPLANATIONS["ninja.no-op"].cause in " ".join(result.output.split())


def test_an_unknown_id_is_a_wrong_call_with_a_hint():
    result = rules("toolkit.badhome")
    assert result.exit_code == 2 and "Did you mean toolkit.bad-home" in result.output
