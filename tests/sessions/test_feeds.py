"""Whoever comes and goes, and however late the news, each reader gets consecutive events."""

import asyncio
import contextlib
import random
from collections import deque

import pytest
from msgspec.structs import replace

from harness.stores import batch, open_store
from supervisord_lite.supervisor.core.records import Session
from supervisord_lite.supervisor.sessions.streams.feeds import Feeds
from supervisord_lite.supervisor.sessions.streams.reader import Reader
from supervisord_lite.supervisor.store.read_pool import ReadPool

KEY = "w/s"


class Scene:
    """One session. Its commits are heard of some time after they are in the store."""

    def __init__(self, store, dice):
        self.store, self.dice = store, dice
        self.head = Session(KEY, "w", next_seq=1, pending=1)
        self.feeds, self.reading = Feeds(lambda key: None), ReadPool(store)
        self.news, self.holds, self.readers = deque(), [], {}
        self.taken = 0

    async def commit(self):
        head, count = self.head, self.dice.randint(1, 3)
        line = b"0" * self.dice.choice([1, 1, 1, 300_000])
        logged = batch(KEY, head.next_id, count, b"\n".join([line] * count))
        self.head = replace(head, version=head.version + 1, next_id=head.next_id + count)
        with self.store.transaction():
            self.store.sessions.save([self.head])
            self.store.log.append([logged])
        self.news.append((self.head, [logged]))

    async def hear(self):
        while self.news and self.dice.random() < 0.8:
            news = self.news.popleft()
            if feed := self.feeds.get(KEY):
                feed.update(*news)

    async def hold_or_let_go(self):
        if self.holds:
            self.feeds.let_go(self.holds.pop())
        else:
            self.holds.append(self.feeds.hold(KEY))

    async def come(self):
        reader = Reader(KEY, self.feeds, self.reading, paced=False)
        self.readers[reader] = max(self.head.next_id - self.dice.randrange(20), 0)
        await reader.seek(self.readers[reader], None)

    async def go(self):
        while self.readers and self.dice.random() < 0.8:
            self.readers.popitem()[0].close()

    async def read(self):
        for reader in list(self.readers):
            reader.nudge()  # so that it does not wait
            for found in await reader.next():
                assert found.first_id == self.readers[reader]
                assert found.data.count(b"\n") == found.last_id - found.first_id
                self.readers[reader] = found.last_id + 1
                self.taken += 1


@pytest.mark.parametrize("seed", range(5))
def test_no_reader_sees_a_gap_or_a_repeat(tmp_path, seed):
    async def main(scene):
        await scene.commit()
        steps = [scene.commit, scene.hear, scene.read, scene.come, scene.go, scene.hold_or_let_go]
        for step in scene.dice.choices(steps, [6, 6, 2, 2, 2, 1], k=800):
            await step()
        assert scene.taken > 100
        for reader in scene.readers:
            reader.close()
        for feed in scene.holds:
            scene.feeds.let_go(feed)
        assert (list(scene.feeds), scene.feeds.size) == ([], 0)

    with contextlib.closing(open_store({}, tmp_path)) as store:
        asyncio.run(main(Scene(store, random.Random(seed))))
