"""CMake files and Makefiles. Where the real tool is installed, it is the reference."""

import json
import random
import shutil
import subprocess

import pytest
from packaging.version import Version

from moedoctor.probes.project.build_files.cmake import read_cmake
from moedoctor.probes.project.build_files.make import read_makefile
from moedoctor.probes.project.sources import scan_sources, version_macros

MAKEFILE = r"""# A comment
MODE ?= fast
FLAGS := -std=c++14 \
    -DA=1
LATE = -D$(MODE)
ifeq ($(MODE), fast)
  FLAGS += -O3
else ifdef OTHER
  FLAGS += -O1
else
  FLAGS += -O0
endif
include more.mk
ifneq "$(OS)" "Windows_NT"
LIBS += $(addprefix -l,cublas nccl)
endif
OBJECTS = $(patsubst src/%.cu,%.o,$(wildcard src/*.cu))
.PHONY: all test
all: ext.so
%.o: src/%.cu
	@nvcc $(FLAGS) $(LATE) ${ARCHS:%=-gencode=arch=compute_%,code=sm_80} -c $< -o $@
ext.so: $(OBJECTS)
	$(CXX) -shared $^ -o $@ $(LIBS)
	ls -la
test:
	$(CXX) test.cpp -o test -lgtest
"""
CMAKE = """cmake_minimum_required(VERSION 3.18)
project(ext CXX)
#[[ set(CMAKE_CXX_STANDARD 11)
]]
option(WITH_X "Some (more) words" ON)
set(STANDARD 14 CACHE STRING "The standard")
IF(WIN32 OR (NOT WITH_X AND UNIX))
  add_definitions(-DWRONG)
elseif("$ENV{MODE}" STREQUAL "slow")
  set(STANDARD 17)
else()
  string(APPEND CMAKE_CXX_FLAGS " -DA -DB")
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD ${STANDARD})
add_subdirectory(src)
"""
SAVED = [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")]


def spelt(command):
    return [word.text for word in command.words]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("variables", [{}, {"MODE": "slow"}, {"MODE": "slow", "OTHER": "1", "OS": "Windows_NT"}])
def test_the_commands_are_those_of_make(variables, saved, write, tmp_path, env):
    files = [write("Makefile", MAKEFILE), write("more.mk", "ARCHS = 80\n"), write("src/a.cu")]
    printed = subprocess.check_output(["make", "-ns"], cwd=tmp_path, env=env | variables, text=True)
    write("Makefile", saved(MAKEFILE))
    commands = read_makefile(files[0], files, variables)
    assert sorted(map(spelt, commands)) == sorted(line.split() for line in printed.splitlines() if " -o " in line)
    assert all(word.certain for command in commands for word in command.words)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_the_flags_are_those_of_cmake(write, tmp_path, env):
    inner = "add_library(ext a.cpp)\ntarget_compile_options(ext PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-DC>)\n"
    files = [write("CMakeLists.txt", CMAKE), write("src/CMakeLists.txt", inner), write("src/a.cpp")]
    for variables in ({}, {"MODE": "slow"}):
        cmake = ["cmake", "-B", "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
        subprocess.run(cmake, cwd=tmp_path, env=env | variables, check=True, capture_output=True)
        real = json.loads((tmp_path / "build/compile_commands.json").read_text())[0]["command"].split()
        for saved in SAVED:
            write("CMakeLists.txt", saved(CMAKE))
            (command,) = read_cmake(files[0], files, None, variables)
            flags = [{word for word in words if word.startswith(("-D", "-std"))} for words in (spelt(command), real)]
            assert flags[0] == flags[1]


def certain_needs(write, tmp_path, files):
    write("bind.cpp", '#include "bind.h"')
    write("bind.h", "#include <torch/extension.h>")
    write("kernel.cu")
    for name, text in files.items():
        write(name, text)
    needs = scan_sources(tmp_path, macros=version_macros(Version("12.4"), None, None), env={})
    assert not needs.unread
    uses = (*needs.standards, *needs.abi_flags, *needs.archs, *needs.libraries, *needs.cuda_paths)
    return " ".join(use.name for use in uses if use.certain)


OLD = "set(CMAKE_CXX_STANDARD 14)\n"
BIND = "\nadd_library(ext bind.cpp)\n"
KERNEL = "\nadd_library(kernel kernel.cu)\n"


@pytest.mark.parametrize(
    ("expected", "files"),
    [
        ("14", {"CMakeLists.txt": OLD + BIND}),
        ("", {"CMakeLists.txt": OLD + BIND, "setup.py": "CUDAExtension('ext', ['bind.cpp'])"}),
        ("14", {"CMakeLists.txt": OLD + BIND, "setup.py": "CMakeExtension('ext')"}),
        ("", {"CMakeLists.txt": f"option(A a ON)\nif(A)\n{OLD}endif(){BIND}", "setup.py": "['cmake', '-DA=OFF']"}),
        ("17", {"CMakeLists.txt": f"{OLD}{BIND}set_property(TARGET ext PROPERTY CXX_STANDARD 17)"}),
        ("", {"CMakeLists.txt": f"{OLD}{BIND}target_compile_features(ext PRIVATE cxx_std_17)"}),
        ("", {"CMakeLists.txt": f"{OLD}if(Torch_VERSION GREATER 2)\nset(CMAKE_CXX_STANDARD 17)\nendif(){BIND}"}),
        ("", {"CMakeLists.txt": f"set(CMAKE_CUDA_STANDARD 11){KERNEL}{BIND}"}),
        (
            "",
            {"CMakeLists.txt": f"if(CUDA_VERSION VERSION_LESS 12)\nset(CUDA_NVCC_FLAGS -arch=sm_35)\nendif(){KERNEL}"},
        ),
        ("sm_70 compute_80", {"CMakeLists.txt": f'set(CMAKE_CUDA_ARCHITECTURES "70-real;80-virtual"){KERNEL}'}),
        ("", {"CMakeLists.txt": f"set(CMAKE_CUDA_ARCHITECTURES 35)\nfind_package(Torch){KERNEL}"}),
        ("cublas", {"CMakeLists.txt": f"{KERNEL}{BIND}target_link_libraries(ext kernel fmt::fmt glog CUDA::cublas)"}),
        ("", {"CMakeLists.txt": "add_executable(t tests/t.cpp)\ntarget_link_libraries(t -lgtest)", "tests/t.cpp": ""}),
        ("", {"CMakeLists.txt": f"find_path(X cuda.h HINTS /usr/local/cuda/include){KERNEL}"}),
        ("", {"Makefile": "a: bind.cpp\n\tg++ -D_GLIBCXX_USE_CXX11_ABI=$(shell python abi.py) $< -o a"}),
        ("0", {"Makefile": "a: bind.cpp\n\tg++ -D_GLIBCXX_USE_CXX11_ABI=0 $< -o a"}),
        ("", {"Makefile": "a: bind.cpp\n\tg++ $< -o a -L`python where.py` -lits"}),
        ("", {"Makefile": "GPU=0\nifeq ($(GPU),1)\nL=-lcublas\nendif\na:\n\tg++ bind.cpp -o a $(L)"}),
        ("nccl", {"Makefile": "all:\n\t$(MAKE) -C src", "src/Makefile": "a:\n\tnvcc ../kernel.cu -o a -lcuda -lnccl"}),
        ("", {"Makefile": "lint:\n\truff check -o x\n\tls -la /usr/local/cuda"}),
    ],
)
def test_what_is_certain(expected, files, write, tmp_path):
    assert certain_needs(write, tmp_path, files) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Makefile", "A = $(A) x\nall: $(A)"),
        ("Makefile", "A := x\n" + "A := $(A) $(A)\n" * 60),
        ("CMakeLists.txt", "set(A x)\n" + "set(A ${A}${A})\n" * 60),
        ("CMakeLists.txt", "project(never closed"),
    ],
)
def test_a_file_that_makes_no_sense_is_named(name, text, write, tmp_path):
    write(name, text)
    assert scan_sources(tmp_path, env={}).unread[0].startswith(name)


@pytest.mark.parametrize(("name", "text"), [("Makefile", MAKEFILE), ("CMakeLists.txt", CMAKE + BIND)])
def test_no_damage_makes_it_raise_or_run_anything(name, text, write, tmp_path):
    chance = random.Random(0)
    for _ in range(200):
        characters = list(text + "$(shell touch ran)\n")
        for _ in range(6):
            start = chance.randrange(len(characters))
            characters[start : start + chance.randrange(9)] = chance.choice('$(){}"%:\n\t\\#\0')
        write(name, "".join(characters))
        scan_sources(tmp_path, env={})
    assert [path.name for path in tmp_path.iterdir()] == [name]
