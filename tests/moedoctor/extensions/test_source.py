import io
import os
import subprocess
import tarfile

import pytest

from moedoctor.extensions.mirror import mirror
from moedoctor.extensions.obtain import unpack
from moedoctor.extensions.source import identify, read_requirements
from moedoctor.system.trees import TooLarge
from moedoctor.toolchain.failure import BuildFailed


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("https://example.org/a/b", "git"),
        ("git+ssh://git@example.org/a/b.git@v1", "git"),
        ("git@example.org:a/b.git", "git"),
        ("some-name[extra]==1.0", "pypi"),
        ("name @ git+https://example.org/a/b", "git"),
        ("https://example.org/a-1.tar.gz?sig=x", "archive"),
        ("https://example.org/a-1-py3-none-any.whl", "wheel"),
    ],
)
def test_kinds_of_source(text, kind):
    assert identify(text).kind == kind


@pytest.mark.parametrize("text", ["", "./absent", "absent/", "absent-1.0.tar.gz", "--index-url=x", "/"])
def test_a_mistyped_path_is_not_sought_on_pypi(text):
    with pytest.raises(ValueError):
        identify(text)


@pytest.mark.parametrize("url", ["me:secret@example.org/a", "me:p@ss@example.org/a", "example.org/a?token=secret"])
def test_a_token_is_not_shown(url):
    assert (str(identify(f"https://{url}")), identify(f"https://{url}").label) == ("https://example.org/a", "a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requirements_file(encoding, tmp_path):
    (tmp_path / "ext").mkdir()
    (tmp_path / "ext/setup.py").touch()
    (tmp_path / "more.txt").write_text("b ; python_version < '3'\n")
    text = "# Ours\r\n--no-index\r\na[x]==1 \\\r\n  # pinned\r\n-e ./ext\r\n\r\n-r more.txt\r\n"
    (tmp_path / "r.txt").write_bytes(text.encode(encoding))
    sources, variables = read_requirements(tmp_path / "r.txt")
    assert [(str(each), each.editable) for each in sources] == [
        ("a[x]==1", False),
        (f"{tmp_path}/ext", True),
        ("b", False),
    ]
    assert sources[2].marker and variables == {"PIP_NO_INDEX": "1"}


@pytest.mark.parametrize("line", ["-r r.txt", "-c other.txt", "a==1 --hash=sha256:00", "./absent", "-e name"])
def test_a_line_that_cannot_be_followed_is_refused(line, tmp_path):
    (tmp_path / "r.txt").write_text(line)
    with pytest.raises(ValueError, match=r"r\.txt"):
        read_requirements(tmp_path / "r.txt")


@pytest.mark.parametrize("members", [{"../out": None}, {"a/up": "../..", "a/up/out": None}, {"link": "/etc"}, {}])
def test_an_archive_writes_nothing_outside_its_folder(members, tmp_path):
    archive = tmp_path / "a.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for name, target in members.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = (tarfile.SYMTYPE, target) if target else (tarfile.REGTYPE, "")
            tar.addfile(member, io.BytesIO())
    if not members:
        archive.write_bytes(b"<html>Not found</html>")
    with pytest.raises(BuildFailed):
        unpack(identify(str(archive)), archive, tmp_path / "unpacked")
    assert not (tmp_path / "out").exists()


def test_the_copy_leaves_out_pipes_follows_no_link_and_refuses_a_bottomless_tree(tmp_path):
    tree, copy = tmp_path / "tree", tmp_path / "copy"
    (tree / "a").mkdir(parents=True)
    os.mkfifo(tree / "pipe")
    (tree / "a/up").symlink_to("..")
    (tree / "loop").symlink_to("loop")
    mirror(tree, copy)
    assert (os.listdir(copy), (copy / "a/up").resolve()) == (["a"], copy)
    subprocess.run(["mkdir", "-p", "d/" * 150], cwd=tree, check=True)
    with pytest.raises(TooLarge):
        mirror(tree, copy)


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
