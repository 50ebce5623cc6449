"""The readers of compiled files, against the real loader, pyelftools and nvcc."""

import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from elftools.elf.elffile import ELFFile

from moedoctor.probes.binaries.binary import inspect_binary
from moedoctor.probes.binaries.loader import Loader, loader_with_torch
from moedoctor.system.elf import read_symbols
from moedoctor.system.fatbin import GpuCode, read_gpu_code


def library(path, *flags):
    path.parent.mkdir(exist_ok=True)
    command = ["gcc", "-shared", "-Wl,--no-as-needed", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-x", "none"]
    subprocess.run([*command, *flags, "-o", path], input=b"", check=True)
    return path


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
@pytest.mark.parametrize("with_variable", [False, True])
def test_libraries_resolve_as_ld_so_resolves_them(tags, with_variable, tmp_path, env):
    for folder in ("own", "listed"):
        middle = library(tmp_path / folder / "libmiddle.so", library(tmp_path / folder / "libleaf.so"))
    top = library(tmp_path / "top.so", middle, f"-Wl,{tags},-rpath,$ORIGIN/own")
    env |= {"LD_LIBRARY_PATH": str(tmp_path / "listed")} if with_variable else {}
    listing = subprocess.check_output(["ldd", top], env=env, text=True)
    expected = {name: None if path == "not" else Path(path) for name, path in re.findall(r"(\S+) => (\S+)", listing)}
    found = {each.name: each.path for each in Loader(env=env).resolve(top)}
    assert {name: found[name] for name in expected} == expected


def test_what_torch_loads_is_what_a_real_import_loads():
    code = "import torch; print(open('/proc/self/maps').read())"
    mapped = subprocess.check_output([sys.executable, "-c", code], text=True)
    loaded = loader_with_torch(Path(sys.executable), Path(torch.__file__).parent).loaded
    assert "libtorch_cpu.so" in loaded
    assert [each for each in loaded.values() if f"{each.path.resolve()}\n" not in mapped] == []


def test_symbols_agree_with_pyelftools():
    path = Path(torch.__file__).parent / "lib/libc10.so"
    with path.open("rb") as file:
        symbols = list(ELFFile(file).get_section_by_name(".dynsym").iter_symbols())
    undefined = {s.name for s in symbols if s["st_shndx"] == "SHN_UNDEF" and s["st_info"]["bind"] == "STB_GLOBAL"}
    defined = {s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF" and s["st_info"]["bind"] != "STB_LOCAL"}
    assert read_symbols(path) == (defined, undefined)


def test_damage_is_reported_and_never_raised(tmp_path):
    path = library(tmp_path / "lib.so")
    whole, chance = path.read_bytes(), random.Random(0)
    for length in (0, 3, 63, 64, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert inspect_binary(path, Loader()).problem
    loader = Loader()
    for number in range(300):
        damaged = bytearray(whole)
        for _ in range(20):
            damaged[chance.choice((1, -1)) * chance.randrange(6, 2000)] = chance.randrange(256)
        (copy := tmp_path / f"{number}.so").write_bytes(damaged)
        assert inspect_binary(copy, loader).path == copy


def test_gpu_code(toolkit, write, tmp_path):
    targets = ["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90a,code=sm_90a"]
    source = write("kernel.cu", "__global__ void kernel() {}")
    subprocess.run([toolkit.nvcc, *targets, "-c", source, "-o", tmp_path / "kernel.o"], check=True)
    assert list(map(str, read_gpu_code(tmp_path / "kernel.o"))) == ["sm_80", "sm_90a", "compute_80"]


@pytest.mark.parametrize(
    ("code", "gpus"),
    [
        (GpuCode("cubin", 80), [80, 89]),
        (GpuCode("ptx", 89), [89, 90, 100, 103, 120]),
        (GpuCode("ptx", 90, "a"), [90]),
        (GpuCode("ptx", 100, "f"), [100, 103]),
    ],
)
def test_where_code_runs(code, gpus):
    assert list(filter(code.runs_on, [75, 80, 89, 90, 100, 103, 120])) == gpus


def test_the_loader_searches_glibc_hwcaps_and_expands_lib_as_the_real_one_does(tmp_path):
    def library(path, *flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["gcc", "-shared", "-x", "c", "/dev/null", "-x", "none", "-o", path, *flags], check=True)
        return path

    for name, folder in (("plain", "lib64"), ("tuned", "glibc-hwcaps/x86-64-v2"), ("tuned", ".")):
        library(tmp_path / folder / f"lib{name}.so", f"-Wl,-soname,lib{name}.so")
    for folder in ("lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"):
        shutil.copytree(tmp_path / "lib64", tmp_path / folder)
    links = ("-Wl,--no-as-needed", tmp_path / "lib64/libplain.so", tmp_path / "libtuned.so")
    user = library(tmp_path / "user.so", *links, "-Wl,-rpath,$ORIGIN/$LIB:$ORIGIN")
    real = dict(re.findall(r"(lib\w+\.so) => (\S+)", subprocess.check_output(["ldd", user], text=True)))
    assert {each.name: str(each.path) for each in Loader().resolve(user) if each.name in real} == real
    assert len(real) == 2
