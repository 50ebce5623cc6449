import os

import pytest

from moedoctor.extensions.source import identify, mirror


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("https://example.org/a/b", "git"),
        ("git+ssh://git@example.org/a/b.git@v1", "git"),
        ("git@example.org:a/b.git", "git"),
        ("some-name[extra]==1.0", "pypi"),
    ],
)
def test_kinds_of_source(text, kind):
    assert identify(text).kind == kind


@pytest.mark.parametrize("text", ["", "./absent", "absent/", "absent-1.0.tar.gz", "--index-url=x", "/"])
def test_a_mistyped_path_is_not_sought_on_pypi(text):
    with pytest.raises(ValueError):
        identify(text)


def test_a_token_is_not_shown():
    assert str(identify("https://me:secret@example.org/a")) == "https://example.org/a"


def test_the_copy_follows_the_source_and_keeps_only_its_own_objects(tmp_path):
    def write(root, *names):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("1")

    tree, copy = tmp_path / "tree", tmp_path / "copy"
    write(tree, "same.cu", "edited.cu", "gone.cu", "build/temp.x/stale.o", "m.cpython-311.so", ".venv/pyvenv.cfg")
    (tree / "link.cu").symlink_to(tree / "same.cu")
    mirror(tree, copy)
    write(copy, "build/temp.x/own.o", "build/lib.x/old.so", "generated.py")
    for name in ("same.cu", "edited.cu"):
        os.utime(copy / name, (5, 5))
    (tree / "gone.cu").unlink()
    (tree / "edited.cu").write_text("2")
    os.utime(tree / "edited.cu", (1, 1))
    mirror(tree, copy)
    files = {path.relative_to(copy).as_posix() for path in copy.rglob("*") if path.is_file()}
    assert files == {"same.cu", "edited.cu", "link.cu", "build/temp.x/own.o"}
    assert (copy / "same.cu").stat().st_mtime == 5 < (copy / "edited.cu").stat().st_mtime
    assert (copy / "link.cu").resolve() == copy / "same.cu"
