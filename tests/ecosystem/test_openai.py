"""Chat completions, through OpenAI's own client."""

import json
import os
import signal
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from harness import wait_for
from harness.stores import stored
from harness.talking import FOR_CLIENT, ODD, RICH, client_of, last_run
from supervisord_lite.supervisor.store.schema import BATCHES, RUNS, SESSIONS, STATES, TOMBSTONES

PATH = "/v1/chat/completions"


def create(node, steps, *, stream=False, headers=None, model="talk", **orders):
    return client_of(node).chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "hello"}],
        stream=stream,
        extra_body={"steps": steps, **orders},
        extra_headers=headers,
    )


def texts(chunks):
    return (text for chunk in chunks if (text := chunk.choices[0].delta.content))


@pytest.fixture(params=["streamed", "whole"])
def complete(request, node):
    def streamed(steps, **options):
        return "".join(texts(create(node, steps, stream=True, **options)))

    def whole(steps, **options):
        return create(node, steps, **options).choices[0].message.content

    return streamed if request.param == "streamed" else whole


def test_a_stream_is_whole_across_a_kill_of_the_worker(node):
    chunks = create(node, ["a", "b", {"wait": "kill"}, "c"], stream=True)
    seen = [next(chunks) for _ in range(3)]
    os.kill(int(node.wait_file("at-kill")), signal.SIGKILL)
    node.touch("kill")
    seen += chunks
    assert list(texts(seen)) == ["a", "b", "c"]
    assert seen[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in seen] == [None] * 4 + ["stop"]
    for chunk in seen:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())


def test_a_whole_answer_comes_across_a_kill_of_the_worker(node):
    completion = create(node, ["a", {"crash": 1}, "b"])
    openai.types.chat.ChatCompletion.model_validate(completion.to_dict())
    assert (completion.model, completion.choices[0].message.content) == ("talk", "ab")


def test_any_text_arrives_unchanged(complete):
    assert complete(ODD) == "".join(ODD)


def test_other_values_are_shown_as_json_and_other_events_are_not(complete):
    steps = ["a", [1, "x"], {"event": "progress", "data": "half"}, 2]
    assert complete(steps, result="unsaid") == 'a[1,"x"]2'


def test_a_handler_that_yields_nothing_answers_with_its_result(complete):
    assert complete([], result="just this") == "just this"
    assert complete([]) == ""


def test_a_failure_is_raised_and_is_not_sent_again(node, complete):
    own = {"X-Session-Id": f"fails-{complete.__name__}"}
    with pytest.raises(openai.APIError) as raised:
        complete(["a", {"raise": "broken"}], headers=own)
    assert raised.value.code == "max_restarts"
    assert "Traceback" not in str(raised.value.body)
    assert node.get(f"talk/{own['X-Session-Id']}")["handled"] == 1
    with pytest.raises(openai.APIError, match="no thanks"):
        complete([{"fail": "no thanks"}])


def test_a_rewind_ends_a_stream_with_an_error_and_cancels_its_run(node):
    steps = [{"attempt": 1}, {"crash": 1}, {"wait": "never"}]
    with pytest.raises(openai.APIError) as raised:
        list(create(node, steps, stream=True, rewind=True, headers={"X-Session-Id": "rewound"}))
    assert raised.value.code == "rewound"
    assert wait_for(lambda: last_run(node, "rewound")["status"] == "cancelled")


def test_a_rewind_does_no_harm_to_an_answer_that_was_not_sent_yet(node):
    completion = create(node, [{"attempt": 1}, {"crash": 1}, "!"], rewind=True)
    assert completion.choices[0].message.content == "attempt 2!"


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_cancels_the_run(node, stream):
    name = f"hang-up-{stream}"
    body = json.dumps({"model": "talk", "stream": stream, "steps": [{"wait": name}]})
    headers = {"Authorization": "Bearer test-token", "X-Session-Id": name}
    with closing(HTTPConnection(node.settings["listen"])) as connection:
        connection.request("POST", PATH, body, headers)
        node.wait_file(f"at-{name}")
    assert wait_for(lambda: last_run(node, name)["status"] == "cancelled")


def test_state_is_kept_only_in_a_session_that_the_caller_names(complete):
    assert [complete([{"count": 1}]) for _ in range(3)] == ["1", "1", "1"]
    own = {"X-Session-Id": complete.__name__}
    assert [complete([{"count": 1}], headers=own) for _ in range(3)] == ["1", "2", "3"]


def test_an_idempotency_key_never_gives_one_caller_anothers_answer(complete):
    key = {"Idempotency-Key": "same"}
    assert [complete([text], headers=key) for text in "ab"] == ["a", "b"]


def test_each_request_has_a_session_that_no_other_ever_has(make_node, either_store, tmp_path):
    """Not even on nodes that have the same name and state folder, as containers do."""
    settings = either_store | {"node": "same", "state_dir": str(tmp_path / "state")}
    config = '[worker.talk]\nhandler = "app:whose"'
    handler = """
        def whose(ctx, request):
            found, ctx.state["secret"] = dict(ctx.state), ctx.run
            return f"{ctx.session} {found}"
    """
    answers = []
    for _ in range(2):
        node = make_node(config, settings=settings, files={"app.py": handler}).start()
        answers += [create(node, []).choices[0].message.content.split() for _ in range(5)]
        node.stop()
    assert {state for _, state in answers} == {"{}"}
    assert len({name for name, _ in answers}) == 10
    name = answers[-1][0]
    assert name.startswith("openai-")
    assert node.start().post(f"talk/{name}").json()["error"]["reason"] == "job_session"


def test_a_requests_session_goes_with_its_events_or_with_its_dead_letter(own_node, either_store):
    node = own_node('keep_events = "100ms"\nkeep_failed = "1h"', **either_store)
    for _ in range(5):
        create(node, [{"count": 1}])
    with pytest.raises(openai.UnprocessableEntityError):
        create(node, [{"fail": "no"}])
    wait_for(lambda: len(stored(node, SESSIONS)) == 1 and not stored(node, BATCHES))
    assert [len(stored(node, table)) for table in (RUNS, STATES)] == [1, 0]
    node.cli("dead-letters", "purge").check_returncode()
    wait_for(lambda: not stored(node, SESSIONS))
    assert stored(node, RUNS) == stored(node, TOMBSTONES) == []


def test_the_models_are_the_workers(node):
    models = client_of(node).models
    assert [model.id for model in models.list()] == ["talk"]
    assert models.retrieve("talk").id == "talk"
    with pytest.raises(openai.NotFoundError):
        models.retrieve("nobody")


def test_refusals_have_openais_shape(node):
    with pytest.raises(openai.AuthenticationError) as raised:
        client_of(node, "wrong").models.list()
    assert raised.value.code == "invalid_api_key"
    with pytest.raises(openai.AuthenticationError):
        client_of(node, "wrong").chat.completions.create(model="talk", messages=[])
    with pytest.raises(openai.NotFoundError) as raised:
        create(node, [], model="nobody")
    assert raised.value.code == "model_not_found"


@pytest.mark.parametrize("body", ["", "{", "[]", '{"model": 1}', '{"model": "talk", "stream": 1}'])
def test_a_malformed_request_is_400(node, body):
    response = node.http.post(PATH, content=body)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("stream", [True, False])
def test_the_vocabulary_has_its_places_and_only_the_clients_calls_show(node, stream):
    completions = client_of(node).chat.completions
    request = {"model": "talk", "messages": [], "extra_body": {"steps": RICH + FOR_CLIENT}}
    if stream:
        with completions.stream(**request, stream_options={"include_usage": True}) as chunks:
            completion = chunks.get_final_completion()
    else:
        completion = completions.create(**request)
        openai.types.chat.ChatCompletion.model_validate(completion.to_dict())
    [choice] = completion.choices
    said = choice.message
    assert (said.content, said.reasoning_content) == ("One moment. Found it.", "Let me look.")
    assert [(one.id, one.function.name, one.function.arguments) for one in said.tool_calls] == [
        ("c2", "locate", '{"exact":true}'),
        ("c3", "ring", "{}"),
    ]
    assert [one.url_citation.title for one in said.annotations] == ["A", ""]
    assert choice.finish_reason == "tool_calls"
    assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (30, 35)


@pytest.mark.parametrize(
    "fields", [{"n": 2}, {"logprobs": True}, {"modalities": ["audio"]}, {"stream_options": 1}]
)
def test_a_field_that_cannot_be_honoured_is_named(node, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        create(node, [], **fields)
    assert [raised.value.param] == list(fields)


@pytest.mark.parametrize("session", [{}, {"X-Session-Id": "patient"}])
def test_a_request_that_timed_out_finds_its_run_again_by_its_key(node, complete, session):
    gate = f"slow-{complete.__name__}-{len(session)}"
    steps, headers = [{"note": f"{gate}.txt"}, {"wait": gate}, "a"], {"Idempotency-Key": gate}
    body = {"model": "talk", "messages": [], "steps": steps, "stream": "stream" in gate}
    with closing(HTTPConnection(node.settings["listen"])) as connection:
        token = {"Authorization": "Bearer test-token"}
        connection.request("POST", PATH, json.dumps(body), headers | session | token)
        node.wait_file(f"at-{gate}")
    node.touch(gate)
    assert '"content":"a"' in node.http.post(PATH, json=body, headers=headers | session).text
    assert len(node.lines(f"{gate}.txt")) == 1


@pytest.mark.parametrize("last", [{"wait": "never"}, {"signal": "never"}])
def test_a_run_whose_node_was_killed_is_given_up(own_node, either_store, last):
    node = own_node(**either_store, lease="1s")
    steps = [{"step": "first", "does": ["a"]}, {"note": "passes"}, last]
    with create(node, steps, stream=True, headers={"X-Session-Id": "s"}):
        node.wait_file("passes")
        wait_for(
            lambda: last_run(node, "s")["status"] == ("running" if "wait" in last else "parked")
        )
        node.kill()
    node.start()
    wait_for(lambda: last_run(node, "s")["status"] == "cancelled")
    assert len(node.lines("passes")) == 1


def test_a_worker_can_be_kept_out_of_the_chat_formats(own_node):
    node = own_node('[worker.private]\nhandler = "talkers:talk"\nchat = false')
    assert [model.id for model in client_of(node).models.list()] == ["talk"]
    run = node.post("private/s?wait=1", {"model": "private"}).json()["run"]
    for response in (
        node.http.post(PATH, json={"model": "private"}),
        node.http.post("/v1/responses", json={"model": "private"}),
        node.http.get(f"/v1/responses/resp_{run}"),
        node.http.post("/ai-sdk/private", json={"id": "s"}),
        node.http.get("/ai-sdk/private/s/messages"),
    ):
        assert response.status_code == 404


def test_a_sessions_name_comes_back_as_it_was_sent(node):
    headers = {"X-Session-Id": "ann+1@example.com"}
    answer = node.http.post(PATH, json={"model": "talk", "steps": ["a"]}, headers=headers)
    assert answer.headers["x-session-id"] == headers["X-Session-Id"]


def test_a_misspelt_parameter_is_refused(node):
    answer = node.http.post(f"{PATH}?timout=5s", json={"model": "talk", "steps": ["a"]})
    assert answer.status_code == 400
    assert "'timeout'" in answer.json()["error"]["message"]
