import json

from click.testing import CliRunner
from confluent_kafka import Producer

from orthostream_server.cli import main
from tests.sources.samples import buyers, start_test, total_revenue
from tests.sources.scenario import closed, ok


def run(server, *arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--url", server.url], catch_exceptions=False)


def test_consume_takes_each_offset_once_and_counts_what_is_not_json(server, name):
    source, _ = start_test(server, name, lookback=0)
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})  # a cluster of its own, on loopback
    (broker,) = producer.list_topics(timeout=30).brokers.values()
    command = ["consume", "--source", name, "--brokers", f"{broker.host}:{broker.port}", "--until-end"]
    for events in (buyers(0, 100), buyers(100, 200), []):
        for event in events:
            producer.produce("clicks", json.dumps(event), event["userId"])
        producer.produce("clicks", b"\x00not JSON")
        producer.produce("clicks", None)
        producer.flush()
        assert f"Sent {len(events) + 1} events" in run(server, *command, "--topic", "clicks").output
    assert total_revenue(closed(server, name)) == sum(range(200))
    assert ok(server.http.get(source))["unusable"]["no_id"]["count"] == 3
    assert "did you mean 'clicks'" in run(server, *command, "--topic", "click").output
    stale = {"spans": json.dumps([["kafka:clicks:0", 0, 1]])}
    ok(server.http.post(f"{source}/events", json=buyers(0, 1), params=stale), 409)


def test_send_adds_only_what_a_file_has_gained(server, name, tmp_path):
    start_test(server, name, lookback=0)
    path = tmp_path / "events.ndjson"
    for users, sent in ((100, 200), (100, 0), (150, 100)):
        path.write_text("\n".join(map(json.dumps, buyers(0, users))))
        assert f"Sent {sent} events" in run(server, "send", path, "--source", name).output
    assert total_revenue(closed(server, name)) == sum(range(150))
    assert f"--source {name}" in run(server, "send", path, "--stream", name).output


def test_a_file_is_known_whether_it_was_sent_or_posted(server, name, tmp_path):
    source, _ = start_test(server, name, lookback=0)
    path = tmp_path / "events.ndjson"

    def posted(users):
        path.write_text("\n".join(map(json.dumps, buyers(0, users))))
        return ok(server.http.post(f"{source}/files", content=path.read_bytes()))

    assert [posted(users)["accepted"] for users in (100, 100)] == [200, 0]
    assert "Sent 0 events" in run(server, "send", path, "--source", name).output
    ok(server.http.delete(f"{source}/batches/{posted(120)['batch']}"), 202)
    assert posted(150)["accepted"] == 100
    assert total_revenue(closed(server, name)) == sum(range(150))


def test_a_send_that_was_taken_back_can_be_made_again(server, name, tmp_path):
    start_test(server, name, lookback=0)
    path = tmp_path / "events.ndjson"
    for users, sent in ((100, 200), (150, 100)):
        path.write_text("\n".join(map(json.dumps, buyers(0, users))))
        ok(server.http.delete(run(server, "send", path, "--source", name).output.split()[-1]))
        assert f"Sent {sent} events" in run(server, "send", path, "--source", name).output
    assert total_revenue(closed(server, name)) == sum(range(150))


def test_so_can_one_that_later_sends_have_followed(server, name, tmp_path):
    start_test(server, name, lookback=0)
    path, undo = tmp_path / "events.ndjson", []
    for users in (50, 80, 100):
        path.write_text("\n".join(map(json.dumps, buyers(0, users))))
        undo.append(run(server, "send", path, "--source", name).output.split()[-1])
    for taken_back, sent in (([0], 100), ([1, 2], 100), ([-1], 100), ([], 0)):
        for number in taken_back:
            ok(server.http.delete(undo[number]))
        output = run(server, "send", path, "--source", name).output
        assert f"Sent {sent} events" in output
        undo.append(output.split()[-1])
    assert total_revenue(closed(server, name)) == sum(range(100))
