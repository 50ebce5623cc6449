import os
import re
import sys
from pathlib import Path

import pytest
from torch.utils import cpp_extension

from moedoctor.probes.machine.cpp_extension import read_cpp_extension


def test_the_standard_is_the_one_that_torch_passes(write, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with pytest.raises(RuntimeError, match="stop here"):
        cpp_extension.load("empty", [str(write("empty.cpp", "#error stop here"))], build_directory=str(tmp_path))
    (passed,) = set(re.findall(r"-std=c\+\+([0-9]+)", (tmp_path / "build.ninja").read_text()))
    assert read_cpp_extension(Path(cpp_extension.__file__).parents[1]).standard == int(passed)


@pytest.mark.parametrize("prose", ['"""\n{}\n"""', "r'''It's\n{}\n'''", "# It's\n# {}\nmark = '\"\"\"'"])
def test_what_the_builder_only_talks_about(prose, write):
    talk = "command = ['ninja', '-n', '-std=c++23', 'native', 'PYTORCH_NVCC', 'TORCH_NO_COMPILER_WRAPPER', FileBaton()]"
    code = "mark, flag = '#', '-std=c++17'\ncommand = ['ninja', '--version']\n\"\"\"CUDA_INC_PATH\"\"\""
    found = read_cpp_extension(write("utils/cpp_extension.py", f"{prose.format(talk)}\n{code}").parents[1])
    assert (found.standard, found.no_op_line, found.no_op_flag) == (17, 5, "--version")
    assert not (found.knows_native or found.prefixes_ccache or found.lock_is_a_file)
    assert found.ignored_variables == ("PYTORCH_NVCC", "CUDA_INC_PATH")
