"""`preload`, and the templates that a worker's processes are forked from."""

import os
import re
import signal
import textwrap

import psutil
import pytest
from supervision.tools import (
    NO_BACKOFF,
    command,
    crash,
    exits,
    lines_of,
    running,
    wait_until_gone,
    worker,
)

from harness import alive, wait_for
from supervisord_lite.supervisor import Error

W = "/w/processes/0"
PRELOAD = 'preload = ["heavy"]'
NOTE = "import os\nwith open('imports', 'a') as file: print(os.getpid(), file=file)\n"
APP = """
    import heavy
    def reply(ctx, expression):
        return eval(expression, vars(heavy))
"""


@pytest.fixture
def preloading(launch):
    """Starts a worker whose message is an expression, to be evaluated in the module `heavy`."""

    def start(code="", *keys, **options):
        files = {"app.py": APP, "heavy.py": NOTE + textwrap.dedent(code)}
        return launch(worker("w", "app:reply", PRELOAD, NO_BACKOFF, *keys), files=files, **options)

    return start


def importers(node):
    return list(map(int, node.lines("imports")))


def replaced(node):
    return running(node, W, other_than=crash(node, W))


def test_a_module_is_imported_once_for_all_processes_and_their_replacements(preloading):
    node = preloading("WORD = 'one'", "processes = 2", "spares = 1")
    pids = [running(node, "/w/processes/1"), running(node, "/w/spares/0"), replaced(node)]
    assert node.ask("w/s", "WORD") == "one"
    [template] = importers(node)
    assert {psutil.Process(pid).ppid() for pid in pids} == {template}
    command(node, "stop", "w")
    assert not alive(template)


def test_the_import_sees_the_workers_settings_and_its_own_changes_last(preloading):
    code = """
        import signal, sys
        names = "COLOUR", "SUPERVISORD_LITE_NAME", "SUPERVISORD_LITE_INDEX"
        SEEN = [*map(os.environ.get, names), os.getcwd(), sys.path[:2], os.umask(0o027)]
        os.environ["COLOUR"] = "green"
        signal.signal(signal.SIGHUP, on_hup := lambda *_: None)
    """
    node = preloading(code, 'env = { COLOUR = "red", PYTHONPATH = "lib" }', 'umask = "077"')
    folder = str(node.folder)
    assert node.ask("w/s", "SEEN") == ["red", "w", None, folder, [folder, "lib"], 0o077]
    assert node.ask("w/s", "[os.environ[name] for name in names]") == ["green", "w", "0"]
    assert node.ask("w/s", "signal.getsignal(signal.SIGHUP) is on_hup")


def test_what_a_module_prints_is_logged_once_and_its_logger_knows_the_run(preloading):
    node = preloading("import logging; logging.basicConfig(); print('half a line', end='')")
    replaced(node)
    node.ask("w/s", "print() or logging.warning('careful')")
    log = node.folder / ".supervisord-lite" / "logs" / "w.log"
    wait_for(lambda: "careful [session=s" in log.read_text())
    wait_for(lambda: "half a line" in log.read_text())
    assert log.read_text().count("half a line") == 1


def test_forks_of_numpy_can_multiply_and_have_their_own_random_numbers(preloading):
    node = preloading(
        "import numpy, random; numpy.random.rand(); m = numpy.ones((300, 300)); m @ m"
    )
    draw = "[random.random(), numpy.random.rand(), (m @ m)[0, 0]]"
    first = node.ask("w/s", draw)
    replaced(node)
    assert [a == b for a, b in zip(first, node.ask("w/s", draw), strict=True)] == [0, 0, 1]
    assert len(importers(node)) == 1


HAZARDS = {
    "started a thread (pool_0)": """
        from concurrent.futures import ThreadPoolExecutor
        (pool := ThreadPoolExecutor(1, "pool")).submit(int)
        works = lambda: pool.submit(bool, 1).result()
    """,
    "started a thread;": """
        import ctypes
        libc, works = ctypes.CDLL(None), lambda: True
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    """,
    "left a GPU or another device (/dev/full) open": """
        device = open("/dev/full")
        works = device.readable
    """,
    "left a socket open": """
        import socket
        ours, theirs = socket.socketpair()
        works = lambda: ours.send(b".") == len(theirs.recv(1))
    """,
    "made a temporary folder": """
        import tempfile
        folder = tempfile.TemporaryDirectory(dir=".")
        works = lambda: os.path.isdir(folder.name)
    """,
    "started a process": """
        import subprocess
        helper = subprocess.Popen(["sleep", "600"])
        works = lambda: helper.poll() is None
    """,
    "patched the standard library": """
        import gevent.monkey
        gevent.monkey.patch_all()
        works = gevent.spawn(bool, 1).get
    """,
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_module_that_is_unsafe_to_fork_is_imported_by_each_process(preloading, hazard):
    node = preloading(HAZARDS[hazard])
    pids = [running(node, W), replaced(node)]
    assert node.ask("w/s", "works()") is True
    template, *others = importers(node)
    assert others == pids
    assert not alive(template)
    assert node.log.count(f"importing heavy {hazard}") == 1


BLOCKED_AND_LAZY = """
    import importlib.util, sys
    sys.modules["blocked"] = None
    open("optional.py", "w").write("import not_installed")
    spec = importlib.util.spec_from_file_location("optional", "optional.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    sys.modules["optional"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["optional"])
"""


def test_a_module_may_block_an_import_or_leave_one_for_later(preloading):
    node = preloading(BLOCKED_AND_LAZY)
    assert node.ask("w/s", "sys.modules['blocked']") is None
    assert importers(node) != [running(node, W)]


def test_the_template_ends_when_its_worker_is_scaled_to_nothing(preloading):
    node = preloading()
    running(node, W)
    node.configure(worker("w", "app:reply", PRELOAD, "processes = 0"))
    command(node, "reload")
    wait_until_gone(importers(node))


def test_a_restart_imports_again_and_the_old_process_keeps_its_exit_status(preloading):
    node = preloading("import pathlib, time; DATA = pathlib.Path('data').exists()")
    old = running(node, W)
    run = node.send("w/slow", "pathlib.Path('began').write_text('.') and time.sleep(600)")
    node.wait_file("began")
    node.touch("data")
    command(node, "restart", "w")
    assert node.ask("w/s", "DATA") is True
    node.http.post(f"/runs/{run}/cancel")
    os.kill(old, signal.SIGKILL)
    assert wait_for(lambda: exits(node, W))[0]["signal"] == "SIGKILL"
    wait_until_gone(importers(node)[:1])


def test_a_replacement_never_mixes_old_preloaded_code_with_new(preloading):
    node = preloading("WORD = 'one'")
    (node.folder / "heavy.py").write_text(f"{NOTE}WORD = 'two'")
    replaced(node)
    assert node.ask("w/s", "WORD") == "two"


def test_a_replacement_follows_a_link_in_the_import_path(make_node):
    node = make_node(worker("w", "app:reply", PRELOAD, 'env.PYTHONPATH = "lib"'))
    (node.folder / "app.py").write_text(textwrap.dedent(APP))
    for word in ("one", "two"):
        (node.folder / word).mkdir()
        (node.folder / word / "heavy.py").write_text(f"WORD = {word!r}")
    (node.folder / "lib").symlink_to("one")
    assert node.start().ask("w/s", "WORD") == "one"
    (node.folder / "lib").unlink()
    (node.folder / "lib").symlink_to("two")
    replaced(node)
    assert node.ask("w/s", "WORD") == "two"


def test_run_with_reload_watches_preloaded_files(preloading):
    node = preloading("WORD = 'one'", wrapper=["sh", "-c", 'exec "$@" --reload', "sh"])
    for word in ("two", "three"):
        (node.folder / "heavy.py").write_text(f"WORD = {word!r}")
        wait_for(lambda word=word: node.ask("w/s", "WORD") == word)


def test_a_reload_to_a_preload_that_fails_leaves_the_old_process(preloading):
    node = preloading()
    pid = running(node, W)
    node.configure(worker("w", "app:reply", 'preload = ["absent"]'))
    with pytest.raises(Error, match="can't preload absent: ModuleNotFoundError"):
        command(node, "reload")
    assert running(node, W) == pid
    assert "No module named 'absent'" in node.cli("check").stderr
    replaced(node)


@pytest.mark.parametrize(
    ("code", "keys", "message", "place"),
    [
        ("1 / 0", [], "can't preload heavy: ZeroDivisionError", "line 3, in <module>"),
        ("os._exit(3)", [], "can't preload heavy: it exited with status 3", ""),
        (
            "import time; time.sleep(600)",
            ['start_timeout = "2s"'],
            "within start_timeout, 2s; it is preloading heavy",
            'heavy.py", line 3',
        ),
        (
            "import time; data = b'.' * 2**27; time.sleep(600)",
            ['max_memory = "100MiB"'],
            "can't preload heavy: it used",
            "",
        ),
    ],
    ids=["raises", "exits", "hangs", "grows"],
)
def test_a_preload_that_fails_says_why_and_can_be_mended(preloading, code, keys, message, place):
    node = preloading(code, "restart.max_restarts = 0", *keys, ready=False)
    node.wait_row(W, state="failed")
    assert message in exits(node, W)[0]["message"]
    wait_for(lambda: place in node.log)
    wait_until_gone(importers(node))
    (node.folder / "heavy.py").write_text("WORD = 'mended'")
    command(node, "start", "w")
    assert node.ask("w/s", "WORD") == "mended"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hung_preload_ends_with_the_supervisor(preloading, number):
    node = preloading("import time; time.sleep(600)", ready=False)
    template = lines_of(node, "imports")
    node.wait_row(W, note="it is preloading heavy")
    assert node.stop(number) in (0, -signal.SIGKILL)
    wait_until_gone(template)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_processes_outlive_their_template_and_are_still_replaced(preloading, number):
    node = preloading()
    pid, [template] = running(node, W), importers(node)
    os.kill(template, number)
    assert node.ask("w/s", "os.getpid()") == pid
    replaced(node)
    wait_until_gone([template])
    assert psutil.Process(replaced(node)).ppid() in importers(node)[1:]


def test_a_forks_descendants_die_with_it_and_all_die_with_the_supervisor(preloading):
    node = preloading("import subprocess")
    spawn = "subprocess.Popen(['sleep', '600'], start_new_session=True).pid"
    first = node.ask("w/s", spawn)
    pid = replaced(node)
    assert not alive(first)
    second = node.ask("w/s", spawn)
    node.kill()
    wait_until_gone([pid, second, *importers(node)])


@pytest.fixture
def with_a_library(make_node):
    """The handler imports one part of an installed package, of which `preload` names the top."""

    def start(before="", part=""):
        env = 'env.PYTHONPATH = "site-packages"'
        node = make_node(worker("w", "app:reply", 'preload = ["library"]', env, NO_BACKOFF))
        (package := node.folder / "site-packages" / "library").mkdir(parents=True)
        (package / "part.py").write_text(NOTE + part)
        app = textwrap.dedent(APP).replace("import heavy", "import library.part as heavy")
        (node.folder / "app.py").write_text(f"import os\n{before}{app}os.environ['LATE'] = '1'")
        return node.start()

    return start


def learned_template(node):
    return int(wait_for(lambda: re.findall(r"libraries preloaded \(pid (\d+)", node.log))[-1])


def test_the_parts_of_a_package_that_the_handler_imports_are_preloaded_too(with_a_library):
    node = with_a_library()
    expected = [running(node, W), learned_template(node)]
    replaced(node)
    assert importers(node) == expected
    (node.folder / "site-packages" / "library-2.dist-info").mkdir()  # as an upgrade does
    assert replaced(node) in importers(node)


def test_what_is_imported_after_a_change_of_variables_is_not_preloaded(with_a_library):
    node = with_a_library("os.environ['KEY'] = 'set'", "KEY = os.environ.get('KEY')")
    wait_for(lambda: "it changes os.environ before it imports library.part" in node.log)
    replaced(node)
    assert node.ask("w/s", "KEY") == "set"


@pytest.mark.parametrize(
    ("before", "part", "warning"),
    [
        ("os.prepared = True", "os.prepared", "AttributeError"),
        ("", "import threading; threading.Timer(600, int).start()", "started a thread"),
        ("import sys; assert 'library.part' not in sys.modules", "", "failed to load"),
    ],
)
def test_a_worker_does_without_learned_imports_that_go_wrong(with_a_library, before, part, warning):
    node = with_a_library(before, part)
    wait_for(lambda: "libraries preloaded" in node.log or warning in node.log)
    assert replaced(node) == node.ask("w/s", "os.getpid()") == importers(node)[-1]
    assert re.search(f"can't share imports .*{warning}", node.log)


@pytest.mark.parametrize("value", ['"numpy"', '["scikit-learn"]', '["app.py"]', "[1]", '[""]'])
def test_a_preload_that_is_not_a_list_of_modules_is_refused(make_node, value):
    answer = make_node(worker("w", "app:reply", f"preload = {value}")).cli("check")
    assert re.search(r"worker.w.preload: .*(list of modules|not a module)", answer.stderr)
