"""Visits to the main model and the ensembles in every protocol, bad input, bursts and reloads."""

import asyncio
import json
from contextlib import suppress
from typing import Any

import jsonschema
import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks import schemas
from benchmarks.memory.loads import DETAILS, LENGTH
from benchmarks.soak.client import Fault, Refused, Rejected, SoakClient, check, error_for, grpc_errors
from benchmarks.soak.files import ADAPTERS, ENSEMBLES, MAIN, MEMBERS, PREFIXES, SPARE, Files
from benchmarks.soak.visitor import Body, Json, Visit, Visitor, may_be_absent

ODD_VALUES = None, -1, 0, 2**63, 1e308, "", "\ud800", "a\0b", "🌊" * 3000, True, [], [[]], [None], {}, {"": {}}
TOOL = {"name": "gate", "parameters": {"type": "object", "properties": {"open": {"type": "boolean"}}}}


class Visits(Visitor):
    def __init__(self, files: Files, other_bodies: list[Body]) -> None:
        """`other_bodies` are spoiled and broken off along with this class's own."""
        super().__init__()
        self._files = files
        self._bodies = [self._chat, self._completion, self._response, self._tool_call, self._infer, self._generate]
        self._bodies += other_bodies
        self.requests: list[Visit] = [
            *(self.chat, self.completion, self.response, self.constraint, self.tool_call, self.same_text),
            *(self.adapter, self.soft_prompt, self.tgis, self.kserve_http, self.kserve_grpc, self.kserve_text),
            *(self.monitoring, self.bad_json, self.bad_grpc, self.half_a_request),
        ]

    async def chat(self, client: SoakClient) -> None:
        await self._post(client, *self._chat())

    async def completion(self, client: SoakClient) -> None:
        await self._post(client, *self._completion())

    async def response(self, client: SoakClient) -> None:
        await self._post(client, *self._response())

    async def constraint(self, client: SoakClient) -> None:
        schema = schemas.schema(self._chance.randrange(1000))
        body = {"model": MAIN, "prompt": self._text(), "max_tokens": 100, "guided_json": schema}
        [choice] = (await client.post("/v1/completions", body))["choices"]
        whole = choice["finish_reason"] == "stop"
        check(not whole or jsonschema.Draft202012Validator(schema).is_valid(json.loads(choice["text"])), "invalid JSON")

    async def tool_call(self, client: SoakClient) -> None:
        await self._post(client, *self._tool_call())

    async def same_text(self, client: SoakClient) -> None:
        """Whatever the protocol, the load, the copy of the model, and the time since the start."""
        prompt = self._known_text()
        model = self._pick(MAIN, "writer", f"{SPARE}writer")
        with may_be_absent(model):
            if model == MAIN and self._pick(True, False):
                params = {"stopping": {"max_new_tokens": 12}}
                [answer] = await client.tgis("Generate", {"requests": [{"text": prompt}], "params": params})
                text = answer.responses[0].text
            else:
                body = {"model": model, "prompt": prompt, "max_tokens": 12, "temperature": 0}
                text = (await client.post("/v1/completions", body))["choices"][0]["text"]
            self._check_same(prompt, text)

    async def adapter(self, client: SoakClient) -> None:
        path, body = self._pick(self._chat, self._completion)()
        await self._post(client, path, body | {"model": self._pick("kept", self._spare_adapter())})

    async def soft_prompt(self, client: SoakClient) -> None:
        path, body = self._completion()
        await self._post(client, path, body | {"model": MAIN, "prefix_id": str(self._chance.randrange(PREFIXES))})

    async def tgis(self, client: SoakClient) -> None:
        tokens = self._tokens()
        text = {"text": self._text()}
        params = {"stopping": {"max_new_tokens": tokens}, "response": self._pick(None, DETAILS)}
        params |= self._pick({}, {"method": "SAMPLE"}, {"decoding": {"regex": f"[a-z ]{{1,{tokens}}}"}})
        routing = self._pick({}, {"adapter_id": "kept"}, {"prefix_id": str(self._chance.randrange(PREFIXES))})
        await client.tgis("Tokenize", {"requests": [text], "return_tokens": True})
        if self._pick(True, False):
            last = (await client.tgis("GenerateStream", {"request": text, "params": params} | routing))[-1]
        else:
            last = (await client.tgis("Generate", {"requests": [text] * 2, "params": params} | routing))[0].responses[1]
        check(last.stop_reason not in (0, 7) and 0 < last.generated_token_count <= tokens, "no proper end")

    async def kserve_http(self, client: SoakClient) -> None:
        path, body = self._infer()
        with may_be_absent(path):
            [output] = (await client.post(path, body))["outputs"]
            check(output["data"] == [-x - 1 for x in body["inputs"][0]["data"]], "a wrong tensor")

    async def kserve_grpc(self, client: SoakClient) -> None:
        request, x = self._tensor_request()
        with may_be_absent(request.model_name), grpc_errors():
            if self._pick(True, False):
                answers = [await client.kserve.ModelInfer(request, compression=client.next_compression())]
            else:
                answers = await client.stream_infer([request] * 3)
                check(len(answers) == 3, "a stream with answers missing")
            check(all(each.raw_output_contents == [(-x - 1).tobytes()] for each in answers), "a wrong tensor")

    async def kserve_text(self, client: SoakClient) -> None:
        if self._pick(True, False):
            return await self._post(client, *self._generate())
        request = service_pb2.ModelInferRequest(model_name=self._model("story"))
        for name, text in ("text_input", self._text()), ("sampling_parameters", json.dumps(self._sampling())):
            request.inputs.add(name=name, datatype="BYTES", shape=[1], contents={"bytes_contents": [text.encode()]})
        request.inputs.add(name="stream", datatype="BOOL", shape=[1], contents={"bool_contents": [True]})
        with may_be_absent(request.model_name), grpc_errors():
            return check(await client.stream_infer([request]), "a stream with no answers")

    async def monitoring(self, client: SoakClient) -> None:
        path = self._pick("/health", "/metrics", "/v1/models", "/v2/health/ready", "/v2/models/stats", "/api/ps")
        if (response := await client.http.get(path)).status_code != 200:
            raise error_for(response.status_code, f"{path} {response.text}")

    async def bad_json(self, client: SoakClient) -> None:
        """An odd value may be a valid one, so any answer will do that does not blame the server."""
        path, body = self._any_body()
        data = json.dumps(body).encode()
        cut = self._chance.randrange(len(data))
        with suppress(Rejected):
            await client.post(path, self._pick(data[:cut], data[:cut] + b"\xff" + data[cut:], *[self._spoil(body)] * 6))

    async def bad_grpc(self, client: SoakClient) -> None:
        request, _ = self._tensor_request()
        request.inputs[0].shape[1] += self._pick(-1, 1, 2**40)
        with suppress(Rejected), grpc_errors():
            match self._chance.randrange(4):
                case 0:
                    await client.tgis(self._pick("Generate", "Tokenize"), b"\xff" + self._chance.randbytes(9) + b"\xff")
                case 1:
                    await client.tgis("GenerateStream", {"request": {"text": " a" * 2 * LENGTH}})
                case 2:
                    await client.tgis("Generate", {"requests": [{"text": "a"}], "prefix_id": self._text(3)})
                case 3:
                    await client.kserve.ModelInfer(request)
            raise Fault("a bad request was answered")

    async def half_a_request(self, client: SoakClient) -> None:
        await client.break_off(*self._any_body(), share=self._pick(1, self._chance.random()))

    async def burst(self, client: SoakClient) -> None:
        """More than the queues hold."""
        visits = [visit(client) for visit in (self.completion, self.tgis, self.kserve_grpc) for _ in range(30)]
        errors = [each for each in await asyncio.gather(*visits, return_exceptions=True) if each]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, Refused))

    async def adapter_change(self, client: SoakClient) -> None:
        name = self._spare_adapter()
        folder = self._files.adapters / str(self._chance.randrange(ADAPTERS))
        body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        await client.post("/v1/load_lora_adapter", body)
        if self._pick(True, False, False):
            await client.post("/v1/unload_lora_adapter", {"lora_name": name})

    async def model_reload(self, client: SoakClient) -> None:
        """It leaves every model loaded."""
        name = SPARE + self._pick(*MEMBERS, *ENSEMBLES)
        if self._pick(True, False):
            await client.post(f"/v2/repository/models/{name}/unload", {})
        (self._files.repository / name / "config.pbtxt").touch()
        with grpc_errors():
            await client.kserve.RepositoryModelLoad(service_pb2.RepositoryModelLoadRequest(model_name=name))

    async def _post(self, client: SoakClient, path: str, body: Json) -> None:
        with may_be_absent(f"{path} {body.get('model')}"):
            answer = await client.post(path, body)
            last = answer[-1] if isinstance(answer, list) else answer
            status = last.get("response", last).get("status", "completed")
            ended = all(choice["finish_reason"] for choice in last.get("choices", ()))
            check(ended and status in ("completed", "incomplete"), "no proper end")

    def _chat(self) -> tuple[str, Json]:
        body = {"messages": [{"role": "user", "content": self._text()}], "n": self._pick(1, 1, 3)}
        return "/v1/chat/completions", body | self._sampling() | self._routing()

    def _completion(self) -> tuple[str, Json]:
        body = {"prompt": self._text(), "logprobs": self._pick(None, 5), "stop": self._pick(None, ["ing", "e "])}
        return "/v1/completions", body | self._sampling() | self._routing()

    def _response(self) -> tuple[str, Json]:
        tools = self._pick({}, {"tools": [{"type": "function"} | TOOL], "tool_choice": "required"})
        return "/v1/responses", {"input": self._text(), "max_output_tokens": self._tokens()} | tools | self._routing()

    def _tool_call(self) -> tuple[str, Json]:
        path, body = self._chat()
        choice = self._pick("auto", "required", {"type": "function", "function": {"name": TOOL["name"]}})
        return path, body | {"tools": [{"type": "function", "function": TOOL}], "tool_choice": choice}

    def _infer(self) -> tuple[str, Json]:
        data = [self._chance.randrange(1000) for _ in range(self._pick(1, 16, 2000))]
        tensor = {"name": "X", "datatype": "FP32", "shape": [1, len(data)], "data": data}
        return f"/v2/models/{self._model('numbers')}/infer", {"inputs": [tensor]}

    def _generate(self) -> tuple[str, Json]:
        body = {"text_input": self._text(), "sampling_parameters": json.dumps(self._sampling()), "stream": True}
        return f"/v2/models/{self._model(self._pick('story', 'writer'))}/generate_stream", body

    def _any_body(self) -> tuple[str, Json]:
        return self._pick(*self._bodies)()

    def _tensor_request(self) -> tuple[Any, np.ndarray]:
        """The largest travels in shared memory."""
        x = np.arange(self._pick(2, 16, 50_000), dtype=np.float32) + self._chance.randrange(1000)
        inputs = [{"name": "X", "datatype": "FP32", "shape": [1, len(x)]}]
        name = self._model("numbers")
        return service_pb2.ModelInferRequest(model_name=name, inputs=inputs, raw_input_contents=[x.tobytes()]), x

    def _spoil(self, value: Any) -> Any:
        """The same, with an odd value somewhere in it."""
        if not (value and isinstance(value, dict | list)):
            return self._pick(*ODD_VALUES)
        key = self._pick(*value if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = self._pick(self._spoil(value[key]), self._pick(*ODD_VALUES))
        return copy

    def _routing(self) -> Json:
        return {"model": self._pick(MAIN, MAIN, self._model("writer")), "stream": self._pick(True, False)}

    def _sampling(self) -> Json:
        return {"max_tokens": self._tokens(), "temperature": self._pick(0, 1), "top_p": self._pick(1, 0.9)}

    def _spare_adapter(self) -> str:
        return f"{SPARE}{self._chance.randrange(ADAPTERS)}"
