import pytest

from moedoctor.system import archs


@pytest.mark.parametrize(
    ("spellings", "arch"),
    [
        ("sm_80 8.0 80 SM_80 sm80 compute_80 8.0+PTX", "sm_80"),
        ("9.0a sm_90a 90a 9.0a+PTX Hopper", "sm_90"),
        ("10.0 100 sm_100f", "sm_100"),
        ("12.0 120 sm_120a", "sm_120"),
    ],
)
def test_spellings(spellings, arch):
    assert {archs.parse(word) for word in spellings.split()} == {(arch,)}


@pytest.mark.parametrize("word", ["", "8", "12", "sm_", "8.0.1", "h100", "8.10", "sm_80;ls", "-80", "080", "gfx90a"])
def test_anything_else_is_refused_by_name(word):
    with pytest.raises(ValueError, match="not a GPU architecture"):
        archs.parse(word)


@pytest.mark.parametrize(
    ("requested", "gpus", "listed", "chosen", "warnings"),
    [
        (["sm_120", "sm_80", "sm_80"], [(9, 0)], "8.6", ("sm_80", "sm_120"), 0),
        ([], [(9, 0), (8, 6), (9, 0)], "8.0", ("sm_86", "sm_90"), 0),
        ([], [(7, 5), (8, 0)], "", ("sm_80",), 1),
        ([], [], '"7.0 7.5;8.0,9.0a+PTX"\r', ("sm_80", "sm_90"), 2),
        ([], [], "Ampere;nonsense", ("sm_80", "sm_86"), 1),
        ([], [], "native", ("sm_80", "sm_90"), 0),
        ([], [(7, 5)], "", ("sm_80", "sm_90"), 1),
    ],
)
def test_the_flag_then_gpus_then_the_list_then_the_default(requested, gpus, listed, chosen, warnings):
    choice = archs.choose(requested, gpus, listed)
    assert choice.archs == chosen
    assert [finding.severity for finding in choice.findings] == ["warning"] * warnings


def test_asking_for_an_old_arch_is_an_error():
    (finding,) = archs.choose(["sm_75", "sm_80"], [], "").findings
    assert (finding.id, finding.severity) == ("arch.unsupported", "error")
    assert "sm_75" in finding.summary
