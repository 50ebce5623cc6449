"""Describe this interpreter, and find every copy of some packages without importing them."""

from __future__ import annotations

import glob
import os
import site
import sys
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from typing import Any


def main(*names: str) -> dict[str, Any]:
    return {
        "executable": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "prefix": sys.prefix,
        "conda_prefix": sys.base_prefix if os.path.isdir(os.path.join(sys.base_prefix, "conda-meta")) else None,
        "sys_path": sys.path,
        "include_dirs": [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")],
        "lib_dirs": [sysconfig.get_config_var("LIBDIR")],
        "user_site": site.USER_SITE if site.USER_SITE in sys.path else None,
        "site_dirs": site_dirs(),
        "has_pip": any(os.path.isfile(os.path.join(entry, "pip", "__main__.py")) for entry in sys.path),
        "is_system": sys.prefix == sys.base_prefix
        and os.path.exists(sysconfig.get_path("stdlib") + "/EXTERNALLY-MANAGED"),
        "abi_flags": getattr(sys, "abiflags", ""),
        "extension_suffixes": EXTENSION_SUFFIXES,
        "copies": {name: find_copies(name) for name in names},
    }


def site_dirs() -> list[str]:
    """Where an installer writes, and then where else it may remove an old release from."""
    folders = [sysconfig.get_path(name) for name in ("purelib", "platlib", "scripts")]
    if sys.prefix != sys.base_prefix:
        return folders + [os.path.join(sys.prefix, name) for name in ("include", "share", "etc")]
    folders += [
        entry for entry in sys.path if glob.glob(glob.escape(entry) + "/*.*-info") and os.access(entry, os.W_OK)
    ]
    return folders + [os.path.join(site.getuserbase(), "bin")] * (site.USER_SITE in folders)


def find_copies(name: str) -> list[tuple[str, str]]:
    """(path, how it is on the import path) for each copy, the winner first, as `python -c` would see them."""
    copies: dict[str, tuple[str, str]] = {}
    bare_folders = []
    for finder in sys.meta_path:
        if finder is PathFinder:
            specs = [(PathFinder.find_spec(name, [entry]), source) for entry, source in search_path()]
        elif hasattr(finder, "find_spec"):
            # setuptools' stand-in for distutils acts on being asked, and finds nothing else.
            specs = [] if "Distutils" in type(finder).__name__ else [(finder.find_spec(name, None), "editable install")]
        else:
            continue
        for spec, source in specs:
            # A folder with no __init__.py has no location, and loses to any real package.
            if spec and spec.origin and spec.has_location:
                path = os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin
                copies.setdefault(os.path.realpath(path), (path, source))
            elif spec and spec.submodule_search_locations:
                bare_folders += [(path, source) for path in spec.submodule_search_locations]
    # One that may not be read looks the same. A bare folder in the working directory is more likely a clone.
    locked = [(path, source) for path, source in bare_folders if not os.access(path, os.R_OK | os.X_OK)]
    namespace = [(path, source) for path, source in bare_folders if source != "working directory"]
    return list(copies.values()) or locked[:1] or namespace[:1]


def search_path() -> list[tuple[str, str]]:
    python_path = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    own = set(site.getsitepackages([sys.prefix])) if hasattr(site, "getsitepackages") else set()
    entries = []
    if not os.environ.get("PYTHONSAFEPATH") and os.path.exists("/proc/self/cwd/."):
        entries.append((os.path.realpath("/proc/self/cwd"), "working directory"))
    for entry in sys.path:
        if entry in own:
            source = "site-packages"
        elif entry in python_path:
            source = "PYTHONPATH"
        elif entry == site.USER_SITE:
            source = "user site"
        elif entry.endswith(".egg"):
            source = "egg"
        elif entry.startswith(os.path.dirname(os.__file__)) and "-packages" not in entry:
            source = "standard library"
        elif os.path.basename(entry) in ("site-packages", "dist-packages"):
            source = "system site-packages"
        else:
            source = ".pth file"
        entries.append((entry, source))
    return entries
