"""Each feature through each interface on each store, at a usual size and at ten times that.

A measurement is a function of a running node and a scale. It yields names and milliseconds, and
checks what it got. All of them run on an ordinary disk, and those that write also on a slow one.
"""

import functools
import json
import random
import tomllib

import client
import stage
from feature_work import prose
from figures import benchmark, cost, median_of, timed
from interfaces import INTERFACES
from suites.scale import LIMITS, post_many, scaled, slow_fsync
from suites.waits import post_all

from harness import wait_for
from harness.node import run_cli

# By handler: what one run of it does, and how many of those are usual.
RUNS = {
    "steps": ("{} steps in a row", 100),
    "large_results": ("5 steps with results of {} words", 20_000),
    "nested_steps": ("{} steps that each call a step", 40),
    "parallel_steps": ("{} steps at once", 200),
    "streaming_steps": ("{} steps that stream at once", 50),
    "sleeps": ("{} sleeps of 1 ms in a row", 20),
    "parallel_sleeps": ("{} sleeps at once, due 0.5 ms apart", 100),
    "asks": ("{} asks in a row", 20),
    "parallel_asks": ("{} asks at once", 100),
    "maps": ("a `ctx.map` of {} jobs", 200),
    "timers": ("setting, replacing and removing {} timers", 200),
    "logs": ("a run that logs {} lines", 1000),
}
CONFIG = (
    "".join(
        stage.worker(name, f"feature_work:{name}")
        for name in (*RUNS, "waits", "parallel_waits", "echo", "talk")
    )
    + stage.worker("fail", "fail")
    + stage.worker("ranked", "feature_work:Register", "autostart = false")
)


def output(node, *arguments, **options):
    answer = node.cli(*arguments, timeout=None, **options)
    assert answer.returncode == 0, answer.stderr
    return answer.stdout


def all_pages(node, path, field, following="next"):
    rows = []
    while path:
        page = node.http.get(path).raise_for_status().json()
        rows, path = rows + page[field], page[following]
    return rows


def fresh_session(worker):
    return client.fresh(worker).removeprefix("/sessions/")


def single_runs(node, scale, interfaces=INTERFACES):
    for worker, (work, usual) in RUNS.items():
        node.ask(fresh_session(worker), 1)  # a process's first run loads code
        count = scale(usual)
        for interface in interfaces:
            took, values = timed(INTERFACES[interface], node, fresh_session(worker), count)
            assert list(values)[-1] == sum(range(count))
            yield f"{work.format(f'{scale.usual(usual):,}')}, {interface}", took


def signals(node, scale):
    def through_http(session, run, number):
        node.signal(session, f"go-{number}", number, run=run).raise_for_status()

    def through_python(session, run, number):
        node.client.run(run).signal(f"go-{number}", number)

    def send_all(signal, session, run, numbers):
        for number in numbers:
            signal(session, run, number)
        assert node.client.run(run).result() == sum(range(count))

    count, usual = scale(40), scale.usual(40)
    for worker, when in (("waits", "before their waits"), ("parallel_waits", "to as many waits")):
        for interface, signal in (("HTTP", through_http), ("Python", through_python)):
            run = node.send(session := fresh_session(worker), count)
            took, _ = timed(send_all, signal, session, run, range(count))
            yield f"{usual} signals {when}, {interface}", took
    run = node.send(session := fresh_session("parallel_waits"), count)
    took, _ = timed(output, node, "runs", "signal", run, "go-0", "0")
    node.client.run(run).cancel()
    yield f"a signal to one of {usual} waits, command line", took


def jobs(node, scale):
    messages = [{"id": n, "text": prose(n % 50, n)} for n in range(scale(200))]

    def through_python():
        return list(node.client.worker("echo").map(messages))

    def through_command_line():
        lines = "".join(json.dumps(message) + "\n" for message in messages)
        return list(map(json.loads, output(node, "map", "echo", input=lines).splitlines()))

    for interface, run in (("Python", through_python), ("command line", through_command_line)):
        took, results = timed(run)
        assert results == messages
        yield f"`map` of {scale.usual(200)} jobs, {interface}", took


def delays(node, scale):
    count, session = scale(40), fresh_session("echo")

    def send_and_wait():
        client.run(post_all(node.port, [f"/sessions/{session}?delay=50ms"] * count, 0))
        node.ask(session, delay="50ms")
        assert node.get(session)["handled"] == count + 1

    yield f"{scale.usual(40)} delayed messages to one session, HTTP", timed(send_and_wait)[0]


def priorities(node, scale):
    ranks = random.Random(1).choices(range(-50, 50), k=scale(50))
    paths = [f"/sessions/ranked/{n}?priority={rank}" for n, rank in enumerate(ranks)]

    def send_and_run():
        client.run(post_all(node.port, paths, False))
        output(node, "start", "ranked")
        return node.ask("ranked/last", True, priority=-51)

    took, served = timed(send_and_run)
    assert [ranks[int(n)] for n in served] == sorted(ranks, reverse=True)
    assert sorted(map(int, served)) == list(range(len(ranks)))
    yield f"{scale.usual(50)} sessions of mixed priorities, HTTP", took


def chats(node, scale):
    count = scale(200) + 1
    turns = [("assistant" if n % 2 else "user", prose(60, n)) for n in range(count)]
    plain = [{"role": role, "content": text} for role, text in turns]
    in_parts = [
        {"id": f"m{n}", "role": role, "parts": [{"type": "text", "text": text}]}
        for n, (role, text) in enumerate(turns)
    ]

    def answer(path, body):
        took, exchange = timed(client.run, client.fetch(node.port, path, body))
        assert f"{count} messages".encode() in exchange.body, exchange.body[-200:]
        return took

    streamed = {"model": "talk", "stream": True}
    for name, path, body in (
        ("chat completions", "/v1/chat/completions", streamed | {"messages": plain}),
        ("Responses", "/v1/responses", streamed | {"input": plain}),
        ("the AI SDK", "/ai-sdk/talk", {"id": "chat", "messages": in_parts}),
    ):
        took = median_of(3, functools.partial(answer, path, body))
        yield f"a history of {scale.usual(200)} messages, {name}", took


def lists(node, factor):
    """Among as many failed runs as parked ones, and then one that waits for a stopped worker."""
    count, remote = 300 * factor, node.client
    client.run(post_many(node, "fail", count, 0))
    client.run(post_many(node, "parallel_waits", count, 1))
    node.wait_row("/fail", handled=count)
    node.wait_row("/parallel_waits", parked=count)
    output(node, "stop", "parallel_waits")
    node.send("parallel_waits/last", 1)

    def command(*words):
        return json.loads(output(node, *words, "--json", "--limit", count))

    def runs(worker, status):
        return (
            lambda: all_pages(node, f"/runs?worker={worker}&status={status}", "runs"),
            lambda: list(remote.runs(worker, status)),
            lambda: command("runs", "list", worker, "--status", status),
        )

    sessions = (
        lambda: all_pages(node, "/sessions/fail?prefix=s", "sessions"),
        lambda: list(remote.sessions("fail", "s")),
        lambda: command("sessions", "list", "fail", "--prefix", "s"),
    )
    for work, ways, length in (
        ("listing 300 sessions by a prefix", sessions, count),
        ("listing 300 failed runs", runs("fail", "failed"), count),
        ("listing 300 parked runs", runs("parallel_waits", "parked"), count),
        ("finding the waiting run among 300 parked", runs("parallel_waits", "waiting"), 1),
    ):
        for interface, read in zip(INTERFACES, ways, strict=True):
            took, rows = timed(read)
            assert len({row["session"] for row in rows}) == length
            yield f"{work}, {interface}", took

    def scrape():
        took, answer = timed(node.http.get, "/metrics")
        assert f'dead_letters{{kind="failed",worker="fail"}} {count}.0' in answer.text
        return took

    yield "`/metrics` with 300 dead letters and 300 parked runs, HTTP", median_of(5, scrape)


def descriptions(node, factor):
    count = 500 * factor
    run = node.send(session := fresh_session("parallel_steps"), count)
    node.wait_run(session, run, "done")
    took, steps = timed(all_pages, node, f"/runs/{run}/steps", "steps", "next_steps")
    assert len(steps) == count
    yield "reading a run's 500 steps, HTTP", took
    took, info = timed(node.client.run(run).info)
    assert info["steps"] == steps
    yield "reading a run's 500 steps, Python", took
    run = node.send(session := fresh_session("logs"), 1000 * factor)
    node.wait_run(session, run, "done")
    took, shown = timed(output, node, "runs", "show", run)
    assert f"order {1000 * factor - 1}:" in shown
    yield "`runs show` of a run that logged 1,000 lines, command line", took


def schedules(node, factor):
    count = 50 * factor
    tables = (
        f'[schedule.s{n}]\ncron = "{n % 60} {n % 24} 29 2 *"\ntimezone = "Europe/Berlin"\n'
        f'worker = "echo"\nmessage = {n}\n'
        for n in range(count)
    )
    node.configure(CONFIG + "".join(tables) + LIMITS)

    def planned():
        return sum(bool(row.get("next_at")) for row in node.rows().values()) == count

    def add():
        output(node, "reload")
        wait_for(planned)

    yield "adding 50 schedules by `reload`, command line", timed(add)[0]
    took, shown = timed(output, node, "status")
    assert shown.count("scheduled") == count
    yield "`status` of 50 schedules, command line", took


class Scale:
    """Gives the size to measure at, from a usual size. A slow disk gets a share of each."""

    def __init__(self, factor, share=1):
        self._factor, self._share = factor, share

    def usual(self, size):
        return size // self._share

    def __call__(self, size):
        return self.usual(size) * self._factor


@scaled
def each_feature(launch, factor):
    with launch(CONFIG) as node:
        for measure in (single_runs, signals, jobs, delays, priorities, chats):
            yield from measure(node, Scale(factor))
        for measure in (descriptions, lists, schedules):
            yield from measure(node, factor)


@scaled
def each_feature_on_a_slow_disk(launch, factor):
    """Single runs go over HTTP only, as the interface adds no sync to them."""
    over_http = functools.partial(single_runs, interfaces=["HTTP"])
    with slow_fsync(5), launch(CONFIG) as node:
        for measure in (over_http, signals, jobs, delays, priorities, chats):
            for work, took in measure(node, Scale(factor, share=4)):
                yield f"fsync of 5 ms, {work}", took


def import_time(name, entry, count):
    with stage.folder() as folder:
        (folder / name).write_text("".join(entry.format(n=n) for n in range(count)))
        took, answer = timed(functools.partial(run_cli, "import", name, cwd=folder))
    assert len(tomllib.loads(answer.stdout)["program"]) == count, answer.stderr
    return took


@benchmark
def importing():
    section = (
        "[program:app{n}]\ncommand=/srv/app{n}/run --name %(program_name)s ; a comment\n"
        'environment=LANG="de_DE.UTF-8",SHARD="{n}"\npriority={n}\nstopwaitsecs=30\n'
    )
    for name, entry in (("supervisord.conf", section), ("Procfile", "app{n}: ./run -p $PORT\n")):
        once, tenfold = (import_time(name, entry, count) for count in (100, 1000))
        work = f"`import` of a {name} with 100 programs"
        yield cost(work, "ms", once, "ten times the size", tenfold)
