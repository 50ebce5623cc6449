import platform
import shlex

import pytest
from packaging.version import Version

from moedoctor.probes.machine.toolkit import describe_toolkit, find_nvrtc, find_toolkits, follow_wrappers, is_bare_link

TARGET = "targets/sbsa-linux" if platform.machine() == "aarch64" else "targets/x86_64-linux"
NVCC_11_5 = "#!/bin/sh\necho 'Cuda compilation tools, release 11.5, V11.5.119'\n"
HOST_CONFIG = """\
#if (__clang_major__ >= 9) || (__clang_major__ < 3)
#error -- unsupported HOS clang version!
#if __GNUC__ > 11

#if (__clang_major__ >= 13) || (__clang_major__ < 3)
#error -- unsupported clang version!
"""


def test_a_real_toolkit_is_described_from_its_files(toolkit):
    assert toolkit.version.release[:2] == toolkit.runtime_version.release
    assert toolkit.max_gcc >= 12 and toolkit.max_clang >= 14
    assert toolkit.header("cuda_runtime.h") and toolkit.library("libcudart_static.a")
    assert toolkit.header("absent.h") is None


def test_a_wrapper_that_computes_the_path_is_followed(toolkit, write, env):
    wrapper = write("a b/bin/nvcc", '#!/bin/sh\nexec "$REAL/nvcc" "$@"\n')
    env |= {"REAL": str(toolkit.nvcc.parent), "NVCC_PREPEND_FLAGS": "--nonsense"}
    assert describe_toolkit(wrapper.parent.parent, env).root == toolkit.root


def test_a_wrapper_is_followed_where_there_is_no_gcc(toolkit, write):
    wrapper = write("bin/nvcc", f'#!/bin/sh\n# was /bin/nvcc\nexec {shlex.quote(str(toolkit.nvcc))} "$@"\n')
    assert follow_wrappers(wrapper, {"PATH": "/nonexistent"}) == toolkit.nvcc


def test_every_way_to_one_toolkit_counts_once(toolkit, tmp_path, env):
    link = tmp_path / "nvcc"
    link.symlink_to(toolkit.nvcc)
    found = find_toolkits({**env, "CUDA_HOME": str(toolkit.root), "PATH": f"{tmp_path}:{env['PATH']}"})
    assert [each.nvcc for each in found].count(toolkit.nvcc) == 1
    assert found[0].found_by[:2] == ("CUDA_HOME", "PATH")
    assert is_bare_link(link) and not is_bare_link(toolkit.nvcc)


@pytest.mark.parametrize(
    ("layout", "root", "nvcc", "include", "lib"),
    [
        ("nvidia", "cuda", "bin", "include", "lib64"),
        ("conda", "env", "bin", f"{TARGET}/include", f"{TARGET}/lib"),
        ("wheel", "nvidia/cu13", "bin", "include", "lib"),
        ("debian", "usr", "lib/nvidia-cuda-toolkit/bin", "include", f"lib/{platform.machine()}-linux-gnu"),
    ],
)
def test_layouts(layout, root, nvcc, include, lib, write, tmp_path, env):
    program = write(f"{root}/{nvcc}/nvcc", NVCC_11_5)
    write(f"{root}/{include}/cuda_runtime_api.h", "#define CUDART_VERSION  11050\n")
    write(f"{root}/{include}/crt/host_config.h", HOST_CONFIG)
    write(f"{root}/{lib}/libnvrtc.so.11.2")
    write(f"{root}/{lib}/libnvrtc-builtins.so.11.5")
    if layout == "conda":
        write("env/conda-meta/history")
        write("env/include/zlib.h")
    if layout == "debian":
        write("usr/bin/nvcc", f'#!/bin/sh\nexec {program} "$@"\n')

    found = describe_toolkit(tmp_path / root, env)
    assert (found.layout, found.root, found.nvcc) == (layout, tmp_path / root, program)
    assert (found.include_dirs, found.lib_dirs) == ((found.root / include,), (found.root / lib,))
    assert (found.version, found.runtime_version) == (Version("11.5.119"), Version("11.5"))
    assert (found.nvrtc.version, found.max_gcc, found.max_clang) == (Version("11.5"), 11, 12)


def test_toolkits_off_the_path_are_found(write, tmp_path, env):
    hidden = [write(f"{root}/bin/nvcc", NVCC_11_5) for root in ("site/nvidia/cu13", "store/nvidia/cu13", "env")]
    write(".conda/environments.txt", f"{tmp_path / 'removed'}\n\n{tmp_path / 'env'}\n")
    found = find_toolkits(env, sys_path=[tmp_path / "site"], extra_roots=[tmp_path / "store"])
    assert [toolkit.nvcc for toolkit in found if tmp_path in toolkit.nvcc.parents] == hidden


@pytest.mark.parametrize(
    ("script", "problem"), [("#!/bin/sh\necho hello", "unexpected answer: hello"), ("not a program", "could not start")]
)
def test_an_nvcc_that_does_not_answer_is_a_problem(script, problem, write, tmp_path, env):
    write("bin/nvcc", script)
    found = describe_toolkit(tmp_path, env)
    assert found.version is None and problem in found.problem


def test_a_folder_without_nvcc_is_no_toolkit(tmp_path):
    assert describe_toolkit(tmp_path) is None and describe_toolkit(tmp_path / "absent") is None


def test_nvrtc_under_the_name_that_old_wheels_gave_it(write, tmp_path):
    write("libnvrtc-builtins.so")
    library = write("libnvrtc-08c4863f.so.10.2")
    nvrtc = find_nvrtc([tmp_path])
    assert (nvrtc.path, nvrtc.version) == (library, Version("10.2"))
