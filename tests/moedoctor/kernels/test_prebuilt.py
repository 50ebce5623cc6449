"""`build --wheel`, on tiny sources and for one architecture."""

import subprocess
import sys
import zipfile


def test_the_wheel_suits_old_machines_and_its_library_is_found_with_no_store(fresh, toolchain, tmp_path):
    tools = ("--cuda-home", toolchain("cuda-12.0"), "--cxx", next(toolchain("gcc-11").glob("bin/*-g++")))
    report, status = fresh.report("--wheel", tmp_path / "dist", "--arch", "8.0", *tools)
    assert status == 0 and "-py3-none-manylinux_2_28_" in report["wheel"], report
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", report["wheel"]], text=True)
    assert 'platform tag: "manylinux_2_17_' in " ".join(shown.split())
    with zipfile.ZipFile(report["wheel"]) as wheel:
        wheel.extractall(tmp_path / "site")
    assert "libcudart_static.a" in next(tmp_path.glob("site/*.dist-info/licenses/NVIDIA*")).read_text()
    code = "from moedoctor import store; print(store.find((8, 6), lambda: '12.0').library)"
    env = {"MOECORE_HOME": str(tmp_path / "empty")}
    library = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", env=env, text=True).strip()
    assert library == str(tmp_path / "site/moecore/prebuilt/libmoecore.so") and fresh.answer(library) == 42
