"""Follows every page of the manual. harness/manual.py says how an example must be written."""

import configparser
import contextlib
import json
import re
import shutil
import socket

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from harness import ROOT, need
from harness.manual import Reader, blocks
from harness.models import Models
from harness.nginx import nginx
from harness.turns import script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ABOUT_THE_PROJECT = ("architecture.md", "performance.md")
WITH_EXAMPLES = [page for page in PAGES if blocks(page) and page.name not in ABOUT_THE_PROJECT]
MODEL_SCRIPTS = {
    "Refund order A7": script(("refund", {"order": "A7"}, "call_1"), "All done."),
    "Do you ship to Mars?": script(("ask_a_person", {"question": "Mars?"}, "call_1"), "Not yet."),
}


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def make_reader(tmp_path, request):
    """Gives a reader what the page tells them to have."""
    with contextlib.ExitStack() as afterwards:

        def make(page):
            text, env = page.read_text(), {}
            if "curl" in text:
                need(shutil.which("curl"), "curl")
            if "$ npm" in text:
                request.getfixturevalue("js")
            if "DATABASE_URL" in text:
                env["DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
            if "OPENAI_API_KEY" in text:
                models = afterwards.enter_context(contextlib.closing(Models()))
                models.scripts |= MODEL_SCRIPTS
                env |= models.env
            return afterwards.enter_context(contextlib.closing(Reader(tmp_path, env)))

        yield make


def open_the_tutorials_page(reader, path, request):
    page = request.getfixturevalue("page")
    log, approve = page.locator("#log"), page.get_by_role("button", name="Approve")
    page.goto(reader.local("http://127.0.0.1:8000"))
    page.get_by_role("button", name="Ask for a refund").click()
    page.wait_for_function("log.textContent.includes('We')")
    reader.type("kill -9 $!; wait")
    reader.type("uvicorn app:app &> app.log &")
    expect(approve).to_be_visible(timeout=30_000)
    offer = log.text_content()
    [euros] = re.findall(r"^We offer (\d+) euros for C3\. $", offer)
    page.reload()
    approve.click()
    expect(log).to_have_text(f"{offer}(paid {euros} euros)", timeout=30_000)
    expect(approve).to_be_hidden()


def act_as_systemd(reader, path, request):
    unit = configparser.ConfigParser()
    unit.read(path)
    service = unit["Service"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        manager.settimeout(30)
        variables = f"{service['Environment']} NOTIFY_SOCKET=@{manager.getsockname()[1:].decode()}"
        reader.type(f"env -C / {variables} {service['ExecStart']} > unit.log &")
        assert (service["Type"], manager.recv(100)) == ("notify", b"READY=1")
        reader.type(f"env -C / {service['Environment']} {service['ExecReload']}", "nothing changed")
        reader.type("kill $! && wait $!")


def act_as_docker(reader, path, request):
    """The image is not built. Its variables, its command and its health check are tried."""
    lines = dict(line.split(" ", 1) for line in path.read_text().splitlines())
    variables = lines["ENV"].replace("/data", "data")
    start, check = (
        " ".join(json.loads(lines[key].removeprefix("CMD"))) for key in ("CMD", "HEALTHCHECK")
    )
    reader.type(f"{variables} {start} > container.log &")
    reader.type(f"{variables} {check} && test -f data/state/token")
    reader.type("kill $! && wait $!")


def go_through_nginx(reader, path, request):
    reader.type("supervisord-lite run > node.log &")
    token = (reader.folder / ".supervisord-lite" / "token").read_text()
    with (
        nginx(reader.folder, f"include {path};") as url,
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}) as http,
    ):
        assert "hello, ada" in http.get(http.post("/jobs/greet", json="ada").json()["events"]).text
        statuses = [http.get(path).status_code for path in ("/runs", "/v1/models", "/debug/actors")]
        assert statuses == [200, 200, 404]
    reader.type("kill $! && wait $!")


def act_as_prometheus(reader, path, request):
    [job] = yaml.safe_load(path.read_text())["scrape_configs"]
    [target] = job["static_configs"][0]["targets"]
    headers = {"Authorization": f"Bearer {job['authorization']['credentials']}"}
    assert "supervisord_lite_" in httpx.get(f"http://{target}/metrics", headers=headers).text


#: For the files that are meant for another program than the shell.
OTHER_PROGRAMS = {
    "page.html": open_the_tutorials_page,
    "app.service": act_as_systemd,
    "Dockerfile": act_as_docker,
    "app.conf": go_through_nginx,
    "prometheus.yml": act_as_prometheus,
}


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=name_of)
def test_the_examples_do_what_the_page_shows(path, make_reader, request):
    reader = make_reader(path)
    reader.follow(path)
    for name in filter(OTHER_PROGRAMS.get, reader.files):
        OTHER_PROGRAMS[name](reader, reader.use(name), request)
    assert reader.untested() == set()


def test_an_example_cannot_go_untested(make_reader, tmp_path):
    (page := tmp_path / "page.md").write_text(
        "```python\n# a.py\ndef called(): print(1)\ndef idle(): pass\ncalled()\n```\n"
        "```yaml\n# idle.yml\n```\n"
        "```console\n$ python a.py\n1\n```\n"
    )
    (reader := make_reader(page)).follow(page)
    assert reader.untested() == {"a.py:idle", "idle.yml"}
    reader.patience = 0
    for block, complaint in [
        ("```python\nprint(1)\n```", "neither a transcript nor a file"),
        ("```console\n$ python a.py\n2\n```", "but the page has"),
        ("```console\n$ false\n```", "exit status 1"),
    ]:
        page.write_text(block)
        with pytest.raises(AssertionError, match=complaint):
            reader.follow(page)


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    listed = {path for path, _ in links(ROOT / "docs" / "README.md")}
    assert [page for page in PAGES if page not in listed and page.name != "README.md"] == []
