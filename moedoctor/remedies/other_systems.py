"""Advice for logs from Windows and from AMD's ROCm, where that for Linux and CUDA does not hold."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator

from moedoctor.actions import Action, ByHand, CondaInstall, Install, SetVariable
from moedoctor.findings import Fix
from moedoctor.remedies.from_log import Values, advises

_PROMPT = 'Build in Visual Studio\'s "x64 Native Tools Command Prompt"'
_USE_SDK = SetVariable("DISTUTILS_USE_SDK", "1")
_PORTABLE_COMMAND = re.compile(r"(?:python|git|moedoctor|nvidia-smi|winget|reg|mkdir) [^$]*")
_SHOW_GFX = ByHand("rocminfo | grep -o -m1 'gfx[0-9a-f]*'")


def for_windows(fixes: Iterable[Fix], values: Values) -> Iterator[Fix]:
    """Spell each fix for cmd, or for PowerShell if the log shows it. Those that need Linux are left out."""
    is_powershell = "powershell" in values
    for fix in fixes:
        lines = [_line(action, is_powershell) for action in fix.actions if action.command]
        if re.search(r"gcc|g\+\+|LD_LIBRARY_PATH", fix.summary) or not all(lines):
            continue
        script = ("; " if is_powershell else " && ").join(map(str, lines))
        yield Fix(fix.summary, ByHand(script)) if lines and script != fix.command else fix


def _line(action: Action, is_powershell: bool) -> str | None:
    if isinstance(action, SetVariable):
        if not re.fullmatch(r"[\w .:;+\\/-]*", str(action.value)):
            return None
        return f'$env:{action.name} = "{action.value}"' if is_powershell else f'set "{action.name}={action.value}"'
    command = str(action.command)
    if not (isinstance(action, Install | CondaInstall) or _PORTABLE_COMMAND.fullmatch(command)):
        return None
    if "'" not in command:
        return command
    # Both shells take double quotes, inside which these characters still have a meaning.
    words = shlex.split(command)
    if any(re.search(r'["%`$!]', word) for word in words):
        return None
    return " ".join(word if shlex.quote(word) == word else f'"{word}"' for word in words)


@advises("fs.path-too-long")
def _short_paths(values: Values) -> Iterator[Fix]:
    short = (ByHand(r"mkdir C:\t"), SetVariable("TMP", r"C:\t"), SetVariable("TEMP", r"C:\t"))
    if "git" in values:
        yield Fix("Let git write long paths.", ByHand("git config --global core.longpaths true"))
    yield Fix("Use a short temporary folder, and keep a clone of the project in a short folder too.", *short)
    key = r"HKLM\SYSTEM\CurrentControlSet\Control\FileSystem"
    enable = ByHand(f"reg add {key} /v LongPathsEnabled /t REG_DWORD /d 1 /f", needs_root=True)
    yield Fix("As an administrator, switch on long paths. That helps Python and pip, but not MSVC.", enable)


@advises("compiler.missing", on="windows")
def _msvc(values: Values) -> Iterator[Fix]:
    yield Fix(f"{_PROMPT}, and tell torch to use its compiler.", _USE_SDK)
    if "variable" not in values:
        workload = '--override "--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"'
        install = ByHand(f"winget install Microsoft.VisualStudio.2022.BuildTools {workload}")
        yield Fix("If there is no such prompt, install the C++ build tools.", install)


@advises("compiler.too-new", "compiler.too-old", "compiler.known-bug", on="windows")
def _other_msvc(values: Values) -> Iterator[Fix]:
    if values.get("bug") == "compiled_autograd":
        define = SetVariable("NVCC_APPEND_FLAGS", "-DUSE_CUDA")
        yield Fix("Define USE_CUDA, with which torch's header leaves out the code that MSVC rejects.", define)
    yield Fix(
        "Add a release of MSVC that this CUDA lists in Visual Studio's installer, and choose it with "
        "`vcvars64.bat -vcvars_ver=`.",
        _USE_SDK,
    )
    yield Fix("Use a newer CUDA toolkit and torch, or a prebuilt wheel.")


@advises("toolkit.missing", "toolkit.bad-home", on="windows")
def _windows_toolkit(values: Values) -> Iterator[Fix]:
    version = values.get("torch_cuda")
    root = rf"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v{version}"
    summary = f"Install NVIDIA's CUDA toolkit {version or 'of the version that torch was built with'}"
    show = ByHand('python -c "import torch; print(torch.version.cuda)"')
    if version:
        yield Fix(f"{summary}, and name it.", SetVariable("CUDA_HOME", root))
    else:
        yield Fix(f"{summary}, and open a new prompt. If this prints None, install a CUDA build of torch first:", show)


@advises("python.headers-missing", on="windows")
def _python_files(values: Values) -> Iterator[Fix]:
    yield Fix("Copy the folders `include` and `libs` from a full install of this Python release to beside python.exe.")


@advises("link.library-missing", on="windows")
def _import_library(values: Values) -> Iterator[Fix]:
    if values.get("name", "").startswith("python"):
        yield from _python_files(values)
    else:
        yield Fix(f"{_PROMPT}, and add the folder of the .lib file to the variable LIB.", _USE_SDK)


@advises("loader.library-missing", "loader.wrong-library", "torch.import-failed", on="windows")
def _dlls(values: Values) -> Iterator[Fix]:
    runtime = Fix("Install the newest Visual C++ runtime.", ByHand("winget install Microsoft.VCRedist.2015+.x64"))
    wheel = Fix("Install the package's wheel for this torch's release and CUDA, and import torch before it.")
    yield from (wheel, runtime) if "module" in values and "runtime" not in values else (runtime, wheel)
    yield Fix("Python looks for a module's DLLs only in folders named with os.add_dll_directory, and not on PATH.")


@advises("toolkit.missing", "toolkit.bad-home", "toolkit.headers-missing", on="rocm")
def _rocm_toolkit(values: Values) -> Iterator[Fix]:
    name = values.get("name", "")
    if re.match(r"cu|nv", name.rpartition("/")[2]):
        yield Fix("This part of the project is for CUDA only. Use its ROCm port, or build without that part.")
    root = (SetVariable(variable, "/opt/rocm") for variable in ("ROCM_HOME", "ROCM_PATH"))
    yield Fix("Install the whole ROCm SDK, of the release in torch.version.hip, and name its root.", *root)


@advises("toolkit.too-old", "toolkit.too-new", on="rocm")
def _other_rocm(values: Values) -> Iterator[Fix]:
    yield Fix("Use the release of ROCm that the project names, with a torch built for it.")


@advises("arch.unsupported", "build.no-arch", on="rocm")
def _rocm_targets(values: Values) -> Iterator[Fix]:
    yield Fix("Put only your GPU's name in PYTORCH_ROCM_ARCH, and rebuild. This shows it:", _SHOW_GFX)
    yield Fix("If that is the one refused, use a release of ROCm and of the project that supports it.")


@advises("arch.not-in-binary", on="rocm")
def _rocm_binary(values: Values) -> Iterator[Fix]:
    yield Fix(
        "Install a torch for a ROCm that supports this GPU, and name it in PYTORCH_ROCM_ARCH to rebuild:", _SHOW_GFX
    )
    yield Fix("A Radeon can often run the code of its family: set HSA_OVERRIDE_GFX_VERSION to 10.3.0 or 11.0.0.")


@advises("driver.no-gpu", on="rocm")
def _rocm_device(values: Values) -> Iterator[Fix]:
    yield Fix(
        "Join the groups render and video, give a container /dev/kfd and /dev/dri, and check HIP_VISIBLE_DEVICES."
    )
