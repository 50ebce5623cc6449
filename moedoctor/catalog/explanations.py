"""What each finding id means. Ids are public: add freely, never rename.

After a change, run `python -m moedoctor.catalog > docs/findings.md`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Explanation:
    title: str
    cause: str
    remedy: str


EXPLANATIONS = {
    "toolkit.missing": Explanation(
        "No CUDA toolkit",
        "There is no working `nvcc`, or none where torch looks. A driver and a CUDA build of torch run GPU code, "
        'but neither can compile it. The "CUDA Version" in `nvidia-smi` describes the driver, not a toolkit.',
        "For moecore, run `moedoctor build --fetch-toolkit`. For other extensions, install a toolkit of torch's "
        "CUDA version and set `CUDA_HOME` to it.",
    ),
    "toolkit.bad-home": Explanation(
        "CUDA_HOME is not a toolkit's root",
        "torch takes `CUDA_HOME`, else `CUDA_PATH`, else the folder two levels above the `nvcc` on `PATH`, else "
        "`/usr/local/cuda`, and does not test the result. A typing error, a removed toolkit, or a link or wrapper "
        "script named `nvcc` gives it a folder without the compiler or its headers.",
        "Set `CUDA_HOME` to the folder that holds both `bin/nvcc` and `include`.",
    ),
    "toolkit.headers-missing": Explanation(
        "A CUDA header is not found",
        "Toolkits from conda and PyPI come in pieces, so `nvcc` can be there without the headers of the runtime, "
        "cuBLAS or cuSPARSE. conda also keeps headers under `targets/`, where torch does not look.",
        "Install the piece that has the header, at the toolkit's version, or add its folder to `CPATH`.",
    ),
    "toolkit.inconsistent": Explanation(
        "The toolkit's parts are of different versions",
        "`nvcc`, `cicc`, `ptxas` and the headers must come from one release. Unpinned packages drift apart, and "
        "`ptxas` then refuses the PTX that `cicc` wrote.",
        "Install the toolkit again with one pin for all of it: `cuda-toolkit==X.Y.Z` from PyPI, or "
        "`cuda-version=X.Y` from conda-forge.",
    ),
    "toolkit.torch-mismatch": Explanation(
        "The toolkit is not torch's CUDA version",
        "An extension shares CUDA's libraries with torch. Across major versions torch's setuptools build refuses "
        "to start, while its just-in-time build goes ahead and can fail later. A different minor version only "
        "brings a warning. moecore's kernels are not affected.",
        "Point `CUDA_HOME` at a toolkit of torch's major version, or install the torch that was built for your "
        "toolkit.",
    ),
    "toolkit.too-old": Explanation(
        "The toolkit is older than the source needs",
        "The source uses a type, function or flag that came with a later CUDA. bfloat16, for one, needs CUDA 11.",
        "Use a newer toolkit, with a torch built for the same major version.",
    ),
    "toolkit.too-new": Explanation(
        "The toolkit has dropped something that the source uses",
        "Major releases of CUDA remove old interfaces, such as texture references in CUDA 12.",
        "Use a newer release of the project, or the toolkit and torch that it was written for.",
    ),
    "toolkit.glibc-conflict": Explanation(
        "The toolkit's headers clash with glibc",
        "glibc 2.41 and 2.42 declare maths functions (`sinpi`, `cospi`, `rsqrt`) that older toolkits declare "
        "differently. The error speaks of an incompatible exception specification in `mathcalls.h`.",
        "Put the toolkit's include folder in `CPLUS_INCLUDE_PATH`: nvcc allows the difference in system headers. Or "
        "use CUDA 13.0 or later with glibc 2.41, and 13.2 or later with 2.42. Or use conda-forge's gcc, which "
        "brings older glibc headers of its own.",
    ),
    "toolkit.fetch-failed": Explanation(
        "A toolkit could not be fetched",
        "`--fetch-toolkit` takes CUDA 13 from PyPI, with pip or uv. A driver older than 580 needs CUDA 12, which it "
        "takes from conda-forge, with conda, mamba or micromamba. That program is missing, or its download failed.",
        "Install the program that the finding names, check the network and the index settings, and try again.",
    ),
    "toolchain.trial-failed": Explanation(
        "The toolkit and the compiler fail a trial compile",
        "moedoctor proves a toolchain on a tiny kernel. This failed, for no known reason.",
        "Read the first error in the evidence. For torch's builds, look at the flags in the environment, and try "
        "another `CC` and `CXX`. For moecore's, try `--cuda-home` and `--cxx`, or `--fetch-toolkit`.",
    ),
    "compiler.missing": Explanation(
        "No working C++ compiler",
        "torch compiles `.cpp` files with `CXX`, else `c++`. `nvcc` compiles the host half of `.cu` files with "
        "`CC`, else `gcc`. One of them is absent, or is a gcc installed without its C++ half (`cc1plus`). "
        "gcc also needs an `as` and an `ld` that suit it, and takes the first on `PATH`.",
        "Install g++, or correct `CC`, `CXX` or `PATH`.",
    ),
    "compiler.too-old": Explanation(
        "The host compiler is too old",
        "Each `nvcc` has an oldest gcc, and torch's headers need a recent C++ standard. The errors appear deep "
        "inside torch's headers and do not name the compiler. torch also refuses a `CXX` that begins with "
        "`ccache`, or is neither gcc nor clang, as version 0.0.0.",
        "Set `CC` and `CXX` to a newer gcc that `nvcc` still accepts.",
    ),
    "compiler.too-new": Explanation(
        "The host compiler is too new for nvcc",
        "Each toolkit accepts gcc and clang up to a version stated in its `crt/host_config.h`. Setting `CXX` "
        "alone does not help, since torch gives `nvcc` the compiler in `CC`.",
        "Set `CC` and `CXX` to an older compiler, or use a newer toolkit.",
    ),
    "compiler.known-bug": Explanation(
        "This nvcc and this compiler fail together",
        "Some pairs inside the documented range do not work. The best known is nvcc 11.5 or 11.6 with gcc 11, "
        'which stops in `std_function.h` with "parameter packs not expanded".',
        "Change one of the two. Another gcc in `CC` and `CXX` is usually the smaller step.",
    ),
    "compiler.cxx-standard": Explanation(
        "The wrong C++ standard",
        "torch's headers need C++17 from torch 2.1 and C++20 from 2.14. A `-std` flag in the project or the "
        "environment overrides torch's own, and an old compiler may not know the standard at all.",
        "Remove the `-std` flag, so that torch chooses, and use a compiler that knows that standard.",
    ),
    "ninja.missing": Explanation(
        "ninja is not found",
        "torch's just-in-time builds and moecore's build need `ninja`. torch's setuptools build falls back to "
        "compiling one file at a time.",
        "Run `python -m pip install ninja`, and activate the environment so that its `bin` is on `PATH`.",
    ),
    "ninja.no-op": Explanation(
        "ninja succeeds and compiles nothing",
        "A widespread false fix changes `ninja -v` to `ninja --version` in torch's `cpp_extension.py`. ninja then "
        "prints its version, and the link fails for want of object files.",
        "Install torch again to undo the edit, rebuild, and read the first compiler error.",
    ),
    "build.stale": Explanation(
        "An old build is reused",
        "Objects, a cached module or a library were made from other sources, or with another torch or toolkit. "
        "torch's builds do not notice a change of torch or toolkit.",
        "For moecore, run `moedoctor build`. For another project, remove its `build` folder or its folder under "
        "`~/.cache/torch_extensions`, and rebuild.",
    ),
    "build.stale-lock": Explanation(
        "A left-over lock blocks the build",
        "Up to torch 2.13, a killed just-in-time build leaves a file named `lock`, and every later build waits "
        "for it without end.",
        "Make sure that no build is running, then delete that file.",
    ),
    "build.out-of-memory": Explanation(
        "The compiler was killed for lack of memory",
        "A file that includes torch's headers can take gigabytes to compile, and ninja runs about one for each core. "
        "Under a low `ulimit -v`, even importing torch fails.",
        "Run fewer jobs, with `MAX_JOBS=2` for example, or give the build more memory.",
    ),
    "build.source-missing": Explanation(
        "Part of the source was never fetched",
        "The project keeps a library such as CUTLASS in a git submodule. A plain `git clone` leaves that folder "
        "empty, and so does a downloaded archive. Some archives on PyPI lack even the project's own sources.",
        "Run `git submodule update --init --recursive` in a clone of the project.",
    ),
    "build.isolation": Explanation(
        "pip builds without your torch",
        "pip builds in a temporary environment, which holds no torch, or another one than the extension will run with.",
        "Install `setuptools` and `wheel`, then use `pip install --no-build-isolation`.",
    ),
    "build.no-arch": Explanation(
        "No GPU to build for, and no list of architectures",
        "torch asks the GPU which architecture to compile for. With none visible, as on a login node or in an "
        "image build, it stops with `IndexError: list index out of range`.",
        'Name the GPUs that will run the code, as in `TORCH_CUDA_ARCH_LIST="8.0;9.0"`.',
    ),
    "build.source-error": Explanation(
        "The code itself does not compile",
        "The compiler rejects the source, and no known fault of the environment explains it.",
        "Read the first error rather than the last, and report it to the project with your versions.",
    ),
    "build.stopped": Explanation(
        "The build stopped",
        "ninja, torch, setuptools and pip each report that the step below them failed. These closing lines never "
        "name the cause, so this finding appears only under the one that does.",
        "Fix the finding that it is listed under.",
    ),
    "build.not-reproduced": Explanation(
        "A replayed build differs from its manifest",
        "The same sources, toolchain and architectures give the same library, so one of them differs from what "
        "the manifest records.",
        "Use the recorded release of moecore, and name the recorded toolkit and compiler with `--cuda-home` and "
        "`--cxx`.",
    ),
    "build.damaged": Explanation(
        "A compiled file is damaged",
        "A library is cut short or does not match its checksum, as after an interrupted copy. Loading it could "
        "kill the process, so moecore does not.",
        "For moecore, run `moedoctor build`, or copy the library again. Install any other package again.",
    ),
    "arch.unsupported": Explanation(
        "The GPU architecture is refused",
        "`nvcc` is too old to know the architecture or has dropped it, torch does not accept its spelling, or the "
        "code needs a newer GPU. moecore's kernels need sm_80 or later.",
        "Correct `--arch` or `TORCH_CUDA_ARCH_LIST`, or use a toolkit that lists the architecture in `nvcc "
        "--list-gpu-code`.",
    ),
    "arch.not-in-binary": Explanation(
        "The binary has no code for this GPU",
        "Native code runs only within its major architecture, and PTX only on its own or later ones. CUDA's "
        'message is "no kernel image is available for execution on the device".',
        "Rebuild for this GPU. If the binary is torch's, install a build of torch that includes it.",
    ),
    "link.symbol-undefined": Explanation(
        "A compiled module uses a function that nothing defines",
        "A shared library links with undefined symbols, so a source file or a library that its build left out, or a "
        "declaration that differs from its definition, shows only at import.",
        "Build it again from a clean build folder. If that does not help, add the file or library to its `setup.py`.",
    ),
    "link.library-missing": Explanation(
        "The linker does not find a library",
        "`-lNAME` needs a file `libNAME.so` or `libNAME.a`. NVIDIA's wheels hold only versioned names, and "
        "`libcuda` comes with the driver or as a stub in the toolkit.",
        "Install the library's development package, or add its folder to `LIBRARY_PATH`.",
    ),
    "nccl.headers-missing": Explanation(
        "nccl.h is not found",
        "NCCL is not part of the CUDA toolkit. A CUDA build of torch from PyPI usually brings the header, in "
        "`site-packages/nvidia/nccl/include`.",
        "Add that folder to `CPATH`, so that the extension is built against the NCCL that torch loads.",
    ),
    "nccl.version": Explanation(
        "The wrong version of NCCL",
        "The source, the headers, torch and the library that loads disagree about NCCL's version, so a function "
        "is missing or has changed.",
        "Build against the NCCL that torch was installed with, and keep other copies off `LD_LIBRARY_PATH`.",
    ),
    "loader.library-missing": Explanation(
        "A shared library is not found at load time",
        "The module names a library that the loader cannot find. The number in the name tells which release it "
        "was built with: `libnvrtc.so.11.0` exists only in CUDA 11.0.",
        "If that release is installed, add its folder to `LD_LIBRARY_PATH`. Otherwise rebuild against the one you "
        "have: another release cannot stand in for it.",
    ),
    "loader.wrong-library": Explanation(
        "The wrong copy of a library loads",
        "The loader finds a library of the right name but the wrong kind: a stub meant for linking, another "
        "version, or one for another processor.",
        "Take its folder out of `LD_LIBRARY_PATH`, or rebuild on this machine.",
    ),
    "loader.torch-not-imported": Explanation(
        "The extension was imported before torch",
        "Extensions carry no path to `libc10.so` and torch's other libraries. They rely on torch having loaded them.",
        "Put `import torch` first.",
    ),
    "loader.libstdcxx-too-old": Explanation(
        "libstdc++ is too old",
        "The module was built by a newer gcc than the `libstdc++.so.6` that loads, so a `GLIBCXX` or `CXXABI` "
        "version is not found. conda environments often load an older copy than the system's.",
        "Update the environment's libstdc++, or rebuild with an older gcc.",
    ),
    "loader.glibc-too-old": Explanation(
        "glibc is too old",
        "The binary was built on a newer system than the one that runs it, so a `GLIBC` version is not found.",
        "Rebuild on the oldest system that must run it.",
    ),
    "abi.cxx11-mismatch": Explanation(
        "The other C++ string ABI",
        "libstdc++ has two layouts of `std::string`, chosen by `_GLIBCXX_USE_CXX11_ABI`. An extension built with "
        "the value that torch was not built with links, then fails at import with an undefined symbol.",
        "Remove the flag or give it torch's value, and rebuild from a clean build folder. For a prebuilt wheel, "
        "take the one made for torch's ABI.",
    ),
    "abi.torch-mismatch": Explanation(
        "Built against another torch",
        "torch's C++ interface changes with each release. After torch is replaced, an extension fails at import "
        "with an undefined symbol in `c10`, `at` or `torch`.",
        "Rebuild with `pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps`, from a clean "
        "build folder.",
    ),
    "python.shadowed": Explanation(
        "One copy of a package hides another",
        "Python imports the first copy that it finds, and the working directory, `PYTHONPATH` and the user site "
        "usually come before the environment. A source checkout then hides the installed package, and "
        "reinstalling changes nothing.",
        "Start Python from another folder, correct `PYTHONPATH`, or uninstall the copy that you do not want.",
    ),
    "python.headers-missing": Explanation(
        "Python.h is not found",
        "Linux distributions package Python's headers apart from Python.",
        "Install the package for your version, such as `python3.11-dev`, or use a Python from conda or uv.",
    ),
    "python.dependency-missing": Explanation(
        "A Python package is missing",
        "The project imports a package that it does not declare, or that was left out when it was installed. "
        "A release of that package that is too old has the same effect.",
        "Install that package into the same environment.",
    ),
    "python.version-conflict": Explanation(
        "Two packages are of releases that do not fit",
        "An installed package is too old or too new for another, or is left over from another release. pip only "
        "warns when an install breaks the requirements of a package that was there before.",
        "Install the release that the other package asks for. `python -m pip check` lists all such conflicts.",
    ),
    "python.import-failed": Explanation(
        "A package does not import",
        "The package is found, but raises an error when it is imported or first used.",
        "Read that error. If files of the package are missing or damaged, install it again.",
    ),
    "extension.not-built": Explanation(
        "The compiled module was never built",
        "The Python half of the package is there, and its compiled half is not. Some projects compile only on "
        "request, and moecore only with `moedoctor build`.",
        "For moecore, run `moedoctor build`. For another project, install it again with its build switch on, and "
        "with `pip install -v` to see the compiler's output.",
    ),
    "extension.degraded": Explanation(
        "The build fell back to less, and reported success",
        "Some projects catch a failed CUDA or NCCL build and try again without it. pip reports success over a "
        "module that cannot use the GPU.",
        "Find the first error in the output of `pip install -v`, fix that, and rebuild.",
    ),
    "torch.missing": Explanation(
        "torch is not installed",
        "This interpreter has no torch. It may be in another environment, or `pip` may belong to another Python.",
        "Activate the right environment, or run `python -m pip install torch`.",
    ),
    "torch.import-failed": Explanation(
        "torch does not import",
        "`import torch` raises an error or kills the process. Usual causes are an interrupted install, or a "
        "library on `LD_LIBRARY_PATH` that replaces one of torch's.",
        "Try without `LD_LIBRARY_PATH`, then install torch again with its dependencies.",
    ),
    "torch.cpu-only": Explanation(
        "torch is a CPU-only build",
        "This torch cannot use a GPU or build CUDA extensions, whatever toolkit is installed. moecore's portable "
        "path works with it, and so does building moecore's kernels for another machine.",
        "Install a CUDA build of torch that the driver can run.",
    ),
    "torch.too-old": Explanation(
        "torch is too old",
        "The project uses something that only a later torch has. moecore needs torch 2.6 or later; moedoctor does not.",
        "Upgrade torch, then rebuild any other extensions that you have.",
    ),
    "torch.modified": Explanation(
        "torch's installed files were changed",
        "`torch/utils/cpp_extension.py` differs from the hash in torch's `RECORD`. Advice on the web often edits it "
        "to silence an error, and every later build inherits the change. Or torch's headers were removed to save room, "
        "or one release was installed over another.",
        "Unless the edit is wanted, install torch again with `--force-reinstall --no-deps`.",
    ),
    "torch.api-removed": Explanation(
        "The source uses something that torch has removed",
        "The project needs a header or function that this torch lacks. Most often it was written for an older torch, "
        "as with `THC/THC.h`.",
        "Use a newer release of the project, or the torch that it was written for.",
    ),
    "driver.missing": Explanation(
        "No NVIDIA driver",
        "The machine has no GPU, its driver is not loaded, or the container was started without GPUs. This is "
        "normal on a login node and in an image build. Compiling needs no driver.",
        "To run GPU code, install the driver, or start the container with `--gpus all`.",
    ),
    "driver.too-old": Explanation(
        "The driver is too old",
        "A driver runs native code from any toolkit of its own CUDA major version or an earlier one. It runs PTX "
        "only from toolkits no newer than itself.",
        "Use a torch and a toolkit that the driver can run, and build for the exact GPU. Or upgrade the driver.",
    ),
    "driver.mismatch": Explanation(
        "The driver's libraries do not match its kernel module",
        "The driver was upgraded and the old kernel module is still loaded, or a `libcuda` from a `cuda-compat` "
        "package is loaded where it does not fit. CUDA reports error 803 or 804.",
        "Take any `compat` folder out of `LD_LIBRARY_PATH`, or reboot.",
    ),
    "driver.no-gpu": Explanation(
        "The driver shows no GPU",
        "The driver works, but this process may use no GPU. `CUDA_VISIBLE_DEVICES` hides them, or a scheduler or "
        "container gave it none.",
        "Correct `CUDA_VISIBLE_DEVICES`, or ask the scheduler for a GPU.",
    ),
    "driver.unusable": Explanation(
        "The driver is there, but CUDA does not start",
        "Starting CUDA fails for another reason than versions: a stopped fabric manager, a missing `nvidia-uvm` "
        "module, device files that this user may not open, or a failed GPU.",
        "Read `nvidia-smi` and the kernel's log. The cure usually needs an administrator.",
    ),
    "fs.permission": Explanation(
        "A file or folder may not be read or written",
        "The folder is read-only or belongs to another user, often after an install or a build as root.",
        "Use a folder of your own: a virtual environment, `MOECORE_HOME` or `TORCH_EXTENSIONS_DIR`.",
    ),
    "fs.no-space": Explanation(
        "The disk is full",
        "Compilers write large temporary files, and home folders on clusters have small quotas.",
        "Free some space, or point `TMPDIR`, `MOECORE_HOME` or `TORCH_EXTENSIONS_DIR` at another disk.",
    ),
    "fs.path-too-long": Explanation(
        "A path is too long for Windows",
        "Windows limits paths to 260 characters. pip builds deep inside the temporary folder, and some projects nest "
        "their sources deeply too. MSVC keeps the limit even where Windows has long paths switched on.",
        "Build in a short folder with a short `TMP`, and switch on long paths in Windows and in git.",
    ),
    "platform.unsupported": Explanation(
        "This platform is not supported",
        "The checks and moecore's kernels need Linux on x86-64 or aarch64, and NVIDIA's CUDA. moecore's portable "
        "path runs wherever torch does.",
        "Use Linux, or WSL 2 on Windows.",
    ),
    "probe.failed": Explanation(
        "Something could not be examined",
        "A program that moedoctor asked did not start, hung, crashed or printed nonsense. Nothing is known of "
        "that part, so it does not count as sound.",
        "Run the command in the evidence yourself, to see why.",
    ),
    "install.not-found": Explanation(
        "No release fits",
        "The index has no release of that name and version with a wheel for this Python, system and processor, or the "
        "requirements contradict each other. A Python that is very new or very old is the usual reason.",
        "Use a Python that the package has wheels for, loosen the version, or name the index that the project uses.",
    ),
    "install.download-failed": Explanation(
        "A download failed",
        "The installer, git or the project's own build could not fetch a file. Some builds download a prebuilt wheel "
        "or a library from GitHub, which a mirror of PyPI does not serve.",
        "Check the network and the proxy, and try again. Or fetch the file elsewhere, and install it from the disk.",
    ),
    "install.wrong-wheel": Explanation(
        "The wheel is for another Python, system or processor",
        "A wheel's name says what it runs on: `cp310` is CPython 3.10 alone, and `win_amd64` is 64-bit Windows.",
        "Take the wheel whose name has a tag that `python -m pip debug --verbose` lists.",
    ),
    "install.no-source": Explanation(
        "The source could not be had",
        "The clone or the download failed, or what came holds no project. A release on PyPI that has only wheels "
        "cannot be built.",
        "Check the URL, the revision and the network, or get the source yourself and name its folder.",
    ),
    "install.failed": Explanation(
        "A wheel or its dependencies could not be installed",
        "pip refused them, could not reach them, or would have had to replace torch. The environment is as it was.",
        "Cure what the evidence names, and install again. Nothing is compiled twice.",
    ),
    "install.lock-file": Explanation(
        "A lock file would undo the change",
        "`moedoctor fix` changed a package, and a lock file in the working directory or beside the environment lacks "
        "that release. `uv sync`, `uv run` and their kin make the environment match the lock file again.",
        "Require that release in the project, and update the lock file.",
    ),
    "install.torch-kept": Explanation(
        "The project asks for another torch",
        "moedoctor never replaces torch or its CUDA libraries, so it built against the one that is installed.",
        "If the project then misbehaves, make an environment with the torch that it asks for, and name that with "
        "`--python`.",
    ),
    "selftest.mismatch": Explanation(
        "moecore computed wrong numbers",
        "An output or a gradient differs from the plain reference by more than rounding explains.",
        'Use `backend="torch"` if only the kernels fail, and report the output of `moedoctor selftest --json` and '
        "`moedoctor check --json`.",
    ),
    "selftest.crashed": Explanation(
        "The self-test's process died",
        "The process was killed, hung or raised an error before it finished.",
        "Run `moedoctor check`. If that finds nothing, report the output of both commands.",
    ),
    "log.unrecognised": Explanation(
        "A failure of no known kind",
        "The log shows a failure that matches no known cause. The evidence is its first real error.",
        "Start from that line rather than the last one.",
    ),
}
