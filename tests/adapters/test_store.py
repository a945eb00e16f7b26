"""Soft prompts' files, as PyTorch and safetensors write them, and as they go wrong."""

import os
import random
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from forebay.models.adapters.files import FileReplaced
from forebay.models.adapters.prefix_store import PrefixStore, parts
from forebay.runtime.errors import InvalidRequest

WIDTH = 6
ROWS = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "store/team/tuned").mkdir(parents=True)
    return tmp_path / "store/team/tuned"


def load(folder, id="team/tuned"):
    store = PrefixStore(folder.parents[1], WIDTH, max_tokens=8, max_stored=1000)
    version = store.locate(id)
    rows, digest = store.read(id, version, store.measure(id, version))
    return np.vstack(list(parts(rows))), digest


def problem(folder, id="team/tuned"):
    with pytest.raises(InvalidRequest) as caught:
        load(folder, id)
    assert caught.value.field == "prefix_id"
    return str(caught.value)


def save(folder, name, tensor, **settings):
    if name.endswith("safetensors"):
        save_file({"prompt_embeddings": tensor}, folder / name)
    else:
        torch.save(tensor if name == "decoder.pt" else {"prompt_embeddings": tensor}, folder / name, **settings)


def marked(tensor):
    tensor._is_hf_initialized = True
    return tensor


NAMES = ["adapter_model.safetensors", "adapter_model.bin", "decoder.pt"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_every_file_and_type(folder, name, dtype):
    save(folder, name, ROWS.to(dtype))
    assert np.array_equal(load(folder)[0], ROWS.to(dtype).float())


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "tensor",
    [
        torch.nn.Parameter(ROWS),
        marked(torch.nn.Parameter(ROWS)),
        marked(ROWS.clone()),
        ROWS.T.contiguous().T,
        torch.cat([ROWS, ROWS], 1)[1:, 3:9],
        ROWS[:1].expand(4, WIDTH),
        ROWS.clone().requires_grad_(),
    ],
)
def test_parameters_and_views(folder, tensor, protocol):
    save(folder, "decoder.pt", tensor, pickle_protocol=protocol)
    assert np.array_equal(load(folder)[0], tensor.detach())


def test_a_state_dict_with_more_than_tensors_in_it(folder):
    state = OrderedDict(step=3, prompt_embeddings=ROWS)
    state._metadata = OrderedDict({"": {"version": 1}})
    torch.save(state, folder / "adapter_model.bin")
    assert np.array_equal(load(folder)[0], ROWS)


@pytest.mark.parametrize(("name", "write"), [(NAMES[0], save_file), (NAMES[1], torch.save)])
def test_further_tensors_that_peft_would_use_are_named(folder, name, write):
    write({"prompt_embeddings": ROWS, "prefix_task_cols": torch.ones(2, 5, 1)}, folder / name)
    assert "also holds prefix_task_cols" in problem(folder)


def test_peft_wins_and_the_digest_follows_the_values(folder):
    digests = []
    for name, tensor in zip(NAMES[::-1], (ROWS, ROWS.double(), ROWS + 1), strict=True):
        save(folder, name, tensor)
        digests.append(load(folder)[1])
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(5, 7), "shape [5, 7], but this model takes [tokens, 6]"),
        (torch.ones(1, 5, 6), "shape [1, 5, 6]"),
        (torch.ones(0, 6), "shape [0, 6]"),
        (torch.ones(9, 6), "has 9 tokens"),
        (ROWS.long(), "floating-point"),
        (ROWS.to(torch.float8_e4m3fn), "floating-point"),
        (ROWS / 0, "NaN or infinite"),
        (ROWS.double() * 1e200, "NaN or infinite"),
    ],
)
def test_wrong_values(folder, name, tensor, message):
    save(folder, name, tensor)
    assert message in problem(folder)


def test_the_declared_size_is_checked_before_reading(folder):
    save(folder, "decoder.pt", torch.ones(1, 6).expand(2**40, 6))
    assert f"has {2**40} tokens" in problem(folder)
    save(folder, "decoder.pt", torch.ones(999, 6)[:2])
    assert "stored in 23976 bytes" in problem(folder)
    with zipfile.ZipFile(folder / "decoder.pt", "a") as archive:
        for number in range(5000):
            archive.writestr(str(number), "")
    assert "far more than a soft prompt" in problem(folder)


def test_pickled_code_is_not_run(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save(Trap(), folder / "decoder.pt")
    assert "bare tensor" in problem(folder)
    torch.save({"trap": Trap(), "prompt_embeddings": ROWS}, folder / "adapter_model.bin")
    assert np.array_equal(load(folder)[0], ROWS) and not (folder / "ran").exists()


def test_other_things_that_people_put_there(folder):
    assert "not in the prefix store" in problem(folder)
    os.mkfifo(folder / "adapter_model.bin")
    torch.save(ROWS, folder / "encoder.pt")
    assert "has no encoder" in problem(folder)
    save(folder, "decoder.pt", ROWS, _use_new_zipfile_serialization=False)
    assert "before 1.6" in problem(folder)
    save_file({"lora_A.weight": ROWS}, folder / "adapter_model.safetensors")
    assert "no tensor named prompt_embeddings" in problem(folder)


@pytest.mark.parametrize("id", ["", "../outside", "team/../../outside", "a b", "tuned\n", "a\0", "a" * 300, "a" * 9999])
def test_bad_ids(folder, id):
    assert "The prefix" in problem(folder, id)


def test_nothing_outside_the_store_is_read(folder, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    save(outside, "decoder.pt", ROWS)
    (folder.parent / "linked").symlink_to(outside)
    (folder / "decoder.pt").symlink_to(outside / "decoder.pt")
    for id in (str(outside), "team/linked", "team/tuned"):
        assert "leads out of the prefix store" in problem(folder, id)


def test_links_within_the_store_are_followed(folder):
    save_file({"prompt_embeddings": ROWS}, folder.parent / "blob")
    (folder / "adapter_model.safetensors").symlink_to("../blob")
    assert np.array_equal(load(folder)[0], ROWS)


@pytest.mark.parametrize("name", NAMES)
def test_damage_is_refused_and_never_crashes(folder, name):
    save(folder, name, ROWS)
    sound = (folder / name).read_bytes()
    rng = random.Random(0)
    refused = 0
    for _ in range(400):
        damaged = bytearray(sound[: rng.choice([None, None, rng.randrange(1, len(sound))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        (folder / name).write_bytes(damaged)
        try:
            rows, _ = load(folder)
        except InvalidRequest:
            refused += 1
        else:
            assert name.endswith("safetensors") or np.array_equal(rows, ROWS)  # Only a zip has checksums.
    assert refused > 150


def test_a_file_replaced_since_it_was_found_is_not_taken_for_it(folder):
    save(folder, "decoder.pt", ROWS)
    store = PrefixStore(folder.parents[1], WIDTH, max_tokens=8, max_stored=1000)
    version = store.locate("team/tuned")
    measured = store.measure("team/tuned", version)
    folder.rename(folder.with_name("old"))
    folder.mkdir()
    save(folder, "decoder.pt", ROWS + 1)
    with pytest.raises(FileReplaced):
        store.read("team/tuned", version, measured)


def encoder_decoder_rows(folder):
    """Returns the rows of each file that an encoder-decoder takes, by whether they are the decoder's."""
    store = PrefixStore(folder.parents[1], WIDTH, max_tokens=4, max_stored=1000, has_encoder=True)
    id = "team/tuned"
    return {each.for_decoder: store.read(id, each, store.measure(id, each))[0].tolist() for each in store.versions(id)}


def test_an_encoder_decoder_takes_a_file_for_each_stack(folder):
    torch.save(ROWS[:2].clone(), folder / "decoder.pt")
    assert encoder_decoder_rows(folder) == {True: ROWS[:2].tolist()}
    torch.save(ROWS[1:].clone(), folder / "encoder.pt")
    assert list(encoder_decoder_rows(folder).items()) == [(False, ROWS[1:].tolist()), (True, ROWS[:2].tolist())]


def test_an_encoder_takes_only_pefts_first_rows(folder):
    save_file({"prompt_embeddings": torch.cat([ROWS[:3], -ROWS[:3]])}, folder / "adapter_model.safetensors")
    config = folder / "adapter_config.json"
    config.write_text('{"num_virtual_tokens": 3}')
    assert encoder_decoder_rows(folder) == {False: ROWS[:3].tolist()}
    for text in ('{"num_virtual_tokens": 7}', '{"num_virtual_tokens": 0}', '{"num_virtual_tokens": "3"}', "[]", "{"):
        config.write_text(text)
        with pytest.raises(InvalidRequest, match=r"adapter_config\.json"):
            encoder_decoder_rows(folder)
