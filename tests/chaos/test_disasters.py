"""Short runs of the faults that go beyond killing a process, and proof that each can do harm."""

import errno
import os
from pathlib import Path

import pytest

from chaos.clients import Client
from chaos.disk import own_disk
from chaos.failovers import Failovers
from chaos.network import own_network
from chaos.partitions import Partitions
from chaos.planner import Planner
from chaos.power_cuts import PowerCuts
from chaos.trial import breaks, run_trial
from chaos.upgrades import Upgrade
from harness import wait_for

SMALL = {"crowd": [Client] * 6 + [Planner] * 4, "large": False, "census": False}


class AsynchronousFailovers(Failovers):
    """The nodes are restarted, as they must be after the store has lost commits."""

    standby_names = ""

    def _wait_for_a_commit_that_the_standby_lacks(self):
        """One that a caller has been shown: the result of a message sent from now on."""
        sends = self.stage.history.sends
        first = len(sends)
        wait_for(lambda: any(send.result is not None for send in sends[first:]), 60, "a result")

    def _promote_the_standby(self):
        for node in self.stage.nodes:
            node.kill()
        super()._promote_the_standby()
        for node in self.stage.nodes:
            self.stage.start(node)


@pytest.fixture
def trial(tmp_path):
    def run(sort, count, **options):
        print(report := run_trial(tmp_path, count, seed=1, sort=sort, **SMALL | options))
        return report

    return run


def test_a_cut_keeps_what_was_synced_and_drops_the_rest():
    with own_disk() as disk:
        with (disk.path / "file").open("wb", buffering=0) as file:
            file.write(b"synced")
            os.fsync(file)
            file.seek(0)
            file.write(b"only written")
            disk.cut_power()
            with pytest.raises(
                OSError, check=lambda error: error.errno in (errno.EIO, errno.EROFS)
            ):
                os.fsync(file)
        disk.restore_power()
        assert (disk.path / "file").read_bytes() == b"synced"


def test_the_disk_and_the_network_are_seen_only_inside_the_trial():
    def seen():
        return [Path("/proc/thread-self/ns", kind).readlink() for kind in ("mnt", "net")]

    before = seen()
    with own_disk() as disk, own_network(1):
        assert set(seen()).isdisjoint(before)
        assert str(disk.path) not in Path(f"/proc/{os.getppid()}/mounts").read_text()
    assert (seen(), disk.path.exists()) == (before, False)


def test_power_cuts_lose_nothing(trial):
    report = trial(PowerCuts, 3)
    assert len(report.faults) == 3
    assert report.passed


def test_a_power_cut_of_postgres_loses_nothing(trial):
    assert trial(PowerCuts, 1, cluster=True).passed


def test_without_fsync_a_power_cut_loses_what_was_shown(trial):
    """A step repeats too, but only if a cut happens to keep its run and lose its result."""
    rules = {"what_was_shown_is_kept"}
    report = trial(PowerCuts, 3, settings={"sync": "os"}, draining=1, until=breaks(rules))
    assert report.broken >= rules


@pytest.mark.parametrize(("sort", "kinds"), [(Partitions, 5), (Failovers, 2)])
def test_no_kind_of_partition_or_failover_breaks_a_promise(trial, sort, kinds):
    report = trial(sort, kinds)
    assert len(report.faults) == kinds
    assert all(report.figures.values())
    assert report.passed


def test_a_node_that_works_on_while_it_is_cut_off_is_caught(trial):
    weights, crowd = {"cut_a_node_off_from_postgres_until_taken_over": 1}, [Client] * 12
    rules, options = {"attempts_never_overlap"}, {"weights": weights, "crowd": crowd, "draining": 1}
    report = trial(Partitions, 2, bug="ignore_the_lease", until=breaks(rules), **options)
    assert report.broken >= rules


def test_a_failover_to_an_asynchronous_standby_loses_what_was_shown(trial):
    weights = {"fail_over_from_a_postgres_that_crashed": 1}
    report = trial(AsynchronousFailovers, 1, weights=weights, draining=1)
    assert "what_was_shown_is_kept" in report.broken


@pytest.mark.parametrize("cluster", [False, True], ids=["sqlite", "cluster"])
def test_a_store_that_the_first_release_left_under_load_is_taken_over_whole(trial, cluster):
    report = trial(Upgrade, 6, cluster=cluster, census=not cluster)
    assert report.faults["upgrade"] == 1
    assert all(report.figures.values())
    assert report.passed
