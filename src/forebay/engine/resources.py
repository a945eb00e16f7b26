"""The resources that the engine keeps for sequences to share: prompt embeddings, LoRA adapters and grammars."""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from forebay.backends.protocol import Backend
from forebay.engine.grammar import GrammarMatcher, compile_grammar
from forebay.engine.messages import (
    AddGrammar,
    AddLora,
    AddPromptEmbeds,
    Drop,
    FillLora,
    Generate,
    ResourceCommand,
    Submit,
)


class PromptEmbedsBuffer:
    """Rows of prompt embeddings. They stay in the parts that they came in, so that no row is ever held twice."""

    def __init__(self) -> None:
        self._parts: list[AddPromptEmbeds] = []
        self._first_rows = [0]

    def add(self, part: AddPromptEmbeds) -> None:
        self._parts.append(part)
        self._first_rows.append(self._first_rows[-1] + part.count)

    def read(self, start: int, end: int) -> bytes:
        row_bytes = len(self._parts[0].rows) // self._parts[0].count
        pieces = []
        for index in range(bisect_right(self._first_rows, start) - 1, bisect_left(self._first_rows, end)):
            first = self._first_rows[index]
            rows = memoryview(self._parts[index].rows)
            pieces.append(rows[max(0, start - first) * row_bytes : (end - first) * row_bytes])
        return b"".join(pieces)


class ResourceStore:
    def __init__(self, backend: Backend, vocabulary: LLTokenizer | None) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Called from another thread when a grammar has been compiled."""
        self._backend = backend
        self._vocabulary = vocabulary
        self._embeds: defaultdict[int, PromptEmbedsBuffer] = defaultdict(PromptEmbedsBuffer)
        self._loras: set[int] = set()
        self._grammars: dict[int, Future[LLMatcher]] = {}
        self._compiled: deque[tuple[int, str]] = deque()
        self._compilers = ThreadPoolExecutor(2, "grammars")  # The server sends one slow grammar at a time.

    def apply(self, command: ResourceCommand) -> None:
        match command:
            case AddPromptEmbeds(id):
                self._embeds[id].add(command)
            case AddLora(id, ranks):
                self._loras.add(id)
                self._backend.add_lora(id, ranks)
            case FillLora(id, offset, data):
                self._backend.fill_lora(id, offset, data)
            case AddGrammar(id):
                self._grammars[id] = self._compilers.submit(self._compile, command)
            case Drop(id) if id in self._loras:
                self._loras.remove(id)
                self._backend.drop_lora(id)
            case Drop(id):
                self._embeds.pop(id, None)
                grammar = self._grammars.pop(id, None)
                if grammar and grammar.cancel():  # The server waits for a report of every grammar that it sent.
                    self._compiled.append((id, ""))

    def embeds_for(self, request: Submit) -> PromptEmbedsBuffer | None:
        embeddings = request.embeddings or (request.encoder.embeddings if request.encoder else None)
        return self._embeds[embeddings.id] if embeddings else None

    def matcher_for(self, request: Submit) -> GrammarMatcher | None:
        grammar = request.task.grammar if isinstance(request.task, Generate) else None
        if grammar is None:
            return None
        return GrammarMatcher(self._grammars[grammar.id].result(), self._backend.shape.vocab, grammar.eos_ids)

    def take_compiled(self) -> dict[int, str]:
        """The grammars that have been compiled since the last call, each with its error or an empty string."""
        return dict(self._compiled.popleft() for _ in range(len(self._compiled)))

    def _compile(self, command: AddGrammar) -> LLMatcher:
        assert self._vocabulary
        matcher = compile_grammar(self._vocabulary, command.definition)
        matcher.compute_bitmask()  # Every copy then starts with the states that this needs.
        self._compiled.append((command.id, matcher.get_error()))
        self.wake()
        return matcher
