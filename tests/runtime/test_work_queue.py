import queue

import pytest

from supervisord_lite.runtime.work_queue import WorkQueue


def test_the_queue_is_bounded_and_keeps_small_and_large_frames_in_order():
    work, sent = WorkQueue(3), [b"small", b"large" * 100_000, b"small again"]
    for _ in range(2):
        for frame in sent:
            work.hand_over(frame)
        with pytest.raises(queue.Full):
            work.hand_over(b"one too many")
        assert [work.get() for _ in sent] == sent
    work.close()
