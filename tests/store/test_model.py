"""Any sequence of calls and nested transactions leaves a store agreeing with a few dictionaries."""

import copy
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from harness.stores import batch
from supervisord_lite.supervisor.core.records import Run, Session

NAMES = st.sampled_from(["a", "A", 'é"\\'])
TIMES = st.floats(0, 4e9)
_examples = itertools.count()


class Machine(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store = store
        self.worker = f"w{next(_examples)}"  # so that examples can share the store
        self.sessions, self.states, self.runs, self.log = {}, {}, {}, {}
        self.open = []

    def key(self, name):
        return f"{self.worker}/{name}"

    @rule()
    def begin(self):
        transaction = self.store.transaction()
        transaction.__enter__()
        before = copy.deepcopy((self.sessions, self.states, self.runs, self.log))
        self.open.append((transaction, before))

    @precondition(lambda self: self.open)
    @rule()
    def commit(self):
        self.open.pop()[0].__exit__(None, None, None)

    @precondition(lambda self: self.open)
    @rule()
    def roll_back(self):
        transaction, (self.sessions, self.states, self.runs, self.log) = self.open.pop()
        transaction.__exit__(ValueError, ValueError(), None)

    @rule(name=NAMES, pending=st.integers(0, 2), owner=st.sampled_from([None, "n"]), at=TIMES)
    def save_session(self, name, pending, owner, at):
        session = Session(self.key(name), self.worker, pending=pending, owner=owner, runnable_at=at)
        self.sessions[session.key] = session
        self.store.sessions.save([session])

    @rule(states=st.dictionaries(NAMES, st.binary()))
    def save_states(self, states):
        states = {self.key(name): data for name, data in states.items()}
        self.states |= states
        self.store.sessions.save_states(states)

    @rule(name=NAMES, accepted=st.none() | TIMES)
    def add_run(self, name, accepted):
        key = self.key(name)
        runs = self.runs.setdefault(key, [])
        seq = runs[-1].seq + 1 if runs else 0
        runs.append(Run(f"{key}{seq}", key, seq, 1, accepted=accepted))
        self.store.runs.add([(runs[-1], b"0")])

    @rule(name=NAMES, index=st.integers(0, 3), remove=st.booleans())
    def end_run(self, name, index, remove):
        runs = self.runs.get(self.key(name), [])
        if index < len(runs) and remove:
            self.store.runs.remove([runs.pop(index).id])
        elif index < len(runs):
            runs[index] = replace(runs[index], status="done", last_id=0)
            self.store.runs.save([runs[index]])

    @rule(name=NAMES, count=st.integers(1, 2**40), data=st.binary(min_size=1))
    def append(self, name, count, data):
        log = self.log.setdefault(self.key(name), [])
        log.append(batch(self.key(name), log[-1].last_id + 1 if log else 0, count, data))
        self.store.log.append(log[-1:])

    @rule(name=NAMES, through=st.integers(0, 2**41))
    def trim(self, name, through):
        key = self.key(name)
        self.log[key] = [found for found in self.log.get(key, []) if found.last_id > through]
        self.store.log.trim({key: through})

    @rule(name=NAMES, cursor=st.integers(0, 2**41), size=st.integers(1, 1000))
    def read(self, name, cursor, size):
        rest = [found for found in self.log.get(self.key(name), []) if found.last_id >= cursor]
        page = self.store.log.read({self.key(name): cursor}, size)
        assert page == rest[: max(len(page), 1)]
        assert sum(len(found.data) for found in page[:-1]) < size

    @rule()
    def compare(self):
        """A rule and not an invariant, so that writes also pile up with no read between them."""
        store, keys = self.store, sorted({*self.sessions, *self.states, *self.runs, *self.log})
        runs = [run for key in keys for run in self.runs.get(key, []) if not run.ended]
        line = sorted(
            session.runnable_at for session in self.sessions.values() if session.claimable
        )
        assert {session.key: session for session in store.sessions.get(keys)} == self.sessions
        assert [s.runnable_at for s in store.sessions.lock_claimable(self.worker, 9)] == line
        assert store.sessions.states(keys) == self.states
        assert store.runs.open([Session(key, self.worker) for key in keys], 99) == runs
        whole = store.log.read(dict.fromkeys(keys, 0), 2**20)
        assert whole == [found for key in keys for found in self.log.get(key, [])]

    def teardown(self):
        while self.open:
            self.commit()
        self.compare()


def test_the_store_agrees_with_its_model(store):
    quick = settings(max_examples=40, stateful_step_count=30)
    run_state_machine_as_test(lambda: Machine(store), settings=quick)
