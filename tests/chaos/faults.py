"""The faults, and the seeded schedule that deals them out."""

import contextlib
import signal
import threading
import time
from collections import Counter
from random import Random

import psutil
import psycopg

from harness import alive, wait_for
from harness.support import signal_all

from .inside.actors import LINGER
from .stage import LEASE, own_postgres

#: How often each comes, relative to the others.
ONE_NODE = {
    "kill_worker": 45,
    "kill_worker_at_any_stage": 5,
    "freeze_worker": 35,
    "kill_forkserver": 1.5,
    "freeze_forkserver": 3,
    "kill_supervisor": 4,
    "stop_supervisor": 0.3,
    "freeze_supervisor": 4,
    "reload": 4,
}
CLUSTER = ONE_NODE | {
    "kill_supervisor": 5,
    "stop_supervisor": 1,
    "freeze_supervisor_past_lease": 3,
    "freeze_supervisor_until_taken_over": 1,
    "crash_postgres": 1,
    "kill_postgres_backend": 1,
    "freeze_postgres": 3,
    "freeze_postgres_past_lease": 1,
}
ENDS_A_SUPERVISOR = ("kill_supervisor", "stop_supervisor")


class Faults:
    """Kills and freezes. A subclass sets another stage up, and has other kinds in its `weights`.

    Each kind is a method, which returns something true once the fault has landed. Only then does it
    count. Freezes last while later faults come.
    """

    spares_supervisors = True  # in some of its kinds, so that a leak can be looked for

    @classmethod
    def set_up(cls, stack, make_stage, cluster):
        """`make_stage` takes Stage's last arguments. `stack` is closed when the trial is over."""
        return cls(make_stage(stack.enter_context(own_postgres()) if cluster else None))

    def __init__(self, stage):
        self.landed = Counter()
        self.stage = stage
        self.weights = CLUSTER if stage.postgres else ONE_NODE
        self._random = Random(stage.seed)
        self._frozen = {}  # the timer that will wake each pid
        self._under_way = None  # a kind, and the count of pulses as it began
        self._thawed = []  # the same, of freezes that have ended

    def deal(self, weights, count):
        """Yields after each. Every kind comes at least once, if the count allows."""
        # The kinds have a generator to themselves, so that they depend on the seed alone.
        schedule = Random(f"{self.stage.seed} {self.landed.total()}")
        untried = [kind for kind in weights if not self.landed[kind]]
        kinds = [*untried, *schedule.choices(list(weights), list(weights.values()), k=count)]
        kinds = schedule.sample(kinds[:count], count)
        gap = 0.1 if self.stage.postgres else 0.03
        for kind in kinds:
            time.sleep(schedule.uniform(0, gap))
            self.land(kind)
            yield kind
        self.wait_for_thaw()

    def land(self, kind):
        self._under_way = kind, self.stage.pulses.count()
        wait_for(lambda: self._try(kind), timeout=60, what=f"a chance to {kind}")
        self.stage.pulses.note_fault(*self._under_way)
        self._note_thaws()
        self.landed[kind] += 1

    def possible_clients(self, crowd):
        return crowd

    def figures(self):
        """Counts for the report, by what each is of, which show that the faults had an effect."""
        return {}

    def wait_for_thaw(self):
        while self._frozen:
            self._frozen.popitem()[1].join()
        self._note_thaws()

    def kill_worker(self):
        if worker := self._busy_worker():
            self.stage.pulses.forget(worker.pid)
            worker.kill()
        return worker

    def kill_worker_at_any_stage(self):
        """It may be loading, idle or on its way out."""
        if (server := self._forkserver()) and (workers := server.children()):
            self._random.choice(workers).kill()
            return True
        return self.kill_worker()  # the forkserver is new, and has no children yet

    def freeze_worker(self):
        return (worker := self._busy_worker()) and self._freeze([worker], self._moment())

    def kill_forkserver(self):
        if server := self._forkserver():
            server.kill()
        return server

    def freeze_forkserver(self):
        return (server := self._forkserver()) and self._freeze([server], self._moment())

    def kill_supervisor(self):
        return self._restart(signal.SIGKILL)

    def stop_supervisor(self):
        return self._restart(signal.SIGTERM)

    def freeze_supervisor(self):
        return (node := self._busy_node()) and self._freeze([_supervisor(node)], self._moment())

    def freeze_supervisor_past_lease(self):
        """Its runs are made to last, so that they would still be alive when others take over."""
        if node := self._busy_node():
            (linger := node.folder / LINGER).touch()
            seconds = self._past_lease()
            self._freeze([_supervisor(node)], seconds, lambda: linger.unlink(missing_ok=True))
        return node

    def freeze_supervisor_until_taken_over(self):
        """The same, but it counts only once another node runs a session that this one has."""
        node = self._let_it_work()
        return self._until_taken_over(node, _frozen(_supervisor(node)))

    def reload(self):
        if worker := self._busy_worker():
            node = self.stage.node_of(worker)
            if node:
                self.stage.reconfigure(node, self._random.choice(("solo", "threads", "tasks")))
                node.process.send_signal(signal.SIGHUP)
            return node
        return None

    def crash_postgres(self):
        """With no checkpoint, so that it recovers from its log."""
        if busy := self._busy_worker() and self._store_is_up():
            self.stage.postgres.stop("immediate")
            self.stage.postgres.start()
        return busy

    def kill_postgres_backend(self):
        """PostgreSQL answers that by dropping every connection and recovering."""
        if self._busy_worker() and self._store_is_up():
            backends = [p for p in self._postgres_processes() if "tester" in " ".join(p.cmdline())]
            if backends:
                self._random.choice(backends).kill()
                wait_for(lambda: not any(p.is_running() for p in backends), what="their end")
                return True
        return False

    def freeze_postgres(self):
        return self._busy_worker() and self._freeze(self._postgres_processes(), self._moment())

    def freeze_postgres_past_lease(self):
        return self._busy_worker() and self._freeze(self._postgres_processes(), self._past_lease())

    def _until_taken_over(self, node, outage):
        """Returns True if, during `outage`, another node took a run over from this one.

        To show up a planted bug, the old attempt must be one that lingers. Others wait for their
        supervisor, so they would not overlap with their successors even if they were left alive.
        """
        signs = ["lingering"] if self.stage.bug else ["lingering", "step"]
        pulses = self.stage.pulses
        own = {process.pid for process in _supervisor(node).children(recursive=True)}
        (linger := node.folder / LINGER).touch()
        with contextlib.ExitStack() as stack:
            stack.callback(linger.unlink, missing_ok=True)
            stack.enter_context(outage)
            before, began = pulses.attempts(), pulses.count()
            give_up = time.monotonic() + 3 * LEASE

            def is_taken_over():
                return _shows_a_takeover(before + pulses.since(began), own, signs)

            wait_for(lambda: is_taken_over() or time.monotonic() > give_up)
            return is_taken_over()

    def _let_it_work(self):
        """Gives a busy node, once new runs show that the nodes have got over the last fault.

        Every tenth pause is long. A poison message must crash a few processes to be given up on,
        and on a node that never lasted a second it would hold its session's clients for minutes.
        """
        self.stage.pulses.wait_for_new_runs(10)
        time.sleep(4 if self.landed.total() % 10 == 9 else self._random.uniform(0, 0.5))
        return wait_for(self._busy_node, timeout=60, what="a node to be busy")

    def _note_thaws(self):
        while self._thawed:
            self.stage.pulses.note_fault(*self._thawed.pop())

    def _try(self, kind):
        for node in self.stage.nodes:
            assert node.process.poll() is None, f"a supervisor ended by itself:\n{node.log[-3000:]}"
        with contextlib.suppress(psutil.NoSuchProcess):
            return getattr(self, kind)()
        return False

    def _busy_worker(self):
        pulses = self.stage.pulses
        pids = [pid for pid in pulses.busy() if not self._is_frozen(pid)]
        for pid in self._random.sample(pids, len(pids)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if self.stage.node_of(worker := psutil.Process(pid)):
                    return worker
            pulses.forget(pid)
        return None

    def _busy_node(self):
        node = (worker := self._busy_worker()) and self.stage.node_of(worker)
        return node if node and not self._is_frozen(node.process.pid) else None

    def _forkserver(self):
        """After one is killed, there is no other until a worker needs replacing."""
        if node := self._busy_node():
            for child in _supervisor(node).children():
                if "forkserver" in " ".join(child.cmdline()):
                    return child
            self.kill_worker()
        return None

    def _restart(self, number):
        if node := self._busy_node():
            self.stage.stop(node, number)
            wait_for(self._store_is_up, what="PostgreSQL")
            self.stage.start(node)
        return node

    def _freeze(self, processes, seconds, on_waking=lambda: None):
        def wake(fault=self._under_way):
            signal_all(processes, signal.SIGCONT)
            on_waking()
            self._thawed.append(fault)

        if self._is_frozen(leader := processes[0].pid):
            return False
        signal_all(processes, signal.SIGSTOP)
        self._frozen[leader] = threading.Timer(seconds, wake)
        self._frozen[leader].start()
        return True

    def _is_frozen(self, pid):
        return pid in self._frozen and self._frozen[pid].is_alive()

    def _postgres_processes(self):
        return self.stage.postgres.processes()

    def _store_is_up(self):
        if not (postgres := self.stage.postgres):
            return True
        with contextlib.suppress(psycopg.OperationalError):
            return not self._is_frozen(postgres.pid) and not psycopg.connect(postgres.url).close()
        return False

    def _moment(self):
        return self._random.uniform(0.005, 0.15)

    def _past_lease(self):
        return LEASE * self._random.uniform(1.1, 1.8)


def _shows_a_takeover(pulses, pids, signs):
    """Whether an attempt in one of `pids` has a successor, and is dead or has since pulsed again.

    Its last pulse before the successor's first must have one of the `signs`.
    """
    latest, displaced = {}, set()
    for pulse in pulses:
        if pulse in displaced:
            return True
        if pulse.pid in pids:
            latest[pulse.session] = pulse
        elif (old := latest.get(pulse.session)) and old.sign in signs:
            displaced.add(old)
    return not all(alive(old.pid) for old in displaced)


@contextlib.contextmanager
def _frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def _supervisor(node):
    return psutil.Process(node.process.pid)
