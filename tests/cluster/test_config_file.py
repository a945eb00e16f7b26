"""The config file that is shipped, through Ray's own command and proxy."""

import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import yaml

from benchmarks.nodes import two_nodes
from tests.support.server import ENDLESS, PATIENCE, Server, events, until

KEY = {"Authorization": "Bearer secret"}


def test_it_serves_with_a_key_scales_up_and_moves_a_stream(tiny, tmp_path):
    config = yaml.safe_load((Path(__file__).parents[2] / "deploy/serve.yaml").read_text())
    with socket.create_server(("127.0.0.1", 0)) as free:
        config["http_options"]["port"] = port = free.getsockname()[1]
    [application] = config["applications"]
    application["args"]["model"] = str(tiny)
    application["runtime_env"] = {"env_vars": {"FOREBAY_API_KEY": "secret"}}
    eager = {"target_ongoing_requests": 1, "upscale_delay_s": 0, "look_back_period_s": 2, "metrics_interval_s": 0.5}
    application["deployments"][0]["autoscaling_config"] |= eager | {"max_replicas": 2}
    (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config | {"proxy_location": "HeadOnly"}))

    def healthy():
        assert command.process.poll() is None, command.log
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    with ExitStack() as stack:
        nodes = stack.enter_context(two_nodes())
        run = [Path(sys.executable).with_name("serve"), "run", "--address", nodes.address]
        command = stack.enter_context(Server(path, command=run, **nodes.environment))
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False))
        until(healthy)
        assert http.get("/v1/models").status_code == 401
        [first] = nodes.replicas()
        body = ENDLESS | {"stream": True, "seed": 1, "max_tokens": 3000}
        with ExitStack() as load:
            for _ in range(3):
                load.enter_context(http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}, headers=KEY))
            moved = stack.enter_context(http.stream("POST", "/v1/completions", json=body, headers=KEY))
            first.suspend()
            until(lambda: len(nodes.replicas()) == 2)
        first.kill()
        assert len([event["choices"] for event in events(moved.iter_lines())]) == 3000
        until(lambda: 'replica="' in (text := http.get("/metrics", headers=KEY).text) and idle(text))
        command.forget_log()


def idle(metrics):
    return all(line.endswith(" 0.0") for line in metrics.splitlines() if line.startswith("vllm:num_requests_running"))
