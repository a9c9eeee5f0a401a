"""What the Triton kernels must do, on a card and in the interpreter alike."""

import itertools

import torch
import torch.nn.functional as F

from selfright.engine.device.forward_batch import CrossSegment, ForwardBatch, Segment
from selfright.engine.kernels.attention_check import relative_error
from selfright.engine.kernels.attention_step import AttentionStep
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.cuda.attention import TritonAttention
from selfright.engine.kernels.cuda.linear import INVARIANT
from selfright.engine.models.graphs import DecodeGraphs
from support.decoders import load, spec_of

TOLERANCES = {torch.float32: 1e-5, torch.float16: 0.003, torch.bfloat16: 0.02}
UNLIKE_LAYERS = [
    spec_of(4, 2, 16, window=20)._replace(group=1),
    spec_of(8, 1, 32),
    spec_of(4, 4, 24)._replace(value_dim=16),
    spec_of(4, 2, 16, window=20)._replace(shares=0, group=1),
    spec_of(4, 2, 16)._replace(soft_cap=0.5),
    spec_of(2, 1, 8, window=9)._replace(sinks=(1.0, 2.0), group=1),
]


def noise(*sizes, seed=0):
    return torch.randn(*sizes, generator=torch.Generator().manual_seed(seed))


def attention_by_definition(spec, query, keys, values):
    """Of one row, in float64, to the keys that it sees."""
    groups = spec.num_kv_heads, -1
    scores = torch.einsum("hgd,khd->khg", query.double().unflatten(0, groups), keys.double())
    scores = scores.flatten(1) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
    if spec.sinks:
        scores = torch.cat([scores, torch.tensor([spec.sinks])])
    weights = scores.softmax(0)[: len(keys)].unflatten(1, groups)
    return torch.einsum("khg,khd->hgd", weights, values.double()).flatten(0, 1)


class PagedSequence:
    """Its pages are out of order, in a pool whose other slots all hold NaN."""

    def __init__(self, backend, spec, length, page_size, dtype, device):
        num_pages = -(-length // page_size)
        self.spec, self.pages = spec, list(range(num_pages, 0, -1))
        self.attention = backend.with_new_pool([spec], num_pages + 1, page_size, dtype, device)
        self.queries = noise(length, spec.num_heads, spec.head_dim).to(dtype)
        self.keys, self.values = noise(2, length, spec.num_kv_heads, spec.head_dim, seed=1).to(dtype)
        pool = self.attention.pool
        pool.storage.fill_(torch.nan)
        slots = pool.locate([Segment(self.pages, 0, length)]).unbind()
        pool.write(0, slots, self.keys.to(device), self.values.to(device))

    def attend(self, *chunks):
        """One step of these ranges of positions. Gives each position's row."""
        metadata = self.attention.metadata([Segment(self.pages, each.start, each.stop) for each in chunks])
        positions = list(itertools.chain(*chunks))
        queries = self.queries[positions].to(self.attention.pool.device)
        return dict(zip(positions, self.attention.attend(0, metadata, queries).cpu(), strict=True))

    def error(self, rows, seen=None):
        """Without `seen`, attention is causal."""
        wanted = []
        for at in rows:
            keys = seen or slice(max(0, at + 1 - (self.spec.window or at + 1)), at + 1)
            wanted.append(
                attention_by_definition(self.spec, self.queries[at], self.keys[keys], self.values[keys])
            )
        return relative_error(torch.stack(list(rows.values())).flatten(1), torch.stack(wanted).flatten(1))


def check_attention(spec, length, page_size, dtype, device):
    """A mixed step is right, and a row's bits are the same in a prompt, in another chunk and in a decode."""
    sequence = PagedSequence(TritonAttention, spec, length, page_size, dtype, device)
    middle, end = length // 2, length - 1
    mixed = sequence.attend(range(length - 21, length), range(middle, middle + 1), range(19))
    assert sequence.error(mixed) < TOLERANCES[dtype]
    again = sequence.attend(range(1), range(end, length), range(middle - 1, middle + 1), range(end - 6, end))
    for at in mixed.keys() & again.keys():
        assert torch.equal(mixed[at], again[at]), f"position {at} depends on its step"


def check_unlike_layers(backend, specs, dtype, device):
    """Two chunks and a decode. By then the group with windows has given back its first page."""
    attention, pages, length = backend.with_new_pool(specs, 7, 32, dtype, device), [3, 1, 2], 70
    attention.pool.storage.fill_(torch.nan)
    layers = [
        (
            noise(length, spec.num_heads, spec.head_dim, seed=layer).to(dtype),
            noise(length, spec.num_kv_heads, spec.head_dim, seed=layer + 10).to(dtype),
            noise(length, spec.num_kv_heads, spec.value_width, seed=layer + 20).to(dtype),
        )
        for layer, spec in enumerate(specs)
    ]
    for start, stop, windowed in ((0, 40, [6, 4, 5]), (40, 69, [6, 4, 5]), (69, 70, [0, 4, 5])):
        segment = Segment(pages, start, stop, other_pages=[windowed])
        step = AttentionStep(attention, ForwardBatch([segment], [], [] if start else pages + windowed))
        for layer, spec in enumerate(specs):
            got = step.attend(layer, *(each[start:stop].to(device) for each in layers[layer]))
            _, keys, values = layers[layer if spec.shares is None else spec.shares]
            for at in range(start, stop):
                seen = slice(max(0, at + 1 - (spec.window or length)), at + 1)
                wanted = attention_by_definition(spec, layers[layer][0][at], keys[seen], values[seen])
                assert relative_error(got[at - start], wanted) < TOLERANCES[dtype]


def check_linear(num_rows, num_inputs, num_outputs, dtype, device):
    rows, weight, bias = (
        each.to(dtype)
        for each in (noise(num_rows, num_inputs), noise(num_outputs, num_inputs, seed=1), noise(num_outputs))
    )
    multiply = INVARIANT.prepare(weight.to(device), bias.to(device))
    product = multiply(rows.to(device))
    assert (
        relative_error(product, F.linear(rows.double(), weight.double(), bias.double())) < TOLERANCES[dtype]
    )
    for some in (slice(num_rows - 1, num_rows), slice(3, 10)):
        assert torch.equal(multiply(rows[some].to(device)), product[some])


def check_replay_is_exact(name, dtype, device):
    """With --batch-invariant, decodes by a graph, beside another sequence, give the logits of one prompt."""
    model = load(name, TritonAttention, device, 32, dtype=dtype, batch_invariant=True)[0]
    graphs, length = DecodeGraphs(model, max_rows=3, max_keys=64, max_image_keys=64), 40
    graphs._buckets = [3]
    assert graphs.capture(KernelChecks(device))
    inputs = noise(length, model.shape.hidden_size).to(device, model.dtype)

    def step(*chunks):
        """The first chunk's logits. Under cross-attention, its sequence has an image."""
        first, positions = chunks[0], [at for each in chunks for at in range(each.start, each.stop)]
        cross, images = [], []
        if model.cache.cross_attention:
            cross = [CrossSegment(0, first.stop - first.start, [2, 1], 0, 40, False)]
            images = [] if first.start else [Segment([2, 1], 0, 40)]
        batch = ForwardBatch(list(chunks), [positions], [], cross, images)
        hidden = graphs.run(batch, inputs[positions], inputs[:40].flip(1) if images else None)
        return model.logits(hidden)[: first.stop - first.start]

    pages = [4, 2]
    stepwise = [step(Segment(pages, 0, 37), Segment([5], 0, 3))]
    stepwise += [step(Segment(pages, 37, 39), Segment([5], 3, 4)), step(Segment(pages, 39, length))]
    assert torch.equal(torch.cat(stepwise), step(Segment([6, 7], 0, length)))
