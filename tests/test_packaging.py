"""Installing outside the checkout, beside PyPI's `supervisor`."""

import contextlib
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from harness import ROOT, need, wait_for
from harness.manual import Reader

PACKAGES = ("runtime", "supervisor")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
CONFIG = '[supervisor]\nlisten = "off"\n[worker.w]\nhandler = "runtime:reply"\n'
HANDLER = """
import supervisor.options, supervisord_lite.runtime as ours
def reply(ctx, message):
    return ours.__file__
"""


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that a build leaves nothing in it."""
    copy = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(
            ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "setup.cfg", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def as_wheel(source):
    files = [file for package in PACKAGES for file in (source / package).rglob("*")]
    expected = {f"supervisord_lite/{file.relative_to(source)}" for file in files if file.is_file()}
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    [wheel] = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    return wheel


def as_git_url(source):
    git = (need(shutil.which("git"), "git"), "-c", "user.name=t", "-c", "user.email=t@localhost")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_it_installs_whole_and_runs_beside_supervisord(source, tmp_path, package):
    venv.create(home := tmp_path / "venv")
    run(
        *PIP,
        "--python",
        home,
        "install",
        "--no-deps",
        "--no-compile",
        package(source),
        "supervisor",
    )
    # Borrows the dependencies. The editable install is not borrowed: it needs a .pth of its own.
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (project := tmp_path / "project").mkdir()
    (project / "supervisord-lite.toml").write_text(CONFIG)
    (project / "runtime.py").write_text(HANDLER)
    ours = home / "bin" / "supervisord-lite"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with subprocess.Popen([ours, "run"], cwd=project, env=env) as node:
        try:
            wait_for((project / ".supervisord-lite" / "http.sock").exists)
            reply = run(ours, "send", "w", "s", cwd=project)
        finally:
            node.terminate()
    assert Path(reply.split('"')[1]).is_relative_to(packages)
    assert node.returncode == 0
    assert run(home / "bin" / "supervisord", "--version").startswith("4.")
    if package is as_wheel:
        (scratch := tmp_path / "tutorial").mkdir()
        with contextlib.closing(Reader(scratch, venv=home)) as reader:
            (home / "bin" / "uvicorn").write_text('#!/bin/sh\nexec python -m uvicorn "$@"')
            (home / "bin" / "uvicorn").chmod(0o755)  # borrowed, like its package
            reader.follow(ROOT / "docs" / "tutorial.md")


def test_the_launchers_replace_a_virtualenv_of_an_older_python(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "pyvenv.cfg").write_text("version = 3.11.2")
    for program in (tmp_path / "bin" / "python", tmp_path / "bin" / "pip"):
        program.write_text("#!/bin/sh\nexit 1")  # as an older Python answers the launchers' check
        program.chmod(0o755)

    script = ["sh", "-ec", '. bin/_venv.sh; make_venv "$0"', tmp_path]
    subprocess.run(script, cwd=ROOT, env=os.environ | {"PYTHON": sys.executable}, check=True)
    version = subprocess.check_output([tmp_path / "bin" / "python", "-VV"], text=True)
    assert version == f"Python {sys.version}\n"
