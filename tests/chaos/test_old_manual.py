"""The programs in the first release's manual run unchanged. `bin/chaos old-manual` runs more."""

import re
import shutil

import pytest

from chaos.old_manual import CHANGED, run_old_tests
from harness import ROOT, need, release
from supervisord_lite.supervisor.config import load

# What the page on supervision leaves to the reader.
MEMBERS = "".join(f'[program.{name}]\ncommand = "true"\n' for name in ("cache", "chat", "web"))


@pytest.mark.parametrize(
    "tests",
    [
        "tests/test_manual.py",
        "tests/test_examples.py",
        "tests/ecosystem/test_manual.py::test_the_python_page",
    ],
)
def test_its_programs_pass_its_own_tests(tmp_path, tests):
    need(shutil.which("curl"), "curl")
    assert run_old_tests(tmp_path, tests) == 0


def test_each_of_its_configurations_is_valid(tmp_path, monkeypatch):
    for name, value in {"DATABASE_URL": "postgresql://", "TOKEN": "secret", "PORT": "80"}.items():
        monkeypatch.setenv(name, value)
    release.extract(tmp_path, "README.md", "docs", "examples")
    texts = [path.read_text() for path in tmp_path.glob("examples/*/*.toml")]
    for page in tmp_path.rglob("*.md"):
        texts += re.findall(r"^```toml\n(.*?)^```$", page.read_text(), re.S | re.M)
    assert len(texts) == 16
    for text in texts:
        is_whole = "[worker." in text or "[program." in text
        (path := tmp_path / "supervisord-lite.toml").write_text(text + MEMBERS * (not is_whole))
        config = load(path)
        assert config.workers or config.programs


def test_the_changelog_has_each_difference_that_its_tests_show():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [words for words in CHANGED.values() if words not in changelog] == []
