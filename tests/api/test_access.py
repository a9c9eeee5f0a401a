"""Keys, origins, routes and request ids."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

from support.replies import chat, outcome_of

HI = chat("Hi", max_tokens=2)
ORIGIN = "https://app.example"


@pytest.mark.parametrize(
    ("method", "route", "status"),
    [
        ("POST", "/v1/chat/completions", 200),
        ("POST", "/v1/completions", 200),
        ("POST", "/tokenize", 200),
        ("POST", "/detokenize", 200),
        ("GET", "/v1/models", 200),
        ("GET", "/v1/models/other", 404),
        ("GET", "/status", 200),
        ("GET", "/openapi.json", 200),
        ("POST", "/admin/faults", 400),
        ("DELETE", "/admin/faults", 200),
        ("GET", "/nowhere", 404),
    ],
)
def test_a_route_needs_one_of_the_keys(mistral, method, route, status):
    def send(authorization):
        body = HI | {"prompt": "Hi", "tokens": [5]}
        return mistral.request(method, route, {"Authorization": authorization}, json=body)

    for wrong in (None, "Bearer", "Bearer first-secre", "Bearer ü", "Basic first-secret"):
        response = send(wrong)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert send("Bearer first-secret").status_code == send("bearer second-secret").status_code == status


@pytest.mark.parametrize("route", ["/", "/health", "/health/live", "/health/ready", "/metrics", "/ping"])
def test_probes_need_no_key(mistral, route):
    assert mistral.get(route, headers={"Authorization": None}).status_code == 200


def test_version_and_ping_answer_as_in_vllm(mistral):
    no_key = {"Authorization": None}
    assert mistral.get("/version", headers=no_key).json() == {"version": version("selfright")}
    assert mistral.post("/ping", headers=no_key).status_code == 200


def test_a_listed_origin_may_call_from_a_browser(mistral):
    asking = {"Origin": ORIGIN, "Authorization": None, "Access-Control-Request-Headers": "authorization,x-a"}
    preflight = mistral.request("OPTIONS", "/v1/chat/completions", asking)
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (
        204,
        "authorization, x-a",
    )
    responses = [
        mistral.generate(HI | each, headers={"Origin": ORIGIN}) for each in ({}, {"stream": True}, {"n": 0})
    ]
    assert {each.headers["Access-Control-Allow-Origin"] for each in [preflight, *responses]} == {ORIGIN}
    assert "X-Selfright-Seed" in responses[0].headers["Access-Control-Expose-Headers"]


def test_no_other_origin_may(mistral, llama):
    for server, origin in [(mistral, ORIGIN + ".org"), (llama, ORIGIN)]:
        for method in ("OPTIONS", "GET"):
            assert (
                "Access-Control-Allow-Origin"
                not in server.request(method, "/v1/models", {"Origin": origin}).headers
            )


def test_a_model_answers_to_each_of_its_names(llama):
    models = llama.get("/v1/models").json()["data"]
    assert [(each["id"], each["max_model_len"]) for each in models] == [("boat", 16384), ("org/boat", 16384)]
    assert llama.get("/v1/models/org/boat").json() == models[1]
    assert llama.client.models.retrieve("org/boat").id == "org/boat"
    assert llama.answer(HI | {"model": "org/boat"})["model"] == "boat"


def test_a_wrong_route_or_method_is_explained(llama):
    missing, wrong = llama.post("/chat/completions", HI), llama.get("/v1/completions")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "route_not_found")
    assert (wrong.status_code, wrong.headers["Allow"]) == (405, "POST")
    assert llama.post("/admin/faults", {"kind": "abort"}).status_code == 404


def test_every_reply_has_a_request_id_of_its_own(llama):
    responses = [llama.generate(HI | fields) for fields in ({}, {"stream": True}, {"n": 0})]
    ids = [response.headers["X-Request-Id"] for response in responses]
    assert len(set(ids)) == 3
    assert responses[0].json()["id"] == f"chatcmpl-{ids[0]}"
    assert int(responses[1].headers["X-Selfright-Seed"]) < 2**53


def test_a_callers_id_is_kept_even_if_two_requests_share_it(llama):
    bodies = [chat("Hi", seed=seed, max_tokens=60) for seed in range(3)]
    with ThreadPoolExecutor() as pool:
        responses = list(
            pool.map(lambda body: llama.generate(body, headers={"X-Request-Id": "trace-1"}), bodies)
        )
    assert {response.headers["X-Request-Id"] for response in responses} == {"trace-1"}
    assert [outcome_of(each.json()) for each in responses] == [outcome_of(llama.answer(b)) for b in bodies]
