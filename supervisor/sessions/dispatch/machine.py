"""The life of a claimed run, as a state machine with no I/O and no clock.

A node attempts a run under a *claim*, from the commit that grants it to the command that gives it
up. One claim is for at most one attempt. After a crash the claim is given up, and the store's
rules decide whether there will be another. So nothing here has to outlive the node.

    loading ──> queued ──> running ──> cancelling
                              │            │
                              └─> revoked <┘         and from each of them to: released

loading     What the run logged and stored after its last checkpoint is being read back.
queued      It waits for room in a process.
running     Its attempt is in a process.
cancelling  The attempt has been told to stop. What it still reports counts, so `finally` can save.
revoked     The attempt may be alive, but nothing that it reports counts any more.
released    The claim has been given up. This is the only way to the session's next run.

The table holds these rules, and the tests check them over every order of events:

- An attempt starts at most once, and never after a cancel or the loss of the claim.
- The claim is given up exactly once, and only when no attempt is alive.
- An attempt that has been told to stop is killed if it does not.
"""

from typing import Literal

State = Literal["loading", "queued", "running", "cancelling", "revoked", "released"]

Event = Literal[
    "tail_loaded",
    "tail_unreadable",
    "assigned",  # the run was given to a process
    "unwanted",  # this node is stopping, or has found no process for it
    "cancel",  # the store says that someone has cancelled it
    "claim_lost",  # the store shows a deadline, a timeout, a DELETE, or another owner
    "lease_lost",  # another node may start the run at any moment
    "limit_broken",  # the attempt's reports went over a limit, or an artifact was bad
    "grace_over",  # `stop.timeout` has passed since the attempt was told to stop
    "finished",  # the handler returned, or raised Fail
    "parked",  # it gave up its process to wait, or raised Retry
    "broke_off",  # it raised something else, obeyed an interrupt, or died with its process
]

Action = Literal[
    "enqueue",
    "start",
    "sample_stacks",  # store the attempt's stack, in case the claim was lost to a timeout
    "interrupt",  # tell the attempt to stop, and wait for `grace_over`
    "kill",  # kill the attempt's process
    "mute",  # drop all that the attempt reports from now on
    "fail",  # end the run now, and keep the claim until the attempt is gone
    # Each of these gives the claim up.
    "settle",  # end the run with the handler's result or failure
    "settle_cancelled",
    "park",
    "retry",  # report the crash; rules/retries.py decides on a backoff
    "release",  # leave the run as the store has it
]

type Row = dict[Event, tuple[State, tuple[Action, ...]]]

_BEFORE_THE_ATTEMPT: Row = {
    "cancel": ("released", ("settle_cancelled",)),
    "unwanted": ("released", ("release",)),
    "claim_lost": ("released", ("release",)),
    "lease_lost": ("released", ("release",)),
}

_ROWS: dict[State, Row] = {
    "loading": {
        "tail_loaded": ("queued", ("enqueue",)),
        "tail_unreadable": ("released", ("release",)),
        **_BEFORE_THE_ATTEMPT,
    },
    "queued": {
        "assigned": ("running", ("start",)),
        **_BEFORE_THE_ATTEMPT,
    },
    "running": {
        "finished": ("released", ("settle",)),
        "parked": ("released", ("park",)),
        "broke_off": ("released", ("retry",)),
        "cancel": ("cancelling", ("interrupt",)),
        "claim_lost": ("revoked", ("mute", "sample_stacks", "interrupt")),
        "lease_lost": ("revoked", ("mute", "kill")),
        "limit_broken": ("revoked", ("fail", "mute", "interrupt")),
        "unwanted": ("running", ()),
    },
    "cancelling": {
        "finished": ("released", ("settle_cancelled",)),
        "parked": ("released", ("settle_cancelled",)),
        "broke_off": ("released", ("settle_cancelled",)),
        "grace_over": ("cancelling", ("kill",)),
        "claim_lost": ("revoked", ("mute",)),
        "lease_lost": ("revoked", ("mute", "kill")),
        "limit_broken": ("revoked", ("fail", "mute")),
        "cancel": ("cancelling", ()),
        "unwanted": ("cancelling", ()),
    },
    "revoked": {
        "finished": ("released", ("release",)),
        "parked": ("released", ("release",)),
        "broke_off": ("released", ("release",)),
        "grace_over": ("revoked", ("kill",)),
        "lease_lost": ("revoked", ("kill",)),
        "cancel": ("revoked", ()),
        "claim_lost": ("revoked", ()),
        "unwanted": ("revoked", ()),
    },
    "released": {},
}

TRANSITIONS = frozendict({state: frozendict(row) for state, row in _ROWS.items()})


def step(state: State, event: Event) -> tuple[State, tuple[Action, ...]]:
    """Returns the next state, and the actions to perform on entering it."""
    try:
        return TRANSITIONS[state][event]
    except KeyError:
        raise RuntimeError(f"{event!r} can't happen to a run that is {state}") from None
