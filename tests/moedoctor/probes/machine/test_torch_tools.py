import os
from unittest import mock

import pytest
from torch.utils.cpp_extension import _find_cuda_home

from moedoctor.probes.machine.torch_tools import predict_extension_tools


@pytest.mark.parametrize("names", [(), ("CUDA_PATH",), ("CUDA_HOME", "CUDA_PATH")])
def test_the_home_is_the_one_that_torch_finds(names, write, tmp_path, env):
    write("wrapped/bin/nvcc", "#!/bin/sh\n")
    env |= {"PATH": f"{tmp_path}/wrapped/bin:{env['PATH']}", **{name: str(tmp_path / name) for name in names}}
    with mock.patch.dict(os.environ, env, clear=True):
        expected = _find_cuda_home()
    assert str(predict_extension_tools(env).home.path) == expected


@pytest.mark.parametrize("name", ["CUDA_HOME", "CUDA_PATH"])
def test_an_empty_variable_does_what_it_does_to_torch(name, write, tmp_path, env):
    write("bin/nvcc", "#!/bin/sh\n")
    env |= {"PATH": f"{tmp_path}/bin:{env['PATH']}", name: ""}
    with mock.patch.dict(os.environ, env, clear=True):
        expected = _find_cuda_home()
    home = predict_extension_tools(env).home
    assert (str(home.path) if home else "") == expected


@pytest.mark.parametrize(
    ("variables", "name", "source"),
    [
        ({"CXX": "a", "NVCC_CCBIN": "b"}, "b", "NVCC_CCBIN"),
        ({"NVCC_CCBIN": "b", "NVCC_PREPEND_FLAGS": "-ccbin=x -O2 --compiler-bindir c"}, "c", "NVCC_PREPEND_FLAGS"),
        ({"NVCC_PREPEND_FLAGS": "-ccbin=c", "CC": "d"}, "d", "CC"),
        ({"CC": "d", "NVCC_APPEND_FLAGS": '-ccbin "e f"'}, "e f", "NVCC_APPEND_FLAGS"),
        ({"NVCC_CCBIN": "/usr/bin"}, "/usr/bin/gcc", "NVCC_CCBIN"),
    ],
)
def test_nvccs_host_compiler(variables, name, source, env):
    host = predict_extension_tools(env | variables).nvcc_host
    assert (host.compiler.name, host.variable) == (name, source)


def test_a_gcc_beside_nvcc_comes_before_the_one_on_the_path(write, tmp_path, env):
    write("bin/nvcc", "#!/bin/sh\n")
    gcc = write("bin/gcc", '#!/bin/sh\nexec g++ "$@"')
    for variables in ({}, {"CC": "gcc"}):
        assert predict_extension_tools({**env, **variables, "CUDA_HOME": str(tmp_path)}).nvcc_host.compiler.path == gcc
