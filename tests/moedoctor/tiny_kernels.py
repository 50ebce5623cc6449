"""A tiny source tree, really compiled, with the traits that make a build hard to reproduce."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import moedoctor
from moedoctor.kernels.build import Request, build_kernels
from moedoctor.probes.machine.driver import Driver
from moedoctor.system.progress import Reporter

SOURCES = {
    "common/answer.cuh": "#define ANSWER 42\n",
    "api.cu": """
#include <cassert>
#include <string>
#include "common/answer.cuh"
#define EXPORT extern "C" __attribute__((visibility("default")))
namespace { __global__ void fill(int* out) { assert(out); *out = ANSWER; } }
EXPORT void moecore_fill(int* out) { fill<<<1, 1>>>(out); }
EXPORT int moecore_answer() { return std::stoi(std::to_string(ANSWER)); }
EXPORT const char* moecore_stamp() { return __FILE__ __DATE__ __TIME__; }
EXPORT int private_name() { return 0; }
#ifdef MOECORE_SM90
EXPORT int moecore_hopper() { return 1; }
#endif
""",
    # Only sm_90a has this instruction, and the file has no external symbol.
    "sm90/gemm.cu": """
namespace {
__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
volatile auto keep = &fence;
}
""",
}


class Project(Reporter):
    """A checkout of moedoctor beside the tiny sources, and a store."""

    def __init__(self, root):
        self.root, self.csrc, self.home = root, root / "csrc", root / "store"
        self.compiled, self.notes = [], {}
        shutil.copytree(Path(moedoctor.__file__).parent, root / "moedoctor")

    def write(self, name, text):
        (self.csrc / name).parent.mkdir(parents=True, exist_ok=True)
        (self.csrc / name).write_text(text)

    def script(self, name, body):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def progress(self, step, done, total):
        if step.endswith(".cu"):
            self.compiled.append(step)

    def note(self, label, text):
        self.notes[label] = text

    def build(self, archs=("sm_90",), driver=None, **options):
        self.compiled = []
        return build_kernels(Request(archs, source_dir=self.csrc, home=self.home, **options), self, driver or Driver())

    def start(self, *arguments):
        command = [sys.executable, "-m", "moedoctor", "build", *map(str, arguments)]
        env = {**os.environ, "MOECORE_HOME": str(self.home)}
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=self.root, env=env, stdout=pipe, stderr=pipe, text=True)

    def report(self, *arguments):
        child = self.start("--json", *arguments)
        return json.loads(child.communicate()[0]), child.returncode

    @staticmethod
    def answer(library):
        return ctypes.CDLL(str(library)).moecore_answer()


def new_project(root):
    project = Project(root)
    for name, text in SOURCES.items():
        project.write(name, text)
    return project
