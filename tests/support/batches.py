"""Batch files, and a run over one that needs no model."""

import io
import json
from contextlib import ExitStack

from forebay.api.batch.index import LineIndex
from forebay.api.batch.output import OutputFile
from forebay.api.batch.provenance import Provenance
from forebay.config.options import Options
from tests.support.checkpoints import MINILM, hub_folder


def line(custom_id, url="/v1/completions", method="POST", **body):
    body = {"prompt": f"Once {custom_id}", "max_tokens": 4, "temperature": 0} | body
    return json.dumps({"custom_id": custom_id, "method": method, "url": url, "body": body}, ensure_ascii=False).encode()


def results(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


def fill(source, target, model=None, status=lambda: 200, **options):
    """Answer each pending line with its own body. Return the custom_ids of those lines."""
    provenance = Provenance(str(model or hub_folder(MINILM)), Options(**options))
    with ExitStack() as stack:
        index = LineIndex(source, stack)
        output = OutputFile(target, index, provenance, stack)
        ran = []
        for fault in index.faults():
            output.add_fault(*fault)
        for pending in index.pending():
            number, request = pending.number, index.read(pending)
            output.add_response(number, request, status(), io.BytesIO(request.body), None)
            ran.append(request.custom_id)
        return ran
