"""`run --reload`."""

import signal

import pytest
from supervision.tools import command, puppet, running, worker

from harness import wait_for

FILES = {
    "app.py": """
        import words
        def reply(ctx, message):
            if message == "late":
                import late
                return late.WORD
            return words.WORD
    """,
    "words.py": "WORD = 'one'",
    "late.py": "WORD = 'one'",
    "other.py": "def reply(ctx, message): return 'other'",
}


def watching(make_node, ready=True, keys="", **files):
    config = worker("app", "app:reply", keys) + worker("other", "other:reply") + puppet("p")
    wrapper = ["sh", "-c", 'exec "$@" --reload', "sh"]
    return make_node(config, files=FILES | files, wrapper=wrapper).start(ready)


def save(node, name, text):
    """As many editors do it."""
    (node.folder / "saving").write_text(text)
    (node.folder / "saving").replace(node.folder / name)


def test_only_the_worker_that_loaded_a_changed_file_is_restarted(make_node):
    node = watching(make_node)
    others = running(node, "/other/processes/0"), running(node, "/p")
    assert node.ask("app/s") == "one"
    save(node, "unused.py", "")
    save(node, "words.py", "WORD = 'two'")
    wait_for(lambda: node.ask("app/s") == "two")
    assert node.ask("app/s", "late") == "one"
    save(node, "late.py", "WORD = 'two'")
    wait_for(lambda: node.ask("app/s", "late") == "two")
    assert (running(node, "/other/processes/0"), running(node, "/p")) == others
    assert node.log.count("changed; restarting") == 2
    assert "words.py changed; restarting app" in node.log
    assert node.stop() == 0


def test_the_old_code_serves_until_the_new_is_mended(make_node):
    node = watching(make_node)
    save(node, "words.py", "WORD = = 'two'")
    wait_for(lambda: "old code keeps running: can't load: SyntaxError" in node.log)
    assert node.ask("app/s") == "one"
    save(node, "words.py", "from fresh import WORD")
    wait_for(lambda: "old code keeps running: can't load: ModuleNotFoundError" in node.log)
    save(node, "fresh.py", "WORD = 'three'")
    wait_for(lambda: node.ask("app/s") == "three")


HANG = "import time; print('hanging', flush=True); time.sleep(600)"


@pytest.mark.parametrize("keys", ["", 'preload = ["words"]'])
def test_a_further_change_or_ctrl_c_gets_past_an_import_that_hangs(make_node, keys):
    node = watching(make_node, ready=False, keys=keys, **{"words.py": HANG})
    wait_for(lambda: "| hanging" in node.log)
    for hangs, word in enumerate(("two", "three"), 2):
        save(node, "words.py", HANG + "\n")
        wait_for(lambda hangs=hangs: node.log.count("| hanging") >= hangs)
        save(node, "other.py", f"def reply(ctx, message): return {word!r}")
        wait_for(lambda word=word: node.ask("other/s") == word)
        save(node, "words.py", f"WORD = {word!r}")
        wait_for(lambda word=word: node.ask("app/s") == word)
    hangs = node.log.count("| hanging")
    save(node, "words.py", HANG)
    wait_for(lambda: node.log.count("| hanging") > hangs)
    assert node.stop(signal.SIGINT) == 0


def test_a_worker_that_never_loaded_is_restarted_and_a_stopped_one_is_not(make_node):
    node = watching(make_node, ready=False, **{"words.py": "WORD = = 1"})
    node.wait_row("/app/processes/0", state="backoff")
    running(node, "/other/processes/0")
    command(node, "stop", "other")
    save(node, "other.py", FILES["other.py"] + "\n")
    save(node, "words.py", "WORD = 'two'")
    wait_for(lambda: "restarting app" in node.log)
    assert node.ask("app/s") == "two"
    assert node.rows()["/other"]["state"] == "stopped"
