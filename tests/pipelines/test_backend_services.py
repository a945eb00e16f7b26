"""What a model.py may ask of the server: metrics of its own, and the loading of other models."""

import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from forebay.memory.repository_accounts import RepositoryAccount
from forebay.pipelines import custom_metrics
from forebay.pipelines.custom_metrics import CustomMetrics, WorkerMetrics
from forebay.runtime.errors import InvalidRequest
from tests.support.repository import failure, ints
from tests.support.server import until

FLAGS = ["--model-control-mode", "explicit", "--load-model", "actor"]
ACTOR = """
def initialize(self, arguments):
    self.names = dict(globals(), Family=pb.MetricFamily)

def answer(self, request):
    try:
        exec(json.loads(request.parameters())["do"], self.names, {"r": request})
    except pb.TritonModelException as error:
        return pb.InferenceResponse(error=pb.TritonError(error))
    return reply(Y=get(request))
"""
COUNTED = """
def initialize(self, arguments):
    self.family = pb.MetricFamily("seen", "Seen.", pb.MetricFamily.COUNTER)
    self.seen = {}
    self.busy = pb.MetricFamily("busy", "Busy.", pb.MetricFamily.GAUGE).Metric()
    self.total = self.family.Metric({"x": "all"})

def answer(self, request):
    x = int(get(request)[0])
    self.busy.increment(1)
    if x < 0:
        os._exit(1)
    self.seen.setdefault(x, self.family.Metric({"x": x})).increment(1)
    self.total.increment(1)
    self.busy.increment(-1)
    return reply(Y=np.int32([self.total.value()]))
"""
CALLS_BACK = """
def initialize(self, arguments):
    x = pb.Tensor("X", np.int32([1]))
    call = pb.InferenceRequest(model_name="actor", inputs=[x], requested_output_names=["Y"], parameters={"do": "pass"})
    if error := call.exec().error():
        raise pb.TritonModelException(error.message())
"""


def fill(folder):
    folder.python("actor", ACTOR)
    folder.python("calls_back", CALLS_BACK)
    folder.ensemble("around", "calls_back X=X > Y=Y")
    folder.python("counted", COUNTED, "instance_group { count: 2 }")
    folder.python("echo")
    folder.python("itself", "def initialize(self, arguments): pb.load_model('itself')")


def act(triton, code):
    triton.infer("actor", ints(0), parameters={"do": code})


def lines(triton, prefix):
    return [line for line in triton.web.get("/metrics").text.split("\n") if line.startswith(prefix)]


def test_a_count_is_shared_by_instances_and_outlasts_a_crash_and_a_reload(triton):
    triton.http.load_model("counted")
    with triton.folder.shut("counted"):
        both = [triton.queue("counted", ints(5)) for _ in range(2)]
        until(lambda: len(triton.folder.notes("counted")) == 2)
    assert max(future.result().as_numpy("Y")[0] for future in both) == 2
    for _ in range(2):
        failure(triton.infer, "counted", ints(-1))
    triton.server.forget_log()
    assert triton.infer("counted", ints(5)).tolist() == [3]
    assert set(lines(triton, ("seen", "busy"))) == {'seen{x="all"} 3.0', 'seen{x="5"} 3.0', "busy 0.0"}
    assert lines(triton, "# TYPE seen") == ["# TYPE seen counter"]
    triton.folder.python("counted", COUNTED)
    triton.http.load_model("counted")
    assert triton.infer("counted", ints(5)).tolist() == [4]
    triton.http.unload_model("counted")
    until(lambda: not lines(triton, ("seen", "busy", "# TYPE seen")))


def test_a_histogram_is_reported_until_it_is_deleted(triton):
    act(triton, "global h; h = Family('took', '', Family.HISTOGRAM).Metric(buckets=[0.5, 2])")
    act(triton, "for value in (0.5, 1, 9, np.nan): h.observe(value)")
    buckets = [f'took_bucket{{le="{bound}"}} {count}.0' for count, bound in enumerate(["0.5", "2", "+Inf"], 1)]
    assert lines(triton, "took") == [*buckets, "took_count 3.0", "took_sum 10.5"]
    act(triton, "global h; del h")
    until(lambda: not lines(triton, "took"))


def test_labels_and_descriptions_stay_text(triton):
    text = 'é"} 1\nforged{a="\\'
    act(triton, f"global g; g = Family('level', {text!r}, Family.GAUGE).Metric({{'of': {text!r}.encode()}}); g.set(-2)")
    families = {family.name: family for family in text_string_to_metric_families(triton.web.get("/metrics").text)}
    assert families["level"].documentation == text and "forged" not in families
    assert [(sample.labels, sample.value) for sample in families["level"].samples] == [({"of": text}, -2)]
    act(triton, "global g; del g")


def test_no_name_of_the_server_is_free_for_a_model(triton):
    def unreserved():
        names = {line.split()[2] for line in lines(triton, "# TYPE")}
        return {name for name in names if not name.startswith(custom_metrics.RESERVED_PREFIXES)}

    until(lambda: not unreserved())


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("Family('nv_inference_count', '', Family.GAUGE)", "the server's own"),
        ("Family('a b', '', Family.GAUGE)", "must match"),
        ("f = Family('a', '', Family.GAUGE); Family('a', '', Family.COUNTER)", "clashes with the gauge"),
        ("f = Family('b_sum', '', Family.GAUGE); Family('b', '', Family.HISTOGRAM)", "clashes with the gauge"),
        ("Family('c', '', Family.GAUGE).Metric({'a=': ''})", "does not allow the label"),
        ("Family('c', '', Family.GAUGE).Metric({'a': 'x' * 3000})", "2,048 characters"),
        ("Family('d', '', Family.HISTOGRAM).Metric(buckets=[2, 1])", "increasing order"),
        ("Family('d', '', Family.HISTOGRAM).Metric(buckets=range(10_000))", "10,000 lines"),
        ("Family('d', '', Family.HISTOGRAM).Metric()", "needs buckets"),
        ("Family('e', '', Family.COUNTER).Metric().increment(-1)", "Use a gauge"),
        ("Family('e', '', Family.COUNTER).Metric().set(1)", "has no set()"),
        ("pb.load_model('absent')", "failed to load"),
        ("pb.load_model('calls_back')", "could never be served"),
        ("pb.load_model('around')", "could never be served"),
        ("pb.load_model('itself')", "is being loaded already"),
        ("pb.load_model('echo', '{}', {'file:1/model.py': b''})", "--allow-model-upload"),
    ],
)
def test_a_refusal_is_an_exception_in_the_model(triton, code, cause):
    message = failure(act, triton, code)[1]
    triton.server.forget_log()
    assert cause in message


def test_a_model_loads_and_unloads_another(triton):
    act(triton, "assert not pb.is_model_ready('echo'); pb.load_model(b'echo'); assert pb.is_model_ready('echo', '1')")
    assert triton.infer("echo", ints(4)).tolist() == [4]
    act(triton, "assert not pb.is_model_ready('echo', '2'); pb.unload_model('echo')")
    assert not triton.http.is_model_ready("echo")


def test_metrics_stay_bounded_and_leave_no_charge(monkeypatch):
    monkeypatch.setattr(custom_metrics, "MAX_LINES", 12)
    memory = RepositoryAccount(1 << 30)
    shared = CustomMetrics(memory)
    rng = random.Random(0)
    worker = WorkerMetrics(shared)
    handles = []
    refusals = 0
    for handle in range(2000):
        draw = rng.random()
        if draw < 0.05:
            crashed, worker, handles = worker, WorkerMetrics(shared), []
            worker.inherit(crashed)
        elif draw < 0.3 and handles:
            worker.close(handles.pop(rng.randrange(len(handles))))
        else:
            kind = rng.choice(["counter", "histogram"])
            try:
                worker.open(handle, kind, "", kind, {"n": str(rng.randrange(20))}, ())
                handles.append(handle)
            except InvalidRequest:
                refusals += 1
        assert sum(len(metric.samples) for metric in shared.collect()) <= 12
    assert refusals and memory.used
    worker.close_all()
    assert not memory.used and not list(shared.collect())
