import itertools
import multiprocessing
import os
import pickle
import queue
import random
import re
import threading
from multiprocessing.connection import Connection

import pytest

from harness import ROOT
from supervisord_lite.runtime import kernel
from supervisord_lite.runtime.work_queue import WorkQueue


def test_the_queue_is_bounded_and_keeps_small_and_large_frames_in_order():
    work, sent = WorkQueue(3), [b"small", b"large" * 100_000, b"small again"]
    for _ in range(2):
        work.hand_over(sent)
        with pytest.raises(queue.Full):
            work.hand_over([b"one too many"])
        assert [work.get() for _ in sent] == sent
    work.close()


@pytest.mark.skipif(not kernel.LINUX, reason="only Linux says how much a pipe takes")
def test_each_frame_is_either_read_or_taken_back_however_the_two_race():
    work, chance = WorkQueue(1000), random.Random(1)
    read, kept = [], []
    reader = threading.Thread(target=lambda: read.extend(iter(work.get, b"end")))
    reader.start()
    numbers, taken_back = itertools.count(), 0
    for _ in range(2000):
        frames = [b"%d " % next(numbers) * chance.randrange(1, 40) for _ in range(8)]
        written = work.write_now(frames)
        unread = work.take_back(chance.randint(0, written))
        kept += frames[: written - unread]
        taken_back += unread
    work.hand_over([b"end"])
    reader.join()
    assert read == kept
    assert kept
    assert taken_back
    work.close()


def test_writing_now_never_waits_for_a_reader_that_is_busy():
    work = WorkQueue(100_000)
    written = sum(work.write_now([b"x" * size]) for size in (2100, 2100, 30) * 1000)
    assert 0 < written < 3000
    work.close()


@pytest.mark.parametrize("name", WorkQueue.__annotations__)
def test_multiprocessing_still_has_each_private_name_that_is_used(name):
    assert hasattr(multiprocessing.Queue(1), name), f"Queue.{name} is gone: see work_queue.py"


def test_multiprocessing_still_uses_them_as_the_queue_expects():
    work = WorkQueue(2)
    assert isinstance(work._reader, Connection), "Queue no longer has a pipe of connections"
    work.put_nowait(b"by the feeder")
    assert work._thread, "Queue no longer keeps its feeder thread in _thread"
    assert len(work._sem.sizes) == 1, "Queue.put no longer takes a place from its semaphore"
    assert pickle.loads(work._reader.recv_bytes()) == b"by the feeder", "its framing has changed"
    work.close()


def test_a_queue_can_be_read_through_its_descriptors_alone():
    work = WorkQueue(1)
    reader = WorkQueue.reading_from(*map(os.dup, work.readers_ends))
    for frame in (b"first", b"second"):  # the second fits only if the place was given back
        work.hand_over([frame])
        assert reader.get() == frame
    work.close()


def test_no_other_module_goes_past_the_public_face_of_multiprocessing():
    public = r"from multiprocessing(\.connection)? import (Pipe|Connection)$"
    imports = [
        (path.name, line)
        for folder in ("runtime", "supervisor")
        for path in (ROOT / folder).rglob("*.py")
        for line in re.findall(
            r"(?m)^(?:lazy )?(?:from|import) multiprocessing.*", path.read_text()
        )
        if not re.match(public, line)
    ]
    assert {name for name, _ in imports} == {"work_queue.py"}
