"""The three ways to send a message and read its run.

Each returns when all has arrived. It gives the events' data, which it may parse only on demand.
"""

import json

import client


def through_http(node, session, message):
    return client.run(client.fetch(node.port, f"/sessions/{session}", message)).values()


def through_python(node, session, message):
    return [event.data for event in node.client.session(*session.split("/")).stream(message)]


def through_command_line(node, session, message):
    answer = node.cli("send", *session.split("/"), json.dumps(message), timeout=None)
    answer.check_returncode()
    return (json.loads(line.split(" ", 2)[2]) for line in answer.stdout.splitlines())


INTERFACES = {"HTTP": through_http, "Python": through_python, "command line": through_command_line}
