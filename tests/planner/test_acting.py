"""The planner as a process, on real workers."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import autoscaling
from tests.support.cluster import MODEL
from tests.support.engines import random_tokens
from tests.support.processes import free_ports, wait_for
from tests.support.servers import Inbox
from tests.support.serving import BATON, serving

pytestmark = pytest.mark.slow

QUICK = {"ttft_target": 1, "load_window": 1, "scale_down_cooldown": 0.5}


def test_serve_grows_under_load_and_drains_afterwards(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, "--served-model-name", MODEL, *autoscaling.FLAGS) as server:
        autoscaling.check_it_scales(server)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


def test_a_webhook_is_told_until_it_agrees_and_the_metric_follows(new_cluster):
    cluster, (port,) = new_cluster.with_workers("prefill", "decode"), free_ports(1)
    with Inbox() as hook:
        hook.status = 500
        options = {"webhook": f"{hook.url}/hush", "webhook_key": "key", "health_port": port, "decode_deployment": "d"}
        planner = cluster.start("planner", min_decode=3, **options, **QUICK)
        planner.wait_for_log("the webhook answered with status 500")
        line = 'baton_planner_wanted_replicas{deployment="d",model="tiny",pool="decode"} '
        assert f"{line}1.0" in httpx.get(f"http://127.0.0.1:{port}/metrics").text
        hook.status = 204
        wait_for(lambda: f"{line}3.0" in httpx.get(f"http://127.0.0.1:{port}/metrics").text, "the wanted size")

        cluster.workers[0].signal(signal.SIGSTOP)
        planner.wait_for_log(f"holding still: there are no fresh figures from worker {cluster.workers[0].id}")
        cluster.workers[0].signal(signal.SIGCONT)
        planner.wait_for_log(r"no fresh figures[\s\S]*the figures are fresh")
    (letter,) = [letter for letter in hook.letters if letter.status == 204]
    assert json.loads(letter.body).items() >= {"model": MODEL, "pool": "decode", "replicas": 3}.items()
    assert letter.headers["authorization"] == "Bearer key"
    assert "hush" not in planner.log

    cluster.workers[1].signal(signal.SIGTERM)
    assert cluster.workers[1].wait() == 0  # the planner's session does not hold up a drain


def test_a_dry_run_only_says_what_it_would_do(new_cluster):
    cluster = new_cluster.with_workers("prefill", "prefill", "decode")
    with Inbox() as hook:
        planner = cluster.start("planner", min_decode=3, dry_run=True, webhook=hook.url, **QUICK)
        planner.wait_for_log(r"would flip worker \w+ to decode")
        planner.wait_for_log("would scale the decode pool from 1 to")
        planner.signal(signal.SIGTERM)
        assert planner.wait() == 0
    assert not hook.letters
    assert cluster.total("flips") == 0


def test_it_flips_an_idle_worker_to_the_role_that_is_short(new_cluster, whole):
    cluster = new_cluster.with_workers("prefill", "prefill", "decode", max_num_seqs=2)
    planner = cluster.start("planner", max_workers=3, **QUICK | {"scale_down_cooldown": 600, "ttft_target": 60})
    (cluster.folder / "brake").touch()
    prompts = [random_tokens(20, number) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(cluster.answer, prompt, max_tokens=1500) for prompt in prompts]
        flipped = planner.wait_for_log(r"flip worker (\w+) to decode: \d+ tokens/s are wanted")[1]
        wait_for(lambda: any(w["id"] == flipped and w["tokens_generated"] > 10 for w in cluster.listing()), "streams")
        (cluster.folder / "brake").unlink()
    assert [answer.result() for answer in answers] == [whole.answer(prompt, max_tokens=1500) for prompt in prompts]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["planner"], "give --ttft-target"),
        (["planner", "--ttft-target", "1", "--kubernetes", "decode"], "give --decode-deployment"),
        (["planner", "--ttft-target", "1", "--webhook", "host/path"], "--webhook is not like"),
        (["serve", "m", "--autoscale"], "give --ttft-target"),
        (["serve", "m", "--max-workers", "4"], "without --autoscale"),
    ],
)
def test_bad_settings_get_one_line(arguments, message):
    result = subprocess.run([BATON, *arguments], capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, message in line) == (1, True)
