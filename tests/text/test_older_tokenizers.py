"""The tokenizers of T5s and BARTs that come without tokenizer.json, against what transformers makes of their files."""

import io
import json
from pathlib import Path

import pytest

from forebay.inputs.tokenizer import Tokenizer
from forebay.outputs.detokenizer import Detokenizer
from forebay.runtime.errors import StartupError

CORPUS = Path(__file__).parents[2].joinpath("CONTRIBUTING.md").read_text().splitlines()
TEXTS = ["Add a  model\nfamily. ", " ﬁne ½ café 水", "A <extra_id_0> of</s>tests<extra_id_7>", "<s>one<pad>", ""]


def save_t5(folder, **settings):
    import sentencepiece

    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=300, num_threads=1, minloglevel=2, **ids
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    (folder / "config.json").write_text(json.dumps({"model_type": "mt5" if settings else "t5"}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_mt5(folder):
    save_t5(folder, extra_ids=0)


def save_bart(folder):
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator(CORPUS, vocab_size=500, special_tokens=special, show_progress=False)
    trained.save_model(str(folder))
    (folder / "config.json").write_text(json.dumps({"model_type": "bart"}))


@pytest.mark.parametrize("save", [save_t5, save_mt5, save_bart])
def test_ids_and_text_are_transformers(tmp_path, save):
    from transformers import AutoTokenizer

    save(tmp_path)
    ours = Tokenizer(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (ours.size, ours.eos_token_id, ours.pad_token_id) == (len(theirs), theirs.eos_token_id, theirs.pad_token_id)
    assert ours.drops_first_space == (save is not save_bart)
    for text in (*TEXTS, *CORPUS[:20]):
        ids = theirs.encode(text)
        assert ours.encode(text, True) == ids
        for skip in (False, True):
            detokenizer = Detokenizer(ours, (), skip)
            streamed = "".join(map(detokenizer.push, ids)) + detokenizer.flush()
            assert streamed == theirs.decode(ids, skip_special_tokens=skip)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(StartupError, match=r"Cannot read .*tokenizer\.json"):
        Tokenizer(tmp_path)
    (tmp_path / "spiece.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(StartupError, match=r"spiece\.model is damaged"):
        Tokenizer(tmp_path)
