"""Keep secrets out of everything that moedoctor prints or stores.

A value is shown only if it is known to be harmless. That holds for the value of a compiler flag or a macro, and for
the credentials and the query of a URL, which never are.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<secret>"

_HOLDS_FLAGS = re.compile(r"\w*FLAGS|CC|CXX|\w*_NVCC|NVCC_CCBIN|CUDAHOSTCXX|CMAKE_ARGS")
_HOLDS_SETTINGS = re.compile(r"\w*(PATH|HOME|DIR|ROOT|PREFIX|ARCH_LIST|VISIBLE_DEVICES)|LD_PRELOAD|LOADEDMODULES")
_NAMED_LIKE_A_SECRET = re.compile(r"(?i)TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(API)?KEY($|_)|AUTH($|_)")

_PATH = r"(?:\$ORIGIN|\.{0,2}/)[^?@=:]*"
_ARCHS = r"\[?(?:(?:sm|compute|lto)_[0-9]+[af]?|native|all(?:-major)?)\]?"
_PLAIN_VALUE = rf"|[0-9.;]{{1,5}}|0x0[0-9a-fA-F]{{1,15}}|(?i:on|off|true|false|release|debug)|{_ARCHS}"
_HARMLESS_MACRO = re.compile(
    r"(?:TORCH_EXTENSION_NAME|PYBIND11_\w+|Py_\w+|_GLIBCXX_\w+|\w*VERSION\w*|CMAKE_\w*(?:TYPE|ARCHITECTURES))=.*"
    rf"|[\w:]+(?:=[\\\"']*(?:{_PLAIN_VALUE})[\\\"']*)?"
)
_HARMLESS_FLAG = re.compile(
    rf"--?[\w+.-]+|-[ILB]\S*|(?:-i[a-z]+)?{_PATH}|{_PLAIN_VALUE}|[\w.-]*(?:cc|\+\+|clang|ccache)[0-9.-]*|[a-z_+]{{1,12}}"
    r"|--?(?:[fmWOg][\w-]*|std|stdlib|arch|code|threads|ccbin|compiler-bindir|diag[\w-]+|sysroot|rpath)=[\w./+$-]*"
    rf"|(?:--?[\w-]+=)?(?:(?:arch=|code=)?{_ARCHS}|{_PLAIN_VALUE}|{_PATH})"
)
_PASSED_ON = re.compile(r"--?(?:X[a-z]+|[a-z]+-options)=")
_WORD = re.compile(r"""(?:\\"[^"]*\\"|"[^"]*"|'[^']*'|\\.|\S)+""")
_MACRO_IN_TEXT = re.compile(
    r"""(?<![\w-])(-D ?|--define-macro[= ])([\w:]{1,200}=(?:\\"[^"\n]*\\"|"[^"\n]*"|'[^'\n]*'|[^\s"'])*)"""
)
_URL = re.compile(r"""(?<=[a-z]://)[^\s"']+""")
_SHORTEST_ECHO = 8


def redact(text: str, env: Mapping[str, str] = os.environ) -> str:
    """Return `text` without the secrets that it spells out, or that it repeats from the variables in `env`."""
    for pattern, shown in _echoes(tuple(env.items())):
        text = pattern.sub(lambda _, shown=shown: shown, text)  # type: ignore[misc]
    return _MACRO_IN_TEXT.sub(lambda found: found[1] + _shown_macro(found[2]), _URL.sub(_shown_url, text))


def redact_all(data: Any) -> Any:
    """Redact every string in what `json.loads` could have returned."""
    if isinstance(data, dict):
        return {key: redact_all(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [*map(redact_all, data)]
    return redact(data) if isinstance(data, str) else data


def hidden_values(env: Mapping[str, str] = os.environ) -> list[str]:
    """The values in the variables of `env` that must not be left in a stored file, longest first."""
    values = set()
    for name, value in env.items():
        if _HOLDS_FLAGS.fullmatch(name):
            values |= {word[len(_shown_start(word)) :].strip("\\\"'") for word in _unknown_words(value)}
        elif _NAMED_LIKE_A_SECRET.search(name) and not os.path.exists(value):
            values.add(value)
        values |= set(re.findall(r"://(?:[^/:\s]*:)?([^/\s]+)@", value))
    # An ordinary word would be hidden wherever a report uses it.
    distinctive = (each for each in values if len(each) >= _SHORTEST_ECHO and not re.fullmatch("[a-z]{,15}", each))
    return sorted((each for each in distinctive if not os.path.exists(each)), key=len, reverse=True)


def shell_value(name: str, value: str, env: Mapping[str, str] = os.environ) -> str:
    """Quote a new value of the variable `name` for a shell, taking what is secret in it from the present value."""
    if redact(value, env) == value or name not in env:
        return shlex.quote(value)
    old, new = _WORD.findall(env[name]), _WORD.findall(value)
    edits = []
    for word in (word for word in old if word not in new):
        start = _shown_start(word) if any(_unknown_words(word)) else word
        pattern = re.sub(r"([][\\.*$|=])", r"[\1]", start) + ("[^ ]*" if start != word else "")
        edits += ["-e", f"s|{pattern}||"]
    kept = f'"$(printf %s "${name}" | sed {shlex.join(edits)})"' if edits else f'"${name}"'
    added = "".join(f" {word}" for word in new if word not in old)
    return kept + (shlex.quote(added) if added else "")


@functools.lru_cache(maxsize=1)
def _echoes(variables: tuple[tuple[str, str], ...]) -> list[tuple[re.Pattern[str], str]]:
    """Patterns for the ways in which a text may repeat a variable, each with what is shown in its place."""
    echoes = []
    for name, value in variables:
        if _HOLDS_FLAGS.fullmatch(name):
            words = sorted(_unknown_words(value), key=len, reverse=True)
            echoes += [(rf"(?<![\w./-]){re.escape(word)}(?![\w./-])", _shown_start(word) + HIDDEN) for word in words]
        elif len(value) >= _SHORTEST_ECHO and not _HOLDS_SETTINGS.fullmatch(name) and not value.startswith("/"):
            # A build script may print its whole environment.
            echoes.append((rf"""\b{re.escape(name)}(=|["']?: ["']?){re.escape(value)}""", f"{name}={HIDDEN}"))
    echoes += [(re.escape(value), HIDDEN) for value in hidden_values(dict(variables))]
    return [(re.compile(pattern), shown) for pattern, shown in echoes]


def _unknown_words(flags: str) -> Iterator[str]:
    """The words of a list of flags that are not known to be harmless, spelt as they are there."""
    for word in _WORD.findall(flags):
        bare = re.sub(r"[\"']", "", _PASSED_ON.sub("", word))
        for part in re.split(r",|\s+(?=-)", bare):
            is_macro = part.startswith("-D") and part != "-D"
            if not (_is_harmless_macro(part[2:]) if is_macro else _HARMLESS_FLAG.fullmatch(part)):
                yield word
                break


def _shown_start(word: str) -> str:
    """The name of the flag or macro that a word gives a value to."""
    name = re.match(rf"""["']?(?:{_PASSED_ON.pattern})?[\w,:-]+=(?!=|$)""", word)
    return name[0] if name else ""


def _is_harmless_macro(definition: str) -> bool:
    value = definition.partition("=")[2].strip("\\\"'")
    return bool(_HARMLESS_MACRO.fullmatch(definition)) or (value.startswith("/") and os.path.exists(value))


def _shown_macro(definition: str) -> str:
    # What follows a comma or a bracket belongs to the sentence or the list that the flag stands in.
    is_harmless = _is_harmless_macro(definition) or _is_harmless_macro(definition.rstrip(",.;:)]"))
    return (
        definition if is_harmless or definition.endswith(f"={HIDDEN}") else f"{definition.partition('=')[0]}={HIDDEN}"
    )


def _shown_url(found: re.Match[str]) -> str:
    """`found` is a URL after its scheme."""
    address, mark, query = found[0].partition("?")
    address = re.sub(r"^(?!git@[^@/]*/)[^/]*@|^[^/@]*:(?![0-9]+/)[^@]*@", f"{HIDDEN}@", address)
    return re.sub(r"(?<=/t/)[\w-]{16,}", HIDDEN, address) + mark + (HIDDEN if query else "")
