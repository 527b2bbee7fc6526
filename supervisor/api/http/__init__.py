"""How the client's requests reach a node.

    link.py          builds a request, and retries it until it is answered
    connections.py   decides which request has a connection, and when
    direct.py        one connection straight to the node, over TCP, TLS or a Unix socket
    httpx.py         one connection through a proxy, or through the caller's own transport

`connection.py` says what the last two have in common. httpx alone would do, but it spends more CPU
on a small call than the node does, and importing it slows the command line's start.
"""
