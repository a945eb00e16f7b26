"""The operations protocol in PyTorch: each operation launches its kernels, and nothing reads a result on the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from forebay.backends.page_layout import PageLayout
from forebay.backends.torch.batch import TorchBatch
from forebay.backends.torch.devices import Device
from forebay.backends.torch.experts import ExpertsPass
from forebay.backends.torch.group import Group
from forebay.backends.torch.loras import TorchLoras
from forebay.backends.torch.operands import AttentionOperands, Kernels, NormWeights
from forebay.backends.torch.packed import PackedMatrix
from forebay.backends.torch.recurrent import TorchStates
from forebay.backends.torch.sizes import HISTORY_GROUP, PAGE, Sizes, layer_items
from forebay.backends.torch.weights import TorchWeights
from forebay.models.experts import Experts
from forebay.models.layers import (
    Activation,
    Alibi,
    Attention,
    Clamp,
    KvSource,
    Linear,
    Norm,
    QueryScaling,
    Rotary,
    Standardization,
    Weight,
    name_of,
)
from forebay.models.model import Encoder
from forebay.models.recurrent import Convolution, Scan
from forebay.models.sharding import GatheredLinear


@dataclass
class TorchValue:
    """Rows of 16-bit floats, or of float32 in the residual stream. `added` waits for a norm to fuse the sum."""

    rows: Tensor
    added: Tensor | None = None

    def summed(self) -> Tensor:
        if self.added is not None:
            self.rows = self.rows + self.added
            self.added = None
        return self.rows


class TorchKvCache:
    """KV storage. A page holds the keys and values of one cache group's layers, and has room for its tokens' ids."""

    def __init__(
        self, device: Device, layout: PageLayout, page_bytes: int, dtype: torch.dtype, pages: int, state_pages: int = 0
    ) -> None:
        """One more page follows the others, for what padding writes, and then the pages of a spare recurrent state."""
        self.layout = layout
        self._page_bytes = page_bytes
        self.spare_state = range(pages + 1, pages + 1 + state_pages)
        memory, self._release = device.pool(self.spare_state.stop * self._page_bytes)
        self.pages = memory.view(dtype).view(self.spare_state.stop, -1)
        self.token_ids = torch.empty((pages + 1) * PAGE, dtype=torch.int32, device=device.torch_device)
        self.spare_slot = pages * PAGE

    def locate(self, layer: Attention) -> tuple[int, Tensor]:
        """Return the index of the layer's table, and its part of every page as [pages, 2, kv_heads, PAGE, size]."""
        table, offset = self.layout.locate(layer, layer_items)
        own = self.pages[:, offset : offset + layer_items(layer.head_shape)]
        return table, own.view(len(own), 2, layer.kv_heads, PAGE, layer.head_size)

    @property
    def hidden_states(self) -> Tensor:
        """[pages, PAGE, hidden]. The float32 states that an encoder keeps in its input's pages between two passes."""
        own = self.pages.narrow(1, self.layout.hidden_offset(layer_items), PAGE * self.layout.hidden_bytes // 2)
        return own.view(torch.float32).view(len(own), PAGE, -1)

    def page_parts(self, page: int, host: memoryview) -> list[tuple[Tensor, Tensor]]:
        """Pair the bytes of a page's KV, and those of its tokens' ids, with their places in the host's copy."""
        parts = [by_page[page].view(torch.uint8) for by_page in (self.pages, self.token_ids.view(-1, PAGE))]
        places = torch.frombuffer(host, dtype=torch.uint8).split([len(part) for part in parts])
        return list(zip(parts, places, strict=True))

    def keep(self, count: int, moves: Mapping[int, int]) -> None:
        for old, new in moves.items():
            for by_page in (self.pages, self.token_ids.view(-1, PAGE)):
                by_page[new] = by_page[old]
        self._release(count * self._page_bytes)


@dataclass(kw_only=True)
class StaticBuffers:
    """Everything that each pass over a model uses. Graphs hold the addresses of these tensors."""

    sizes: Sizes
    kernels: Kernels
    group: Group
    dtype: torch.dtype
    weights: TorchWeights
    kv: TorchKvCache
    states: TorchStates
    page_tables: Tensor
    embeddings: Tensor
    deepstack: Tensor
    """The step's DeepStack features. A last row of zeros serves the tokens that have none."""
    previous_tokens: Tensor
    """The token sampled from each row of the previous step's logits."""
    logits: Tensor
    loras: TorchLoras | None


@dataclass
class Forward:
    """One pass over a model's body or head, or some of the passes of an encoder or a vision tower."""

    buffers: StaticBuffers
    on_launch: Callable[[str], None]
    """This is called with each operation's name, once the operation has been launched."""
    batch: TorchBatch
    _cos_sin: dict[Rotary, Tensor] = field(default_factory=dict)
    _query_factors: dict[QueryScaling, Tensor] = field(default_factory=dict)
    _live: Tensor | None = None

    def run_encoder(self, encoder: Encoder, passes: range) -> None:
        """Run an `EncoderBatch`. Each pass ends with its sum, so it takes the same kernels wherever a batch begins."""
        h = self.load_hidden_states() if passes.start else encoder.first_pass(self).summed()
        for index in range(max(passes.start, 1), passes.stop):
            h = encoder.later_pass(self, index, TorchValue(h)).summed()
        if passes.stop < encoder.passes:
            self.save_hidden_states(h)

    def load_hidden_states(self) -> Tensor:
        """Return the rows as an encoder's or a tower's earlier pass left them."""
        return self.buffers.kv.hidden_states[self._encoder_places]

    def save_hidden_states(self, h: Tensor) -> None:
        self.buffers.kv.hidden_states[self._encoder_places] = h

    def embed_tokens(self, table: Linear, embeds_scale: float = 1.0) -> TorchValue:
        buffers = self.buffers
        batch = self.batch
        ids = self._token_ids()
        is_token = batch.embedded < 0
        # An encoder's slots in this group lie somewhere in its inputs' pages, whose token ids nothing reads.
        buffers.kv.token_ids[batch.slots[HISTORY_GROUP]] = ids.int()
        looked_up = _scale_in_place(self._look_up(table, ids.clamp(min=0)), table.scale)
        embeds = _scale_in_place(buffers.embeddings[batch.embedded], embeds_scale)
        rows = torch.where(is_token[:, None], looked_up, embeds)
        self.on_launch(f"{name_of(*table.weights)}: look-up")
        return TorchValue(rows)

    def embed_positions(self, table: Linear, residual: TorchValue) -> TorchValue:
        return self._add_rows(table, self.batch.positions, residual)

    def embed_segments(self, table: Linear, residual: TorchValue) -> TorchValue:
        return self._add_rows(table, self.batch.segments, residual)

    def embed_again(self, table: Linear, stand_in: int, residual: TorchValue) -> TorchValue:
        ids = torch.where(self.batch.embedded < 0, self._token_ids(), stand_in)
        rows = _scale_in_place(self._look_up(table, ids), table.scale)
        rows += residual.summed()
        self.on_launch(f"{name_of(*table.weights)}: look-up")
        return TorchValue(rows)

    def add_deepstack(self, x: TorchValue, level: int, levels: int) -> TorchValue:
        features = self.buffers.deepstack.chunk(levels, 1)[level][self.batch.deepstack]
        self.on_launch(f"DeepStack level {level}")
        return TorchValue(x.summed(), features)

    def multiply(self, x: TorchValue, factors: TorchValue, first_column: int) -> TorchValue:
        own = factors.summed().narrow(1, first_column, x.rows.shape[1])
        out = torch.mul(x.summed(), own, out=self._new(x.rows))
        self.on_launch("elementwise product")
        return TorchValue(out)

    def scale(self, x: TorchValue, factor: Weight) -> TorchValue:
        out = x.summed() * self.buffers.weights.vectors[factor]
        self.on_launch(factor.name)
        return TorchValue(out)

    def clamp(self, parts: Sequence[tuple[TorchValue, Clamp]]) -> TorchValue:
        vectors = self.buffers.weights.vectors
        results = []
        for x, layer in parts:
            clamped = x.summed().clamp(vectors[layer.low], vectors[layer.high]).to(self.buffers.dtype)
            if layer.activation != Activation.NONE:
                self.buffers.kernels.activate(clamped, clamped, layer.activation)
            results.append(clamped)
        out = torch.cat(results, 1)
        self.on_launch(name_of(*(layer.low for _, layer in parts)))
        return TorchValue(out)

    def standardize(self, x: TorchValue, layer: Standardization) -> TorchValue:
        vectors = self.buffers.weights.vectors
        rows = x.summed().float() * layer.factor
        if layer.bias and layer.scale:
            rows = (rows - vectors[layer.bias]) * vectors[layer.scale]
        out = self._new(rows)
        self.buffers.kernels.norm(out, None, rows, None, NormWeights(rows.new_ones(rows.shape[1]), None, layer.eps))
        self.on_launch("standardization")
        return TorchValue(out)

    def norm(self, x: TorchValue, layer: Norm, residual: TorchValue | None = None) -> TorchValue:
        joins_stream = residual or layer in self.buffers.sizes.stream_norms
        out = torch.empty_like(x.rows, dtype=torch.float32) if joins_stream else self._new(x.rows)
        total = None if x.added is None else torch.empty_like(x.rows)

        def runs(rows: Tensor) -> Tensor:
            return rows.view(-1, *layer.gain.shape)

        sums, added = (None if each is None else runs(each) for each in (total, x.added))
        self.buffers.kernels.norm(runs(out), sums, runs(x.rows), added, self.buffers.weights.norms[layer])
        if total is not None:
            x.rows = total
            x.added = None
        self.on_launch(name_of(layer.gain))
        return TorchValue(residual.summed(), out) if residual else TorchValue(out)

    def linear(
        self, x: TorchValue, layer: Linear, residual: TorchValue | None = None, norm: Norm | None = None
    ) -> TorchValue:
        x = self.norm(x, norm) if norm else x
        buffers = self.buffers
        parts = buffers.weights.linears[layer.stored]
        rows = buffers.group.gather_input(x.summed().to(buffers.dtype), layer)
        is_logits = layer is buffers.sizes.logits_layer
        is_gathered = isinstance(layer, GatheredLinear)
        if is_logits and not is_gathered:
            out = buffers.logits[: len(rows)]
        else:
            dtype = torch.float32 if is_logits or layer.weights[0].exact else buffers.dtype
            out = rows.new_empty((len(rows), parts[-1].columns.stop), dtype=dtype)
        for part in parts:
            buffers.kernels.linear(out[:, part.columns], rows, part.matrix, part.bias, buffers.sizes.invariant)
        adapters = buffers.loras.operands(layer, len(rows)) if buffers.loras else None
        if adapters:
            buffers.kernels.adapt(out, rows, adapters)
        scale = layer.scale
        if layer.gated or layer.activation != Activation.NONE:
            product = out
            out = self._new(product, layer.stored.outputs)
            buffers.kernels.activate(out, product, layer.activation, scale)
            scale = 1
        out = buffers.group.gather_output(out, layer)
        if is_logits and is_gathered:
            out = buffers.logits[: len(rows)].copy_(out)
        if layer.cap:
            out.mul_(scale / layer.cap).tanh_()
        elif residual and scale > 1 and out.dtype == torch.float16:
            out = out.float()  # The scaled result may be beyond float16's range.
        _scale_in_place(out, layer.cap or scale)
        self.on_launch(name_of(*layer.weights))
        return TorchValue(residual.summed(), out) if residual else TorchValue(out)

    def experts(
        self,
        x: TorchValue,
        logits: TorchValue,
        layer: Experts,
        shared: TorchValue | None = None,
        residual: TorchValue | None = None,
    ) -> TorchValue:
        buffers = self.buffers
        experts = ExpertsPass(layer, buffers.kernels, buffers.weights, buffers.group, buffers.sizes.invariant)
        rows = x.summed().to(buffers.dtype)
        out = experts.run(rows, logits.summed(), self._live_rows(rows), shared.summed() if shared else None)
        self.on_launch(name_of(*layer.first.weights, *layer.last.weights))
        return TorchValue(residual.summed(), out) if residual else TorchValue(out)

    def convolve(self, projected: TorchValue, layer: Convolution) -> TorchValue:
        buffers = self.buffers
        out = self._new(projected.rows, layer.channels)
        states = buffers.states.operands(layer, buffers.kv.pages, len(out))
        buffers.kernels.convolve(out, projected.rows, layer, buffers.weights.vectors, states)
        self.on_launch(f"layer {layer.layer}: convolution")
        return TorchValue(out)

    def scan(self, convolved: TorchValue, projected: TorchValue, layer: Scan) -> TorchValue:
        buffers = self.buffers
        out = self._new(projected.rows, layer.width)
        scanned = torch.empty_like(out, dtype=torch.float32)
        states = buffers.states.operands(layer, buffers.kv.pages, len(out))
        buffers.kernels.scan(scanned, convolved.rows, projected.rows, layer, buffers.weights.vectors, states)
        self.on_launch(f"layer {layer.layer}: scan")
        buffers.kernels.gated_norm(out, scanned, projected.rows, layer, buffers.weights.vectors[layer.gain])
        self.on_launch(f"layer {layer.layer}: gated norm")
        return TorchValue(out)

    def write_kv(self, kv: TorchValue, layer: Attention) -> None:
        table, stored = self.buffers.kv.locate(layer)
        operands = self._operands(replace(layer, heads=0, kv_source=KvSource.PROJECTED))
        self.buffers.kernels.write_kv(kv.rows[:, :0], stored, kv.rows, self.batch.slots[table], operands)
        self.on_launch(f"layer {layer.layer}: KV write")

    def attention(self, qkv: TorchValue, layer: Attention) -> TorchValue:
        buffers = self.buffers
        batch = self.batch
        queries = self._new(qkv.rows, layer.heads * layer.head_size)
        out = self._new(queries)
        operands = self._operands(layer)
        table, kv = buffers.kv.locate(layer)
        if table == len(buffers.kv.layout.groups):
            batch = batch._replace(last_visible=batch.last_encoded)
        if layer.radius is not None:
            batch = batch._replace(last_visible=torch.minimum(batch.last_visible, batch.positions + layer.radius))
        buffers.kernels.write_kv(queries, kv, qkv.rows, batch.slots[table], operands)
        self.on_launch(f"layer {layer.layer}: rotary and KV write")
        buffers.kernels.attend(out, queries, kv, batch, buffers.page_tables, batch.table_origins[table], operands)
        if layer.gated:
            gates = qkv.rows[:, : layer.first_key].view(len(out), layer.heads, 2, layer.head_size)[:, :, 1]
            out.view(gates.shape).mul_(torch.sigmoid(gates, out=queries.view(gates.shape)))
        self.on_launch(f"layer {layer.layer}: attention")
        return TorchValue(out)

    def _operands(self, layer: Attention) -> AttentionOperands:
        weights = self.buffers.weights
        bias = layer.position_bias
        return AttentionOperands(
            layer=layer,
            group=self.buffers.kv.layout.queries_per_kv_head,
            cos_sin=self._angles(layer.rotary) if layer.rotary else None,
            query_norm=weights.norms[layer.query_norm] if layer.query_norm else None,
            key_norm=weights.norms[layer.key_norm] if layer.key_norm else None,
            query_factors=self._factors(layer.query_scaling) if layer.query_scaling else None,
            sinks=weights.vectors[layer.sinks] if layer.sinks else None,
            biases=weights.biases.get(bias),
            slopes=weights.slopes[bias] if isinstance(bias, Alibi) else None,
        )

    @cached_property
    def _encoder_places(self) -> tuple[Tensor, Tensor]:
        """The page of each of an encoder's rows, and its slot within that page."""
        slots = self.batch.slots[-1]
        return slots // PAGE, slots % PAGE

    def _add_rows(self, table: Linear, ids: Tensor, residual: TorchValue) -> TorchValue:
        rows = self._look_up(table, ids.clamp(max=table.outputs - 1))
        self.on_launch(f"{name_of(*table.weights)}: look-up")
        return TorchValue(residual.summed(), rows)

    def _look_up(self, table: Linear, ids: Tensor) -> Tensor:
        if isinstance(table, GatheredLinear):  # Each rank has a run of the rows, and one of them has the right row.
            share = table.stored.outputs
            candidates = self.buffers.group.all_gather(self._look_up(table.stored, ids % share))
            return candidates[ids // share, torch.arange(len(ids), device=ids.device)]
        [part] = self.buffers.weights.linears[table.stored]
        if not isinstance(part.matrix, PackedMatrix):
            return part.matrix[ids].float()
        rows = ids.new_empty((len(ids), table.inputs), dtype=torch.float32)
        self.buffers.kernels.look_up(rows, part.matrix, ids)
        return rows

    def _live_rows(self, rows: Tensor) -> Tensor:
        """Return which rows are not padding. A pass over the head has no batch, so all of its rows count."""
        if self._live is None and len(self.batch.ids):
            self._live = self.batch.slots[HISTORY_GROUP] != self.buffers.kv.spare_slot
        elif self._live is None:
            self._live = rows.new_ones(len(rows), dtype=torch.bool)
        return self._live

    def _token_ids(self) -> Tensor:
        batch = self.batch
        return torch.where(batch.followed < 0, batch.ids, self.buffers.previous_tokens[batch.followed].clamp(min=0))

    def _factors(self, scaling: QueryScaling) -> Tensor:
        if scaling not in self._query_factors:
            periods = self.batch.positions // scaling.period
            self._query_factors[scaling] = 1 + scaling.beta * periods.float().log1p()
        return self._query_factors[scaling]

    def _angles(self, rotary: Rotary) -> Tensor:
        if rotary not in self._cos_sin:
            batch = self.batch
            weights = self.buffers.weights
            positions = batch.rotary_positions.T[:, weights.axes[rotary]] if rotary.axes else batch.positions[:, None]
            angles = positions * weights.frequencies[rotary]
            self._cos_sin[rotary] = torch.cat([angles.cos(), angles.sin()], 1) * rotary.magnitude
        return self._cos_sin[rotary]

    def _new(self, like: Tensor, width: int | None = None) -> Tensor:
        return like.new_empty((len(like), width or like.shape[1]), dtype=self.buffers.dtype)


def _scale_in_place(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)
