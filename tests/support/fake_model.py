"""A language model with a real tokenizer but no weights, and the back end that runs it without kernels.

Its logits are one fixed random row, rotated by a hash of the context, so an answer depends on nothing but the request.
Sampling honours biases, bans, masks, temperature, seeds, and the frequency and presence penalties. It ignores the other
settings, such as top_k, and prompt embeddings, so the tests of those need the real back end.

With a vision tower, an answer depends on an image's size but not on its pixels. Tests can
read `FakeBackend.views`, the size and the pixels of each view that the tower has begun.
"""

import json
import struct
import zlib
from array import array
from collections import Counter

import numpy as np

from forebay.backends.protocol import ChunkOutput
from forebay.backends.scores import LOWEST, MASKED, MAX_ALTERNATIVES
from forebay.models.cache_groups import cache_groups
from tests.support.server import CONTEXT, EOS, VOCAB, copy_tokenizer

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": CONTEXT,
    "eos_token_id": EOS,
}
EMBEDDER_CONFIG = CONFIG | {"architectures": ["BertModel"], "model_type": "bert", "max_position_embeddings": 64}
SCRIPTED_LEAD = 40
"""A scripted token's logit is raised by this much, which outweighs any noise but not a logit bias of 100."""


def save_fake(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    copy_tokenizer(folder)
    return folder


def _rotated(doubled, key):
    """Return the hash of the key, and the row that it selects from two copies of one row."""
    shift = zlib.crc32(key) % VOCAB
    return shift, doubled[shift : shift + VOCAB]


class FakeBackend:
    page_tokens = 32
    step_tokens = 512
    overlaps = False

    def __init__(self, model, costs, script, state_pages=0):
        """`script` is a list of token ids, which may change. Every answer starts with them if its request allows."""
        self.shape = model.shape
        self.cache_groups = cache_groups(model)
        self.state_pages = state_pages
        self.costs = costs
        vision = self.shape.vision
        self.tower_pages = -(-vision.max_patches // self.page_tokens) if vision else 0
        self.views = []
        self._script = script
        chance = np.random.default_rng(0)
        row = chance.normal(size=VOCAB)
        logprobs = (row - np.log(np.exp(row).sum())).astype(np.float32)
        self._likeliest = np.argsort(-logprobs)[:MAX_ALTERNATIVES].tolist()
        self._logprobs = np.tile(logprobs, 2)
        self._noise = np.tile(chance.gumbel(size=VOCAB).astype(np.float32), 2)

    def submit(self, chunks, spans=None):
        outputs = [self._run(chunk) for chunk in chunks]
        return lambda: outputs

    def encode(self, chunks):
        """As an encoder-decoder, the fake model ignores its input."""

    def encode_views(self, chunks):
        self.views += [(chunk.size, chunk.pixels) for chunk in chunks if not chunk.start]

    def read_view(self, size, table):
        return bytes(4 * self.shape.vision.output_width * self.shape.vision.tokens(size))

    def limit_threads(self, threads):
        pass

    def keep_pages(self, count, moves):
        """The fake model has no KV cache to move."""

    def _run(self, chunk):
        output = ChunkOutput()
        tokens = array("i", chunk.tokens)
        for position in chunk.scored:
            output.scores += self._score(tokens[: position + 1], tokens[position + 1], chunk.scored_top)
        for length, row in enumerate(chunk.samples, chunk.end - len(chunk.samples) + 1):
            context = tokens[:length]
            token = self._sample(context, row)
            if row.beam:
                output.sampled.append((token, self._alternatives(context, row)))
            else:
                output.sampled.append((token, b"" if row.top is None else self._score(context, token, row.top)))
        return output

    def _sample(self, context, row):
        return int(self._adjusted(context, row).argmax())

    def _alternatives(self, context, row):
        values = self._adjusted(context, row)
        best = np.argpartition(-values, row.top)[: row.top]
        pairs = sorted(zip(best.tolist(), values[best].tolist(), strict=True), key=lambda pair: -pair[1])
        return b"".join(struct.pack("if", *pair) for pair in [(1, pairs[0][1]), *pairs])

    def _adjusted(self, context, row):
        params = row.params
        generated = context[row.prompt_length :]
        logits = _rotated(self._logprobs, context)[1].copy()
        if len(generated) < len(self._script):
            logits[self._script[len(generated)]] += SCRIPTED_LEAD
        for token, bias in params.logit_bias.items():
            logits[token] += bias
        if params.frequency_penalty or params.presence_penalty:
            for token, count in Counter(generated).items():
                logits[token] -= params.frequency_penalty * count + params.presence_penalty
        if params.temperature:
            noise = _rotated(self._noise, repr((params.seed, len(context))).encode())[1]
            logits += min(params.temperature, 1e6) * noise
        logits[list(row.banned)] = LOWEST
        if row.allowed:
            allowed = np.unpackbits(np.frombuffer(row.allowed, np.uint8), count=VOCAB, bitorder="little")
            logits = np.where(allowed, logits, MASKED)
        return logits

    def _score(self, context, token, top):
        shift, logprobs = _rotated(self._logprobs, context)
        rank = 1 + np.count_nonzero(logprobs > logprobs[token])
        alternatives = [(other - shift) % VOCAB for other in self._likeliest[:top]]
        pairs = [(rank, logprobs[token]), *((other, logprobs[other]) for other in alternatives)]
        return b"".join(struct.pack("if", *pair) for pair in pairs)
