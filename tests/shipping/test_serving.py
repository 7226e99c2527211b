"""The server, through its routes and as a process of its own."""

import base64
import hashlib
import logging
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from slp_lightning import Predictor
from slp_lightning.runtime import Model
from slp_lightning.runtime.options import ServeOptions
from slp_lightning.runtime.server import batching, create_app
from tests.runs.support import refusal

STORED = Path(__file__).parents[1] / "compatibility" / "format_1"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def client(shipped):
    return TestClient(create_app(Model(shipped("auto")[1]), ServeOptions(max_request_mb=1)))


def stored_client(kind):
    return TestClient(create_app(Predictor.load(STORED / kind / "best.ckpt")))


def predictions(client, **query):
    response = client.post("/predict", json=query)
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def problem(client, **query):
    response = client.post("/predict", json=query)
    assert response.status_code == 422
    return response.json()["detail"]


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        " ".join([one.name, *one.labels.values()]): one.value for family in families for one in family.samples
    }


def wait_until(condition):
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def gated(model):
    """It notes each batch in `batches`, and holds one with the word "hold" until `gate` is set."""
    decisions, model.gate, model.batches = model.decisions, threading.Event(), []

    def noting(inputs, *args):
        model.batches.append(inputs)
        assert not any("hold" in text for text in inputs) or model.gate.wait(120)
        return decisions(inputs, *args)

    model.decisions = noting
    return model


@contextmanager
def serving(model, **options):
    """A client of a server in a thread, with that `server` and a `pool` of threads to ask from."""
    app = create_app(model, ServeOptions(**options), "0123abcd")
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(33) as pool:
        pool.submit(server.run, [listener])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                client.server, client.pool, client.scheduler = server, pool, app.state.scheduler
                yield client
        finally:
            server.should_exit = True


def test_one_row_or_many_get_the_predictors_records(shipped, client):
    checkpoint, _, texts = shipped("auto")
    expected = Predictor.load(checkpoint).predict(texts)
    for record, wanted in zip(predictions(client, inputs=texts), expected, strict=True):
        assert record.pop("blank", False) <= (not wanted.labels)
        assert record == {"labels": wanted.labels, "scores": pytest.approx(wanted.scores, abs=1e-4)}
    (record,) = predictions(client, input=texts[0], top_k=2, min_probability=0.001)
    ranked = sorted(expected[0].scores, key=expected[0].scores.get, reverse=True)
    assert list(record["scores"]) == ranked[:2]
    assert record["labels"] == [name for name in ranked if expected[0].scores[name] >= 0.001]
    assert predictions(client, inputs=[]) == []
    records = predictions(client, inputs=["", "qqqq", texts[0]])
    assert [(one.get("blank"), bool(one["labels"])) for one in records] == [(True, False)] * 2 + [
        (None, True)
    ]


def test_a_checkpoint_and_a_folder_explain(shipped, client):
    checkpoint, folder, texts = shipped("auto")
    assert predictions(client, inputs=texts[:3], explain=True) == Model(folder).explain(texts[:3])
    client = TestClient(create_app(Predictor.load(checkpoint)))
    records = predictions(client, inputs=texts[:3], explain=True)
    assert records == Predictor.load(checkpoint).explain(texts[:3])
    assert any(record["explanations"] for record in records)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "Send a JSON object"),
        ("{}", 'one "input" or a list'),
        ('{"input": "a", "inputs": ["a"]}', 'one "input" or a list'),
        ('{"inputs": "a"}', "inputs: Input should be a valid list"),
        ('{"inputs": ["a", 3]}', "inputs.1: Input should be a valid string"),
        ('{"input": "a", "topk": 1}', "topk"),
        ('{"input": "a", "top_k": 0}', "top_k"),
        ('{"input": "a", "min_probability": NaN}', "min_probability"),
        ('{"input": "a\\ud800"}', "surrogate"),
        ('{"input": "café"}'.encode("cp1252"), "not UTF-8, at byte 15"),
        pytest.param('{"input": ' + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"inputs": [' + '"a",' * 1000 + '"a"]}', "at most 1000", id="many"),
    ],
)
def test_a_bad_request_gets_its_cause(client, body, cause):
    response = client.post("/predict", content=body, headers=JSON)
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_a_large_request_is_refused_also_when_it_does_not_say_its_size(client):
    pieces = [b'{"input": "', b"a" * 1_000_000, b'"}']
    for content in (b"".join(pieces), iter(pieces)):
        assert client.post("/predict", content=content, headers=JSON).status_code == 413


def test_the_key_guards_the_model_and_not_its_health(shipped):
    client = TestClient(create_app(Model(shipped("auto")[1]), ServeOptions(api_key="sesame")))
    for key, status in ((None, 401), ("barley", 401), ("sesame", 200)):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        assert {client.get(path, headers=headers).status_code for path in ("/model", "/metrics")} == {status}
        assert client.post("/predict", json={"input": "a"}, headers=headers).status_code == status
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/openapi.json").json()["paths"].keys() == {"/predict", "/model", "/metrics", "/health"}


def write_image(path="image.png"):
    from PIL import Image

    Image.radial_gradient("L").save(path)
    return Path(path).absolute()


def test_an_image_is_its_content_and_never_a_path():
    client, path = stored_client("image"), write_image()
    encoded = base64.encodebytes(path.read_bytes()).decode()
    expected = Predictor.load(STORED / "image/best.ckpt").predict([path] * 2)
    assert predictions(client, inputs=[encoded, f"data:image/png;base64,{encoded}"]) == expected
    for name in (str(path), path.as_uri()):
        assert "opens no path" in problem(client, input=name)
    # This name is also valid base64.
    path.rename("face")
    assert "Input 2 is not a readable image" in problem(client, inputs=[encoded, "face"])


def test_a_table_row_is_matched_by_the_columns_that_the_server_lists():
    client = stored_client("table")
    columns = client.get("/model").json()["columns"]
    row = {name: categories[0] if categories else 70 for name, categories in columns.items()}
    assert predictions(client, input=row) == Predictor.load(STORED / "table/best.ckpt").predict([row])
    number = next(name for name, categories in columns.items() if not categories)
    assert "lacks columns" in problem(client, input={number: 1})
    assert "'many' is not a number" in problem(client, input=row | {number: "many"})
    assert "too large" in problem(client, input=row | {number: 10**400})


def test_a_server_that_cannot_start_says_why(shipped, capsys, monkeypatch):
    monkeypatch.setenv("SLP_MAX_IMAGE_PIXELS", "1000000")
    command = ["serve", "--ckpt_path", shipped("auto")[1]]
    assert "API key is empty" in refusal(capsys, *command, "--api_key", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --host or --port" in refusal(capsys, *command, "--port", taken.getsockname()[1])


def test_the_description_of_the_api_has_every_schema_that_it_names(client):
    response = client.get("/openapi.json")
    named, schemas = re.findall(r'"#/components/schemas/(.*?)"', response.text), response.json()["components"]
    assert len(named) > 4 and set(named) == schemas["schemas"].keys()


def test_a_form_of_another_site_is_refused(client):
    response = client.post("/predict", content='{"input": "a"}', headers={"Content-Type": "text/plain"})
    assert response.status_code == 422 and "application/json" in response.json()["detail"]


@pytest.mark.parametrize("name", ["auto", "text_fast", "many_labels"])
def test_waiting_requests_are_one_batch_and_each_gets_the_answer_that_it_gets_alone(shipped, name):
    _, folder, texts = shipped(name)
    queries = [{"input": text, "top_k": 1 + at, "explain": at < 2} for at, text in enumerate(texts[-30:])]
    queries[5]["min_probability"] = 0.01
    with serving(model := gated(Model(folder))) as client:
        alone = [predictions(client, **query) for query in queries]
        client.pool.submit(predictions, client, input="hold")
        wait_until(lambda: ["hold"] in model.batches)
        together = [client.pool.submit(predictions, client, **query) for query in queries]
        wait_until(lambda: client.scheduler.small.queue.qsize() == 30)
        model.gate.set()
        assert [one.result() for one in together] == alone
    assert sorted(map(len, model.batches[-2:])) == [1, 29]


def test_a_bad_request_does_not_fail_the_batch_that_it_joins(shipped):
    with serving(model := gated(Model(shipped("auto")[1]))) as client:
        answers = []
        for text in ("hold", "a", "\\ud800", "b"):
            body = f'{{"input": "{text}"}}'
            answers.append(client.pool.submit(client.post, "/predict", content=body, headers=JSON))
            wait_until(lambda: model.batches)
        wait_until(lambda: client.scheduler.small.queue.qsize() == 3)
        model.gate.set()
        assert [one.result().status_code for one in answers] == [200, 200, 422, 200]


def test_a_large_request_delays_no_small_one_and_a_full_queue_refuses_at_once(shipped, monkeypatch):
    with serving(model := gated(Model(shipped("auto")[1])), max_queue=1) as client:
        first = client.pool.submit(predictions, client, inputs=["hold"] * 100)
        wait_until(lambda: model.batches)
        second = client.pool.submit(predictions, client, input="long " * 5000)
        wait_until(client.scheduler.large.queue.qsize)
        refused = client.post("/predict", json={"inputs": ["a"] * 33})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert len(predictions(client, input="small")) == 1 and client.get("/health").status_code == 200
        monkeypatch.setattr(batching, "_STALLED_SECONDS", 0)
        assert client.get("/health").status_code == 503
        model.gate.set()
        assert (len(first.result()), len(second.result())) == (100, 1)
    # The two large ones took turns.
    assert list(map(len, model.batches)) == [32, 1, 1, 32, 32, 4]


def test_the_work_ends_when_the_client_has_left(shipped):
    with serving(model := gated(Model(shipped("auto")[1]))) as client:
        with pytest.raises(httpx.ReadTimeout):
            client.post("/predict", json={"inputs": ["hold"] * 1000}, timeout=httpx.Timeout(120, read=0.5))
        wait_until(lambda: "slp_requests_total /predict 499" in metrics(client))
        model.gate.set()
        predictions(client, inputs=["next"] * 33)
    assert sum("hold" in batch for batch in model.batches) <= 1


def test_a_request_that_outlasts_the_time_to_stop_gets_503(shipped):
    with serving(model := gated(Model(shipped("auto")[1]))) as client:
        running = client.pool.submit(client.post, "/predict", json={"input": "hold"})
        wait_until(lambda: model.batches)
        client.server.should_exit = True
        assert running.result().status_code == 503
        model.gate.set()


def test_the_metrics_and_the_log_count_requests_and_hold_no_text(shipped, caplog):
    checkpoint, folder, texts = shipped("auto")
    client, trained = TestClient(create_app(Model(folder), model_id="abc")), Predictor.load(checkpoint).model
    with caplog.at_level(logging.INFO, "slp_requests"):
        records = predictions(client, inputs=[*texts[:20], "", "secret" * 3])
        client.post("/predict", json={"secret": 1})
        client.get("/secret?secret")
    lines = [re.sub(r" ms=\S+", "", one.getMessage()) for one in caplog.records if one.name == "slp_requests"]
    assert lines == [
        "method=POST route=/predict status=200 inputs=22 model_id=abc",
        "method=POST route=/predict status=422 inputs=0 model_id=abc",
        "method=GET route=other status=404 inputs=0 model_id=abc",
    ]
    found = metrics(client)
    rates = np.mean([[name in one["labels"] for name in trained.label_names] for one in records], axis=0)
    in_training = np.array(trained.label_counts) / trained.num_rows
    expected = {
        "slp_requests_total /predict 200": 1,
        "slp_request_seconds_count /predict": 2,
        "slp_errors_total": 2,
        "slp_rows_total": 22,
        "slp_blank_rows_total": 2,
        "slp_unlabelled_rows_total": sum(not one["labels"] for one in records),
        "slp_label_drift": np.abs(rates - in_training).sum() / (rates + in_training).sum(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert not [name for name in found if {"secret", *trained.label_names} & set(name.split())]
    predictions(client, inputs=texts[:1] * 500)
    assert metrics(client)["slp_label_drift"] > found["slp_label_drift"] + 0.2


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_exported_folders_own_server_from_its_start_to_sigterm(shipped, workers):
    _, folder, texts = shipped("auto")
    files = (folder / "runtime.json").read_bytes() + (folder / "runtime.npz").read_bytes()
    command = [sys.executable, "-E", "-B", "-m", "slp_runtime", "serve", "--port=0", f"--workers={workers}"]
    command += ["--allowed_hosts", "proxy.example"]
    with (
        Path("log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True) as process,
        ThreadPoolExecutor(32) as pool,
    ):
        try:
            url = process.stdout.readline().removeprefix("Serving on ").strip()
            client = httpx.Client(base_url=url, timeout=120, trust_env=False)
            for host, status in (("localhost:80", 200), ("proxy.example", 200), ("rebound.example", 400)):
                assert client.get("/model", headers={"Host": host}).status_code == status
            serial = [client.post("/predict", json={"input": text}).json() for text in texts]
            assert (
                list(pool.map(lambda text: client.post("/predict", json={"input": text}).json(), texts))
                == serial
            )
            model_ids = {serial[0]["model_id"], client.get("/model").json()["model_id"]}
            assert model_ids == {hashlib.sha256(files).hexdigest()[:12]}
            assert metrics(client)["slp_rows_total"] == 2 * len(texts)
            running = pool.submit(predictions, client, inputs=texts[:1] * 1000, top_k=1)
            wait_until(lambda: metrics(client)["slp_rows_total"] > 2 * len(texts))
            process.terminate()
            assert len(running.result()) == 1000
            process.wait(120)
        finally:
            process.terminate()
    assert Path("log").read_text().count("route=/predict status=200") == 2 * len(texts) + 1
