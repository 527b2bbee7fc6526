"""Bugs to plant in the product, to show that the harness notices them."""

import functools
import importlib
import os
import sys


def _in_the_supervisor(plant):
    return plant if sys.orig_argv[-1] == "run" else lambda: None


def _replace(path):
    """Replaces "module:name.name". The new function gets the old one as its first argument."""
    module, _, names = path.partition(":")
    *owners, name = names.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(f"supervisord_lite.{module}"))
    old = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *args, **named: new(old, *args, **named))


@_in_the_supervisor
def acknowledge_before_commit():
    """A message is written a moment after its 202, so that only a crash can lose it."""
    import asyncio
    import math
    import types

    writes = []

    @_replace("supervisor.sessions.service:Sessions.send")
    async def _(send, sessions, message, *_):
        async def write():
            await asyncio.sleep(0.5)
            await send(sessions, message, math.inf)

        writes.append(asyncio.create_task(write()))
        return types.SimpleNamespace(id=message.run)


@_in_the_supervisor
def skip_the_fence():
    """A node that wakes after its lease has run out goes on writing, and the store lets it."""

    @_replace("supervisor.sessions.dispatch.scheduler:Scheduler.fence")
    def _(fence, scheduler):
        pass

    @_replace("supervisor.sessions.rules.reports:Reports._progress")
    def _(progress, reports, session, command):
        command.position = session.position
        progress(reports, session, command)

    @_replace("supervisor.sessions.rules.reports:Reports.apply")
    def _(apply, reports, session, command):
        if type(command).__name__ == "Progress":
            return reports._progress(session, command)
        return apply(reports, session, command)


@_in_the_supervisor
def outstay_the_lease():
    """The workers of a frozen supervisor go on."""

    @_replace("supervisor.processes.lineage:Lineage.kill_workers_at")
    def _(kill_workers_at, lineage, deadline):
        pass


@_in_the_supervisor
def ignore_the_lease():
    """A node that can't reach the store goes on with its runs."""
    outstay_the_lease()

    @_replace("supervisor.sessions.dispatch.scheduler:Scheduler.fence")
    def _(fence, scheduler):
        pass


@_in_the_supervisor
def reconnect_one_off():
    """A client that comes back with Last-Event-ID misses an event."""

    @_replace("supervisor.http.requests:cursor")
    def _(cursor, request):
        found = cursor(request)
        return found + 1 if "last-event-id" in request.headers else found


@_in_the_supervisor
def leave_a_hole_in_a_feed():
    """A feed with no reader skips new events, and yet keeps the older ones."""

    @_replace("supervisor.sessions.streams.feeds:Feed.drop_recent")
    def _(drop_recent, feed):
        if feed.readers or not feed.holders:
            drop_recent(feed)


@_in_the_supervisor
def forget_a_result():
    """Now and then a run that has finished is given back, as if it had not."""
    import random

    @_replace("supervisor.sessions.dispatch.claimed_run:ClaimedRun.handle")
    def _(handle, run, event, detail=None):
        if event == "finished" and run.state == "running" and random.random() < 0.2:
            handle(run, "claim_lost")
        handle(run, event, detail)


def resume_one_off():
    """ctx.resume() forgets the last event."""

    @_replace("runtime.journal:Journal.resume")
    def _(resume, journal, name):
        return resume(journal, name)[:-1]


@_in_the_supervisor
def leak_a_descriptor():
    """One for each process that ends."""

    @_replace("supervisor.sessions.dispatch.process:Process.died")
    def _(died, process, exit):
        os.dup(0)
        return died(process, exit)


def spare_daemons():
    """Descendants that left their child's session are not looked for."""

    @_replace("runtime.families:Families._of")
    def _(members_of, families, tags):
        sessions = {founder.pid for founder in families._founders.values()}
        return [process for process in members_of(families, tags) if process.session in sessions]


def forget_a_step():
    """A pass is not given the result of a step that an earlier one has finished."""

    @_replace("runtime.recovery.steps:Steps.use")
    def _(use, steps, name):
        record = use(steps, name)
        return None if record and record.kind == "step" else record


@_in_the_supervisor
def rewind_too_much():
    """A finished step's events are not logged again when a rewind covers them."""

    @_replace("supervisor.sessions.rules.rewinds:plan_rewind")
    def _(plan_rewind, *args):
        return plan_rewind(*args)[0], []


@_in_the_supervisor
def keep_timers_badly():
    """A send's delay is cut by a third, and its key is lost, so that nothing can take it back."""

    @_replace("supervisor.sessions.rules.timers:Change.__init__")
    def _(make, change, unit, session, sends):
        hasty = [(*send[:3], (send[3] or 0) * 2 / 3, None, None) for send in sends]
        make(change, unit, session, hasty)


@_in_the_supervisor
def lose_a_wake_up():
    """A signal or an answer does not wake a run of the "solo" worker once it has parked."""

    @_replace("supervisor.sessions.rules.runs:nudge")
    def _(nudge, unit, session, *waits):
        if not (session.waiting_for and session.worker == "solo"):
            nudge(unit, session, *waits)
