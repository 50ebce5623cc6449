import shutil
import subprocess

import pytest

from moedoctor.probes.machine.compiler import describe_compiler, find_compilers


@pytest.mark.parametrize("name", ["g++", "ccache g++", "g++ -pthread"])
def test_the_real_gcc(name):
    compiler = describe_compiler(name)
    assert str(compiler) == "gcc " + subprocess.check_output(["g++", "-dumpfullversion"], text=True).strip()
    assert (str(compiler.path), compiler.c_path.name) == (shutil.which("g++"), "gcc")


def test_clang_is_not_taken_for_the_gcc_that_it_imitates(write):
    macros = "-D__clang_major__=17 -D__clang_minor__=0 -D__clang_patchlevel__=6"
    assert str(describe_compiler(write("a b/c++", f'#!/bin/sh\nexec g++ {macros} "$@"'))) == "clang 17.0.6"


def test_absent_broken_and_silent_are_told_apart(write):
    absent = describe_compiler("g++-0")
    broken = describe_compiler(write("gcc", "#!/bin/sh\necho 'fatal error: no cc1plus' >&2; echo end >&2; exit 1"))
    silent = describe_compiler("true")
    assert (absent.path, absent.problem) == (None, "g++-0 is not on PATH")
    assert (broken.version, broken.answered, broken.problem) == (None, True, "fatal error: no cc1plus")
    assert (silent.version, silent.answered) == (None, False)


def test_each_compiler_is_found_once_and_the_named_one_first(write, tmp_path, env):
    older, newer, named = (write(name, '#!/bin/sh\nexec g++ "$@"') for name in ("x/g++-9", "x/g++-10", "mine"))
    (tmp_path / "x" / "g++-11").symlink_to(shutil.which("g++"))
    found = find_compilers({**env, "CXX": str(named)}, extra_dirs=[tmp_path / "x"])
    assert found[0].path == named
    assert [compiler.path for compiler in found if tmp_path / "x" in compiler.path.parents] == [newer, older]
