import queue

import pytest

from supervisord_lite.runtime.jobs import JobQueue


def test_the_queue_is_bounded_and_keeps_small_and_large_jobs_in_order():
    jobs, sent = JobQueue(3), [b"small", b"large" * 100_000, b"small again"]
    for _ in range(2):
        for job in sent:
            jobs.hand_over(job)
        with pytest.raises(queue.Full):
            jobs.hand_over(b"one too many")
        assert [jobs.get() for _ in sent] == sent
    jobs.close()
