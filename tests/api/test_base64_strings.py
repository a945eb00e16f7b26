"""Which parts of a body are charged as images, and not as text."""

import base64
import json
import random

import pytest

from forebay.api.transport.http.base64_strings import MIN_LENGTH, split_off_base64

FILE = base64.b64encode(random.Random(0).randbytes(2 * MIN_LENGTH)).decode()


def emptied(body):
    pieces, size = split_off_base64(body.encode())
    rest = b"".join(pieces)
    assert len(rest) + size == len(body.encode())
    return json.loads(rest)


@pytest.mark.parametrize("escape", [{}, {"/": "\\/"}, {"+": "\\u002B"}, {"A": "A\\r\\n"}])
def test_base64_is_found_however_its_client_escapes_it(escape):
    file = FILE.translate(str.maketrans(escape))
    body = f'{{"text": "{"é " * MIN_LENGTH}", "images": ["{file}","data:image/png;base64,{file}"]}}'
    assert emptied(body) == {"text": "é " * MIN_LENGTH, "images": ["", "data:image/png;base64,"]}


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_values_and_wide_strings_are_left_to_be_weighed(ensure_ascii):
    for value in f"{FILE}😀", f'😀"{FILE}', f'{FILE}"😀', "a b" * MIN_LENGTH, [1] * MIN_LENGTH, [[]] * MIN_LENGTH:
        body = json.dumps(["", value, ""], ensure_ascii=ensure_ascii, separators=(",", ":"))
        assert emptied(body) == ["", value, ""]
