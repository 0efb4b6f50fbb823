import os
import signal
import socket
import subprocess
import sys

import pytest

from orthostream import Client
from orthostream_server.demo.run import play
from orthostream_server.demo.stories import CHECKOUT, COUPONS, Simulation
from tests.processes import free_port


def played(server, story, seconds):
    """The story's result after this long, and its effects beside their truths."""
    simulation = Simulation(story)
    with Client(server.url) as client:
        if story.source:
            client.create_source(story.spec["source"], story.source)
        client.create(story.name, story.spec)
        for _ in range(seconds):
            play(client, simulation, story.rate)
        result = client.estimate(story.name, wait=120)
    assert result.status == "ready"
    effects = {(effect.outcome, effect.arm): effect for effect in result.effects}
    return result, [(effects[key], truth) for key, truth in story.truths.items()]


def test_the_ramping_test_ships_its_best_arm_within_a_minute(server):
    result, effects = played(server, CHECKOUT, seconds=40)
    assert (result.verdict.decision, result.verdict.arm) == ("ship", "one-page")
    assert all(effect.cs[0] < truth < effect.cs[1] for effect, truth in effects)


def test_the_naive_difference_gets_the_coupons_sign_wrong(server):
    _, [(effect, truth)] = played(server, COUPONS, seconds=20)
    assert effect.unadjusted < 0 < effect.cs[0] < truth < effect.cs[1]


def test_the_demo_feeds_its_own_server_and_ctrl_c_leaves_nothing(tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "orthostream_server.cli", "demo", "--port", str(port)]
    environment = os.environ | {"TMPDIR": str(tmp_path), "ORTHOSTREAM_API_KEY": "meant-for-another-server"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as demo:
        try:
            assert any(f"Dashboard: http://127.0.0.1:{port}" in line for line in demo.stdout)
            assert Client(f"http://127.0.0.1:{port}").estimate(COUPONS.name, wait=1).n > 0
        finally:
            demo.send_signal(signal.SIGINT)
            demo.communicate()
    assert demo.returncode == 0
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
