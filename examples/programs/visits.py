"""Counts each session's visits in Redis."""

import socket


class Visits:
    def __init__(self, port):
        self.redis = socket.create_connection(("127.0.0.1", int(port))).makefile("rwb")

    def __call__(self, ctx, message):
        key = ctx.session.encode()
        self.redis.write(b"*2\r\n$4\r\nINCR\r\n$%d\r\n%b\r\n" % (len(key), key))
        self.redis.flush()
        return int(self.redis.readline().removeprefix(b":"))
