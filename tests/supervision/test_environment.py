"""What a program is told in its environment, and what it is not."""

import os

import pytest
from supervision.tools import program

from harness import need
from harness.moving import ECHO

SECRETS = {"TOKEN": "test-token", "SAME_TOKEN": "test-token", "DB": "postgresql://u:pw@127.0.0.1/d"}
SETTINGS = {"token": "${TOKEN}", "store": "${DB}"}


def environment_of(node, name="p"):
    node.wait_row(f"/{name}", state="stopped")
    lines = (node.folder / ".supervisord-lite" / "logs" / f"{name}.log").read_text().splitlines()
    return dict(line.partition("=")[::2] for line in lines)


@pytest.mark.parametrize(
    "keys",
    [
        'command = "env"\nuser = "nobody"',
        'command = "runuser -u nobody env"',
        """command = "sh -c 'exec su nobody -s /bin/sh -c env'" """,
    ],
    ids=["user", "runuser", "su in a script"],
)
def test_the_secrets_of_the_node_do_not_reach_another_user(launch, keys):
    need(os.geteuid() == 0, "root")
    named = program("named", "env", 'user = "nobody"', 'directory = "/"', 'env.DB = "${DB}"')
    config = f'[program.p]\ndirectory = "/"\n{keys}\n' + named + program("ours", "env")
    given = SECRETS | {"PGPASSWORD": "other", "DB_PASSWORD": "pw", "PLAIN": "kept"}
    node = launch(config, settings=SETTINGS, env=given)
    assert given.keys() & environment_of(node) == {"PLAIN"}
    assert given.keys() & environment_of(node, "named") == {"PLAIN", "DB"}
    assert given.keys() <= environment_of(node, "ours").keys()


def test_a_store_that_was_moved_is_a_secret_too(launch, postgres):
    need(os.geteuid() == 0, "root")
    settings, nobody = postgres.settings(), ('user = "nobody"', 'directory = "/"')
    config = ECHO + program("p", "env", *nobody, "autostart = false")
    shared = {"schema": settings["schema"], "env_file": "db.env"}
    files, given = {"db.env": f"DB={settings['store']}"}, {"PGPASSWORD": "pw", "PLAIN": "kept"}
    node = launch(config, settings=shared, files=files, env=given)
    node.stop()
    warning = node.cli("store", "copy", settings["store"]).stderr
    assert "p runs as another user, so it no longer gets DB or PGPASSWORD" in warning
    node.configure(config + program("first", "env", *nobody))
    assert {*given, "DB"} & environment_of(node.start(), "first").keys() == {"PLAIN"}
    node.configure(config + program("reloaded", "env", *nobody))
    assert node.cli("reload").returncode == 0
    assert {*given, "DB"} & environment_of(node, "reloaded").keys() == {"PLAIN"}


def test_what_a_service_manager_told_the_supervisor_is_not_passed_on(launch):
    told = {"LISTEN_FDS": "1", "LISTEN_PID": "1", "WATCHDOG_PID": "1", "WATCHDOG_USEC": "junk"}
    node = launch('[program.p]\ncommand = "env"\ndirectory = "/usr"', env=told)
    env = environment_of(node)
    assert not {*told, "SUPERVISORD_LITE_LAUNCHER"} & env.keys()
    assert env["PWD"] == "/usr"
