"""Runs the code in the pages on Python, chat front ends and monitoring, as it is written there."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from harness import ROOT, Node

NAMED = {
    "python": "supervisord-lite.toml handlers.py embedded.py app.py together.py remote.py",
    "chat-front-ends": "ask.py chat.mjs page.js",
    "monitoring": "prometheus.yml",
}
APP_USER = """
from fastapi.testclient import TestClient
from app import app

with TestClient(app, headers={"X-Forwarded-User": "s1"}) as http:
    for name in ("s1", "s2"):
        print(http.post(f"/api/sessions/words/{name}?wait=1", json="a").status_code)
"""


def blocks(page):
    """A block's first line is a comment with its file's name."""
    text = (ROOT / "docs" / f"{page}.md").read_text()
    found = re.findall(r"^```\w*\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return {block.split()[1]: block for block in found}


def unpack(page, node):
    for name, block in blocks(page).items():
        (node.folder / name).write_text(block.replace("127.0.0.1:9911", node.settings["listen"]))


def output(node, *command):
    env = os.environ | node.env
    return subprocess.check_output(command, cwd=node.folder, env=env, text=True).split("\n")


@pytest.mark.parametrize("name", NAMED)
def test_these_tests_know_of_every_block(name):
    assert list(blocks(name)) == NAMED[name].split()


def test_the_python_page(make_node):
    node = make_node("[worker]")
    unpack("python", node)
    streamed = ["0 token one", "1 token two", "2 done 1"]
    assert output(node, sys.executable, "embedded.py") == [*streamed, "2", ""]
    assert output(node, sys.executable, "-c", APP_USER) == ["200", "403", ""]
    assert output(node, sys.executable, "together.py") == ["['or', 'neither', 1]", ""]
    assert output(node.start(), sys.executable, "remote.py") == ["over", "the", "wire", "1", ""]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    with contextlib.closing(Node(tmp_path_factory.mktemp("parrot"), "[worker]")) as node:
        for name in ("parrot.py", "supervisord-lite.toml"):
            shutil.copy(ROOT / "examples" / "openai" / name, node.folder)
        node.env["PORT"] = node.url.rpartition(":")[2]
        unpack("chat-front-ends", node)
        unpack("monitoring", node)
        node.start()
        node.env["TOKEN"] = (node.folder / ".supervisord-lite" / "token").read_text()
        node.http.headers["Authorization"] = f"Bearer {node.env['TOKEN']}"
        yield node


def test_the_openai_example(parrot):
    assert output(parrot, sys.executable, "ask.py") == ["You said: hello"]


def test_the_ai_sdk_example(parrot, js):
    (parrot.folder / "node_modules").symlink_to(js / "node_modules")
    assert output(parrot, "node", "chat.mjs") == ["You said: hello", ""]


def test_the_event_source_example(parrot, page):
    link = parrot.post("parrot/s", {"messages": [{"content": "<b>hello"}]}).json()["events"]
    page.goto(f"{parrot.url}/healthz")
    page.set_content("<p></p>")
    page.add_script_tag(path=parrot.folder / "page.js")
    page.evaluate("url => show(url, document.querySelector('p'))", link)
    expect(page.locator("p")).to_have_text("You said: <b>hello", timeout=30_000)


def test_the_scrape_configuration_names_a_working_target_and_token(parrot):
    text = (parrot.folder / "prometheus.yml").read_text().replace("/srv/app", str(parrot.folder))
    [file], [target] = re.findall("credentials_file: (.*)", text), re.findall(r'\["(.*)"\]', text)
    headers = {"Authorization": f"Bearer {Path(file).read_text()}"}
    assert "supervisord_lite_" in httpx.get(f"http://{target}/metrics", headers=headers).text
