import shlex
import subprocess

import pytest

from moedoctor.system.redaction import redact, shell_value


@pytest.mark.parametrize(
    "flags",
    [
        '-DA="FAKEsecret1"',
        "-DA='FAKE one two'",
        r"-DA=\"FAKEsecret1\"",
        "'-DA=FAKE one'",
        "-DA=FAKE",
        "-D A=FAKE",
        "-Xcompiler=-O2,-DA=FAKE",
        "-Xcompiler '-O2 -DA=FAKE'",
        "-Wp,-DA=FAKE",
        "--license-key=FAKE",
        "--license-key FAKE-123",
        "-DU=https://me:pw@FAKE@example.invalid/x",
        "-DV=https://example.invalid/x?sig=FAKE",
    ],
)
def test_a_flag_that_is_not_known_to_be_harmless_is_hidden(flags):
    env = {"CXXFLAGS": f"-O2 {flags} -Wall"}
    shown = redact(f"CXXFLAGS={env['CXXFLAGS']}", env)
    assert "FAKE" not in shown and "one" not in shown and "-O2" in shown and shown.endswith("-Wall")
    assert redact(shown, env) == shown


@pytest.mark.parametrize(
    "text",
    [
        "c++ -DTOKEN=FAKE -c a.cpp",
        "c++ '-DTOKEN=\"FAKE one\"' -c a.cpp",
        "fatal: unable to access 'https://me:FAKE@example.invalid/r.git/'",
        "git+https://FAKE@example.invalid/r.git@v1",
        "https://me:FA/KE@example.invalid/r.git",
        "GET https://example.invalid/a.whl?X-Amz-Signature=FAKE&b=FAKE failed",
        "https://example.invalid/t/FAKE-0123456789abcdef/channel",
        "{'ANYTHING': 'FAKE-value', 'HOME': '/home'}",
        "Authorization: Bearer FAKE-token",
        "error: 'FAKEmacro1' was not declared",
    ],
)
def test_a_secret_in_a_tools_output_is_hidden(text):
    env = {"ANYTHING": "FAKE-value", "HF_TOKEN": "FAKE-token", "CFLAGS": "-DA=FAKEmacro1"}
    assert "FA" not in redact(text, env)


@pytest.mark.parametrize(
    "text",
    [
        "-O3 -g -std=c++17 -march=native -fPIC -Wno-error=unused -D_GLIBCXX_USE_CXX11_ABI=0 -DNDEBUG -DROOT=/usr",
        "-I/opt/x/include -isystem /opt/y -Iinclude -L/opt/lib -lcuda -Wl,-rpath,/opt/lib -Wl,-z,now",
        "-gencode arch=compute_90a,code=[sm_90a,compute_90a] -gencode=arch=compute_80,code=sm_80 -arch=sm_80",
        "-ccbin g++-11 --threads 4 -Xcompiler=-fno-plt --expt-relaxed-constexpr -DTORCH_EXTENSION_NAME=_C",
        "ccache x86_64-conda-linux-gnu-g++ -pthread",
    ],
)
def test_ordinary_flags_are_shown(text):
    assert redact(text, {"CXXFLAGS": text}) == text


@pytest.mark.parametrize("url", ["https://example.org:8080/a/b.git@v1", "ssh://git@example.org/a", "file:///a/b@v1"])
def test_a_url_without_a_secret_is_shown(url):
    assert redact(url, {}) == url


@pytest.mark.parametrize("new", ["-DKEY=FAKE -DABI=1", "-DABI=0 -DKEY=FAKE --bad=FAKE2 -O2"])
def test_a_command_that_changes_flags_keeps_the_secret_without_spelling_it(new):
    env = {"CXXFLAGS": "-DABI=0 -DKEY=FAKE --bad=FAKE2"}
    value = shell_value("CXXFLAGS", new, env)
    assert "FAKE" not in value and redact(value, env) == value
    result = subprocess.check_output(["/bin/sh", "-c", f"printf %s {value}"], env=env, text=True)
    assert shlex.split(result) == shlex.split(new)
