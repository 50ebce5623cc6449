import pytest
from packaging.version import Version

from moedoctor.probes.project.needs import Use
from moedoctor.probes.project.preprocessor import live_lines
from moedoctor.probes.project.source_tree import TooLarge
from moedoctor.probes.project.sources import scan_sources, version_macros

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
    monkeypatch.setattr("moedoctor.probes.project.source_tree.MOST_FILES", 0)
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


@pytest.mark.parametrize(
    ("script", "archs"),
    [
        ("for n in (70, 80): flags += ['-gencode', f'arch=compute_{n},code=sm_{n}']", ["sm_70", "sm_80"]),
        ("ARCHS = ['90a']\nflags = [f'-gencode=arch=compute_{n},code=sm_{n}' for n in ARCHS]", ["sm_90a"]),
        ("for n in (70, 80): flags += ['-gencode=arch=compute_%d,code=sm_%d' % (n, n)]", ["sm_70", "sm_80"]),
        ("ARCHS = [70]\nARCHS.pop()\nflags = [f'-gencode=arch=compute_{n},code=sm_{n}' for n in ARCHS]", []),
        ("for n in (70, 80):\n if old(n): continue\n flags += [f'-gencode=arch=compute_{n},code=sm_{n}']", []),
        ("for n in (7, 8):\n n *= 10\n flags += [f'-gencode=arch=compute_{n},code=sm_{n}']", []),
        ("for n in (gpu.sm,): flags += [f'-gencode=arch=compute_{n},code=sm_{n}']", []),
    ],
)
def test_architectures_that_a_loop_spells_out(script, archs, write):
    assert [use.name for use in scan_sources(write("setup.py", script).parent).archs if use.certain] == archs


@pytest.mark.parametrize("flag", ["f'-std=c++{S}'", "'-std=c++' + S", "'-std=c++%s' % S", "'-std=c++{}'.format(S)"])
@pytest.mark.parametrize(
    ("start", "standards"),
    [
        ("S = '14'", ["14"]),
        ("S = '14'\nif is_new(): S = '20'", []),
        ("S = '14'\nfrom settings import S", []),
        ("S = standard()", []),
    ],
)
def test_a_flag_that_is_put_together_from_a_constant(flag, start, standards, write):
    root = write("setup.py", f"{start}\nCppExtension('a', ['a.cpp'], extra_compile_args=[{flag}])").parent
    assert [use.name for use in scan_sources(root).standards] == standards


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


@pytest.mark.parametrize(("kind", "standards"), [("CppExtension", ["14"]), ("Extension", [])])
def test_only_a_package_that_is_built_with_torch_needs_its_standard(kind, standards, write):
    root = write("setup.py", f"{kind}('a', ['a.cpp'], extra_compile_args=['-std=c++14'])").parent
    assert [use.name for use in scan_sources(root).standards] == standards
