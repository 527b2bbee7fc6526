"""Runs the first release's own tests, with its manual and its examples, against today's product.

They run each program as that manual has it, and check what it says of HTTP, Python and the command
line. Only the launcher and the installed package are today's.
"""

import subprocess
import sys

from harness import ROOT, release

_ITS_FILES = "README.md", "docs", "examples", "tests", "pyproject.toml"
# Those of its tests that use the product from outside. The dashboard has been made anew.
EVERYTHING = (
    "tests/test_manual.py",
    "tests/test_examples.py",
    "tests/config",
    "tests/cli",
    "tests/api",
    "tests/http",
    "tests/ecosystem",
    "tests/runtime/test_attempts.py",
    "tests/cluster/test_transactions.py",
    "tests/supervision/test_real_software.py",
    "--ignore=tests/ecosystem/test_dashboard.py",
    "--ignore=tests/ecosystem/test_answers.py",
)
#: Tests of what has changed on purpose, each with words of CHANGELOG.md's entry.
CHANGED = {
    "ecosystem/test_ai_sdk.py::test_a_chat_and_its_resumption": "makes two text parts",
    "ecosystem/test_metrics.py::test_it_speaks_openmetrics": "`runs_parked` metric",
    "ecosystem/test_openai.py::test_sessions_do_not_pile_up": "no other request ever has",
    "api/test_embedded.py::test_the_routes_mount": "`node.asgi` serves the chat formats too",
    "cli/test_commands.py::test_a_failed_run_is_status_1": "`runs show ID` prints any run",
    "cli/test_commands.py::test_a_mistake_is_one_line_on_standard_error[['restart', 'all']": (
        "several names, or `all`"
    ),
    "http/test_requests.py::test_endless_headers": "a reset in place of its",
    "http/test_requests.py::test_connections_past_the_limit": "`/healthz` still answers 200",
    "http/test_streams.py::test_a_page_can_be_rebuilt": "A run lists its `steps`",
    "runtime/test_attempts.py::test_an_event_that_cannot_be_stored_fails_the_run_by_name[2]": (
        "Typed values"
    ),
    "runtime/test_attempts.py::test_an_event_that_cannot_be_stored_fails_the_run_by_name[11]": (
        "a reserved event name"
    ),
}
_PATCH_PRIVATE_NAMES = (
    "api/test_hosts.py::test_no_error_in_a_launch",
    "cli/test_commands.py::test_status_gives_up",
)


def run_old_tests(folder, *arguments):
    """`arguments` are pytest's. Returns its exit status."""
    release.extract(folder, *_ITS_FILES)
    (folder / "bin").symlink_to(ROOT / "bin")
    (modules := folder / "tests/ecosystem/js/node_modules").mkdir()
    for theirs, ours in {"ai": "ai-6", "zod": "zod"}.items():
        (modules / theirs).symlink_to(ROOT / "tests/ecosystem/js/node_modules" / ours)
    left_out = [f"--deselect=tests/{name}" for name in (*CHANGED, *_PATCH_PRIVATE_NAMES)]
    command = sys.executable, "-m", "pytest", "-q", *left_out, *arguments
    return subprocess.run(command, cwd=folder, check=False).returncode
