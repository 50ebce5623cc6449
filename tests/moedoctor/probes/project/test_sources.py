import pytest
from packaging.version import Version

from moedoctor.probes.project.needs import Use
from moedoctor.probes.project.preprocessor import live_lines
from moedoctor.probes.project.sources import scan_sources, version_macros
from moedoctor.system.trees import TooLarge

MACROS = version_macros(Version("10.2"), Version("1.13"), Version("2.8.3"))


@pytest.mark.parametrize(
    ("condition", "live"),
    [
        ("CUDA_VERSION >= 11000", {"no": True}),
        ("defined(CUDA_VERSION) && CUDA_VERSION < 11000L // old", {"yes": True}),
        ("TORCH_VERSION_MAJOR > 1 || \\\n (TORCH_VERSION_MAJOR == 1 && TORCH_VERSION_MINOR >= 13)", {"yes": True}),
        ("!defined __HIP_PLATFORM_AMD__", {"yes": True}),
        ("NCCL_VERSION_CODE >= NCCL_VERSION(2, 10, 0)", {"no": True}),
        ("UNKNOWN && 0", {"no": True}),
        ("UNKNOWN", {"yes": False, "no": False}),
        ("__has_include(<cuda_bf16.h>)", {"yes": False, "no": False}),
    ],
)
def test_conditions(condition, live):
    lines = live_lines(f"#if {condition}\nyes\n#else\nno\n#endif", MACROS)
    assert {text: certain for _, text, certain in lines} == live


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_tree_like_fastmoe(saved, write, tmp_path):
    setup = """flags, libs = [], []
if os.environ.get('USE_NCCL', '1') == '1':
    flags.append('-DWITH_NCCL')
    libs.append('rccl' if is_rocm else 'nccl')
home = os.environ.get('ROOT', '/usr/local/cuda')
CUDAExtension('x', sources=['cuda/a.cu'], libraries=libs)
"""
    write("setup.py", saved(setup))
    write("cuda/a.cu", saved('#include "utils/b.h"\n#ifdef WITH_NCCL\n#include <nccl.h>\n#endif\n'))
    write("cuda/utils/b.h", saved("#ifndef B\n#define B\n#include <cublas_v2.h>\nint t = CUDA_R_16BF;\n#endif\n"))
    write("cuda/unused.cu", "#include <cudnn.h>")
    needs = scan_sources(tmp_path, macros=MACROS, env={})
    assert [(use.name, use.certain) for use in needs.cuda_headers] == [("nccl.h", True), ("cublas_v2.h", True)]
    assert [use.name for use in needs.libraries] == ["nccl"] and not needs.cuda_paths
    assert needs.features == (Use("CUDA bfloat16", "cuda/utils/b.h:4, CUDA_R_16BF"),)
    assert not scan_sources(tmp_path, env={"USE_NCCL": "0"}).libraries


def test_a_tree_that_is_too_large_is_refused(write, tmp_path, monkeypatch):
    monkeypatch.setattr("moedoctor.system.trees.MOST_ENTRIES", 0)
    write("a.cu")
    with pytest.raises(TooLarge):
        scan_sources(tmp_path)


def test_what_depends_on_a_look_at_the_machine_is_not_certain(write, tmp_path):
    write(
        "setup.py",
        "if os.path.exists(old):\n  flags = ['-DOLD']\nif '--extra' in sys.argv:\n  build('b.cu')\nglob('src/*.cu')",
    )
    write("src/a.cu", "#ifdef OLD\n#include <ATen/Old.h>\n#endif\n#include <cuda.h>")
    write("b.cu", "#include <cudnn.h>")
    needs = scan_sources(tmp_path)
    found = {use.name: use.certain for use in (*needs.torch_headers, *needs.cuda_headers)}
    assert found == {"ATen/Old.h": False, "cudnn.h": False, "cuda.h": True}


def test_no_value_is_followed_through_a_variable(write):
    script = "S = '14'\nfor n in (70, 80): flags += [f'-gencode=arch=compute_{n},code=sm_{n}', '-std=c++' + S]"
    needs = scan_sources(write("setup.py", script).parent)
    assert [use.name for use in needs.archs] == ["any"] and not needs.standards


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", "a = 99999\n" + "a = a * a\n" * 40),
        ("setup.py", "a = " + "1 + " * 50_000 + "1"),
        ("setup.py", "a = " + "-" * 50_000 + "1"),
        ("setup.py", "if " + "a." * 2000 + "b: pass"),
        ("setup.py", "a = ['\\0.cu', '-I\\0', '*' * 9, '/.cu', '/*.cu', '**/*.cu']"),
        ("a.cu", "#if A\n" * 20_000 + "#endif\n" * 20_000),
        ("a.cu", "".join(f"#ifndef A{n}\n#endif\n" for n in range(20_000))),
        ("a.cu", "/* " * 200_000),
        ("a.cu", '"' + '\\"' * 200_000),
        ("a.cu", "#if " + "(" * 100_000 + "\n#if " + "!" * 1900 + "A\n#define A \\\n" * 20_000),
        ("CMakeLists.txt", "set(A x)\n" + "set(A ${A}${A})\n" * 60),
    ],
    ids=lambda value: value[:12],
)
def test_a_hostile_file_is_read_within_the_limit(name, text, write):
    write("a.cu")
    assert "Reading stopped" not in str(scan_sources(write(name, text).parent).unread)


def test_reading_stops_at_the_limit_and_says_so(write, monkeypatch):
    monkeypatch.setattr("moedoctor.probes.project.sources.MOST_SECONDS", -1)
    assert "Reading stopped" in scan_sources(write("a.cu").parent).unread[0]


@pytest.mark.parametrize(
    ("arguments", "certain"),
    [
        ("include_dirs=[f'{nccl_root}/include']", (False, True)),
        ("library_dirs=[os.path.join(paths.NCCL_HOME, 'lib')]", (True, False)),
        ("extra_compile_args=['-I' + find_nccl(), f'-L{nccl}/lib']", (False, False)),
        ("include_dirs=[f'{here}/include', CUDA_HOME], library_dirs=[cudnn_root]", (True, True)),
    ],
)
def test_a_script_may_find_a_library_whose_folder_it_works_out(arguments, certain, write):
    write("a.cpp", "#include <nccl.h>\n#include <cuda.h>")
    needs = scan_sources(write("setup.py", f"CUDAExtension('a', ['a.cpp'], libraries=['nccl'], {arguments})").parent)
    nccl, cuda = needs.cuda_headers
    assert (nccl.certain, needs.libraries[0].certain) == certain and cuda.certain


def test_a_folder_below_one_that_is_worked_out_is_sought_beside_the_script(write):
    root = write("lib/libown.a").parents[1]
    write("setup.py", "CUDAExtension('a', ['a.cpp'], library_dirs=[f'{here}/lib'])")
    assert scan_sources(root).lib_dirs == (root / "lib",)


def test_a_part_of_a_word_is_no_library(write):
    script = "flags = [f'-l:{name}', '-lpython' + version, f'{wheel}-linux.whl', '-l:libz.so.1'] + ['-lm']"
    assert [use.name for use in scan_sources(write("setup.py", script).parent).libraries] == [":libz.so.1", "m"]


@pytest.mark.parametrize(("code", "standards"), [("#include <torch/extension.h>", ["14"]), ("", [])])
def test_only_code_that_includes_torch_needs_its_standard(code, standards, write):
    write("a.cpp", '#include "a.h"')
    write("a.h", code)
    root = write("setup.py", "Extension('a', ['a.cpp'], extra_compile_args=['-std=c++14'])").parent
    assert [use.name for use in scan_sources(root).standards] == standards
