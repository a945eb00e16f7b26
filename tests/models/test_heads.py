"""Classifiers, rerankers, sentence-transformers' further modules, and decoders that give vectors."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from forebay.backends.choice import choose, open_model
from forebay.backends.loading import BackendConfig
from forebay.config.options import Placement
from forebay.engine.loop import Engine
from forebay.engine.messages import Ids, Pool, Submit
from forebay.inputs.tokenizer_files import load_tokenizer
from forebay.models.model import LanguageHead
from forebay.models.registry import read_model
from forebay.runtime.errors import StartupError
from tests.support.checkpoints import SPECIAL_TOKENS, save_encoder, save_pooling, save_random
from tests.support.engines import complete
from tests.support.pooling import TOLERANCES, opened, texts, vectors

CLASSIFIER = "AutoModelForSequenceClassification"
MODERNBERT = dict.fromkeys(SPECIAL_TOKENS, 1)
QWEN3 = {"head_dim": 10, "num_key_value_heads": 2}
BERT_CLASSIFIER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}


@pytest.fixture(params=TOLERANCES)
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("xlm-roberta", {"type_vocab_size": 1}),
        ("mpnet", {}),
        ("distilbert", {"hidden_dim": 83}),
        ("nomic_bert", {}),
        ("modernbert", MODERNBERT),
        ("modernbert", MODERNBERT | {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}),
        ("qwen3", QWEN3),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_classifier_gives_the_logits_of_transformers(tmp_path, kind, family, config):
    oracle = save_encoder(tmp_path, family, saver=CLASSIFIER, num_labels=3, **config)
    sequences = texts(40, 9, 5)
    wanted = []
    for ids in sequences:
        types = {"token_type_ids": (torch.arange(len(ids)) >= 7).long()[None]}
        wanted.append(oracle(torch.tensor([ids]), **types if "bert" in family.split("_") else {}).logits[0])
    with opened(kind, tmp_path) as backend:
        found = vectors(backend, sequences, second_segment=7)
        assert np.array_equal(found[1], vectors(backend, sequences[1:2], second_segment=7)[0])
    assert np.abs(found - np.array(wanted)).max() < 2 * TOLERANCES[kind]


@pytest.mark.parametrize(
    ("config", "labels", "scores"),
    [
        ({"id2label": {"1": "good", "0": "bad"}}, ("bad", "good"), [0.25, 0.75]),
        ({"id2label": {"0": 3, "1": 5}}, ("3", "5"), [0.25, 0.75]),
        ({"problem_type": "multi_label_classification"}, ("LABEL_0", "LABEL_1"), [0.5, 0.75]),
        ({"problem_type": "regression"}, ("LABEL_0", "LABEL_1"), [0, np.log(3)]),
        ({"num_labels": 1, "problem_type": "regression"}, ("LABEL_0",), [0.75]),
        ({"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.Identity"}, ("LABEL_0",), [np.log(3)]),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}, ("LABEL_0", "LABEL_1"), [0.5, 0.75]),
    ],
)
def test_labels_and_activation(tmp_path, config, labels, scores):
    write_json(tmp_path / "config.json", BERT_CLASSIFIER | config)
    head = read_model(tmp_path).head
    assert head.labels == labels
    assert head.activate(np.log([1, 3])[-len(labels) :]) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("config", "mode", "cause"),
    [
        (BERT_CLASSIFIER | {"sentence_transformers": {"activation_fn": "mine.Sigmoid"}}, None, "mine.Sigmoid"),
        ({"model_type": "bart", "architectures": ["BartForSequenceClassification"]}, None, "encoder-decoder"),
        ({"model_type": "gpt2"}, "mean", "only a decoder's last token"),
    ],
)
def test_other_heads_are_refused_by_name(tmp_path, config, mode, cause):
    write_json(tmp_path / "config.json", config)
    if mode:
        save_pooling(tmp_path, pooling_mode=mode)
    with pytest.raises(StartupError, match=cause):
        read_model(tmp_path)


def test_dense_modules_and_a_prompt_that_is_not_pooled(tmp_path, kind):
    oracle = save_encoder(tmp_path)
    save_pooling(tmp_path, "Dense", "LayerNorm", "Dense", "Normalize", pooling_mode="mean", include_prompt=False)
    layers = torch.nn.Linear(60, 90), torch.nn.Tanh(), torch.nn.LayerNorm(90), torch.nn.Linear(90, 7, bias=False)
    layers[2].weight.normal_(1, 0.2)
    identity = {"out_features": 7, "bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    for path, name, layer, config in [
        ("2_Dense", "linear", layers[0], {"out_features": 90}),
        ("3_LayerNorm", "norm", layers[2], {"dimension": 90}),
        ("4_Dense", "linear", layers[3], identity),
    ]:
        write_json(tmp_path / path / "config.json", config)
        safetensors.torch.save_file(layer.state_dict(prefix=f"{name}."), tmp_path / path / "model.safetensors")
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 4}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    head = read_model(tmp_path).head
    assert (head.prompts, head.default_prompt, head.include_prompt) == ({"query": "query: "}, "query", False)
    assert (head.outputs, head.default_dimensions) == (7, 4)

    sequences = texts(12)
    wanted = torch.nn.Sequential(*layers)(oracle(torch.tensor(sequences)).last_hidden_state[:, 3:].mean(1)).numpy()
    with opened(kind, tmp_path) as backend:
        assert np.abs(vectors(backend, sequences, pooled_from=3, raw=True) - wanted).max() < TOLERANCES[kind]
        assert np.linalg.norm(vectors(backend, sequences)) == pytest.approx(1)


def test_a_heads_layers_are_in_the_memory_plan(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "bert", "num_hidden_layers": 1})
    save_pooling(tmp_path, pooling_mode="mean")
    config = BackendConfig(Placement(device="cpu"), threads=1, sequences=4, memory=1 << 30)
    plain = choose(open_model(tmp_path, declared=True), None, config).footprint.weights
    save_pooling(tmp_path, "Dense", pooling_mode="mean")
    write_json(tmp_path / "2_Dense/config.json", {"out_features": 4096})
    files = open_model(tmp_path, declared=True)
    assert choose(files, None, config).footprint.weights - plain >= 4 * 768 * 4096
    with pytest.raises(StartupError, match="--draft-model"):
        choose(files, files, config)


def test_a_decoder_embeds_with_the_same_bits_whole_in_chunks_and_from_the_cache(tmp_path, kind):
    oracle = save_encoder(tmp_path, "qwen3", **QWEN3)
    save_pooling(tmp_path, pooling_mode="lasttoken")
    [long] = texts(650)
    short = long[:200]
    with opened(kind, tmp_path) as backend:
        whole = vectors(backend, [short])[0]
        engine = Engine(backend, 64, 1)
        engine.warm_up()
        [chunked] = complete(engine, [Submit(0, Ids(long), Pool())])[0]
        [cached] = complete(engine, [Submit(1, Ids(short), Pool())])[1]
        assert len(long) > backend.step_tokens
    assert cached.cached_tokens == 192
    assert cached.vector == whole.tobytes()
    wanted = oracle(torch.tensor([long])).last_hidden_state[0, -1].numpy()
    assert np.abs(np.frombuffer(chunked.vector, np.float32) - wanted).max() < 2 * TOLERANCES[kind]


@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_reranker_gives_the_odds_of_yes_against_no(tmp_path, kind, tied):
    folder = tmp_path / "Qwen3-Reranker-tiny"
    oracle = save_random(folder, "qwen3", "float32", tie_word_embeddings=tied, **QWEN3)
    write_json(folder / "tokenizer.json", {"model": {"vocab": {"a": 0, "no": 17, "yes": 150}}})
    head = read_model(folder).head
    assert head.activation == "sigmoid"
    sequences = texts(30)
    logits = oracle(torch.tensor(sequences)).logits[0, -1]
    with opened(kind, folder) as backend:
        assert abs(vectors(backend, sequences).item() - (logits[150] - logits[17])) < 3 * TOLERANCES[kind]

    renamed = folder.rename(tmp_path / "other")
    assert isinstance(read_model(renamed).head, LanguageHead)
    (renamed / "chat_template.jinja").write_text(head.template.prefix)
    assert read_model(renamed).head == head
    write_json(renamed / "modules.json", [{"type": "Transformer"}, {"type": "LogitScore", "path": "1_LogitScore"}])
    write_json(renamed / "config_sentence_transformers.json", {"activation_fn": "torch.nn.modules.linear.Identity"})
    assert read_model(renamed).head == head


@pytest.mark.parametrize("fields", [{"num_labels": 0, "id2label": {}}, {"is_causal": False}])
def test_an_encoder_accepts_fields_that_cannot_change_its_vectors(tmp_path, fields):
    write_json(tmp_path / "config.json", {"model_type": "modernbert"} | fields)
    assert read_model(tmp_path).head.task == "embedding"


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}])
def test_an_older_classifier_has_only_a_list_of_word_pieces(tmp_path, settings):
    pieces = "[PAD] [UNK] [CLS] [SEP] [MASK] the The cafe café weir ##s , 水"
    (tmp_path / "vocab.txt").write_text(pieces.replace(" ", "\n"))
    write_json(tmp_path / "config.json", {"model_type": "bert"})
    write_json(tmp_path / "tokenizer_config.json", settings)
    pair = "The café, weirs", "水水 [MASK] mill"
    found = load_tokenizer(tmp_path)[0].encode(*pair)
    wanted = transformers.AutoTokenizer.from_pretrained(tmp_path)(*pair)
    assert (found.ids, found.type_ids) == (wanted.input_ids, wanted.token_type_ids)
