"""/metrics, as Prometheus's own parsers read it."""

import subprocess
import sys

import httpx
from prometheus_client import parser
from prometheus_client.openmetrics import parser as openmetrics

from harness import ROOT

PROGRAM = '[program.idle]\ncommand = "sleep 600"\n'


def scrape(node):
    """By name, less its prefix, and the values of the labels in the order of their names."""
    return {
        (
            s.name.removeprefix("supervisord_lite_"),
            *(v for _, v in sorted(s.labels.items())),
        ): s.value
        for family in parser.text_string_to_metric_families(node.http.get("/metrics").text)
        for s in family.samples
    }


def test_it_counts_from_the_start_and_names_no_session(own_node):
    node = own_node(PROGRAM)
    node.ask("talk/private", {"steps": [{"crash": 1}]})
    node.post("talk/private", {"steps": [{"fail": "no"}]}, wait=1)
    node.send("talk/private", {"steps": [{"wait": "gate"}]})
    node.wait_file("at-gate")
    assert [node.post("talk/private", {}).status_code for _ in range(3)] == [202, 202, 429]
    found = scrape(node)
    expected = {
        ("restarts_total", "signal", "talk"): 1,
        ("restarts_total", "watchdog", "idle"): 0,
        ("runs_total", "done", "talk"): 1,
        ("runs_total", "failed", "talk"): 1,
        ("queue_seconds_count", "talk"): 3,
        ("mailbox_depth", "talk"): 2,
        ("mailbox_depth_max", "talk"): 2,
        ("mailbox_capacity", "talk"): 2,
        ("dead_letters", "failed", "talk"): 1,
        ("dead_letters", "refused", "talk"): 1,
        ("service_ready", "talk"): 1,
        ("process_up", "/talk/processes/0"): 1,
        ("store_up",): 1,
    }
    assert {key: found[key] for key in expected} == expected
    for path in ("/", "/idle", "/talk/processes/0"):
        assert found["process_resident_memory_bytes", path] > 0
    assert found["commit_seconds_count",] >= 6
    assert ("clock_skew_seconds",) in found
    assert "private" not in str(found)

    node.touch("gate")
    list(node.events("talk/private"))
    found = scrape(node)
    assert (found["queue_seconds_count", "talk"], found["runs_total", "done", "talk"]) == (5, 4)
    assert found["mailbox_depth", "talk"] == 0


def test_it_speaks_openmetrics_and_the_docs_list_every_metric(node):
    response = node.http.get("/metrics", headers={"Accept": "application/openmetrics-text"})
    manual = (ROOT / "docs" / "reference" / "diagnostics.md").read_text()
    families = list(openmetrics.text_string_to_metric_families(response.text))
    names = [family.name.removeprefix("supervisord_lite_") for family in families]
    assert names
    assert [name for name in names if f"`{name}" not in manual] == []


def test_it_needs_the_token(node):
    assert httpx.get(f"{node.url}/metrics").status_code == 401


def test_prometheus_client_is_not_imported_before_a_scrape():
    code = "import sys, supervisord_lite.supervisor.http.server; print(*sys.modules)"
    assert b"prometheus" not in subprocess.check_output([sys.executable, "-c", code])
