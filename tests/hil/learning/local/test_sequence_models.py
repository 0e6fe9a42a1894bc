"""Compares the stacked trainer with `torch.optim` on embeddings, recurrent layers and attention."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from hil.learning import arrays
from hil.learning.local.stacked import gradients, linear, matmul, trainer
from hil.learning.local.stacked.operations import STACKED_OPERATIONS
from hil.learning.local.stacked.recurrent import recurrence
from tests.cuda import parametrize_torch_device
from tests.hil.learning.local.support import (
    CLASS_COUNT,
    LABELS,
    TRAINING_SETTINGS,
    FunctionModule,
    assert_matches_reference,
)
from tests.hil.learning.support import create_federation

TOKEN_COUNT, LENGTH, WIDTH = 9, 5, 8
_generator = torch.Generator().manual_seed(0)
LENGTHS = torch.randint(1, LENGTH + 1, (len(LABELS), 1), generator=_generator)
TOKENS = torch.randint(1, TOKEN_COUNT, (len(LABELS), LENGTH), generator=_generator) * (torch.arange(LENGTH) < LENGTHS)
"""Padded on the right with token 0."""
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:RNN module weights")]


class TextClassifier(nn.Module):
    """Classifies `encode(layers, embeddings, tokens)`, which has the batch as its first dimension."""

    def __init__(self, encode, embedding=None, **layers):
        super().__init__()
        self.encode, self.layers = encode, FunctionModule(None, **layers)
        self.embedding = embedding or nn.Embedding(TOKEN_COUNT, WIDTH, padding_idx=0)
        self.double()
        feature_count = encode(self.layers, self.embedding(TOKENS), TOKENS)[0].numel()
        self.head = nn.Linear(feature_count, CLASS_COUNT, dtype=torch.float64)

    def forward(self, tokens):
        return self.head(self.encode(self.layers, self.embedding(tokens), tokens).flatten(1))


def assert_stacked(model, **training):
    federation = assert_matches_reference(model, inputs=TOKENS, **training)
    assert federation.trainer["name"] == "stacked", federation.trainer


def create_future_mask(like, query_count=LENGTH):
    return torch.ones(query_count, LENGTH, dtype=torch.bool, device=like.device).triu(1)


RECURRENT_LAYERS = {
    "lstm": (nn.LSTM, nn.LSTMCell, {}),
    "gru": (nn.GRU, nn.GRUCell, {}),
    "tanh": (nn.RNN, nn.RNNCell, {}),
    "relu": (nn.RNN, nn.RNNCell, {"nonlinearity": "relu"}),
}


@parametrize_torch_device
@pytest.mark.parametrize("kind", RECURRENT_LAYERS)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries(
        {
            "hidden_size": st.sampled_from([4, 1, 5, 30]),
            "num_layers": st.sampled_from([2, 1, 3]),
            "bias": st.booleans(),
            "batch_first": st.booleans(),
            "bidirectional": st.booleans(),
        }
    ),
    st.sampled_from([0.3, 0.0]),
    st.sampled_from(["learned", "default"]),
    st.sampled_from([4, 1, 5]),
    TRAINING_SETTINGS,
)
def test_recurrent_layers_match_the_reference(device, kind, arguments, dropout, initial_state, batch_size, training):
    layer_class, _, kind_arguments = RECURRENT_LAYERS[kind]

    def encode(self, x, _):
        self.inner.flatten_parameters()
        states = tuple(self.states.repeat(1, 1, len(x), 1).unbind())
        states = None if initial_state == "default" else states if kind == "lstm" else states[0]
        output, states = self.inner(x if self.inner.batch_first else x.transpose(0, 1), states)
        output = F.dropout(output, dropout, self.training)
        final_states = torch.cat(states) if kind == "lstm" else states
        outputs = output if self.inner.batch_first else output.transpose(0, 1)
        return torch.cat([outputs.flatten(1), final_states.transpose(0, 1).flatten(1)], 1)

    def create_model():
        layer = layer_class(WIDTH, dropout=dropout * (arguments["num_layers"] > 1), **arguments, **kind_arguments)
        states = torch.randn(2, layer.num_layers * (1 + layer.bidirectional), 1, layer.hidden_size)
        return TextClassifier(encode, inner=layer, states=nn.Parameter(states, initial_state == "learned"))

    assert_stacked(create_model, device=device, batch_size=batch_size, **training)


@parametrize_torch_device
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", RECURRENT_LAYERS)
def test_recurrent_cells_match_the_reference(device, kind, bias):
    def encode(self, x, _):
        states = None
        for step_inputs in x.unbind(1):
            states = self.cell(step_inputs, states)
        return states[0] if kind == "lstm" else states

    _, cell_class, arguments = RECURRENT_LAYERS[kind]
    assert_stacked(lambda: TextClassifier(encode, cell=cell_class(WIDTH, 4, bias, **arguments)), device=device)


@parametrize_torch_device
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries(
        {
            "num_heads": st.sampled_from([2, 1, 4]),
            "dropout": st.sampled_from([0.3, 0.0]),
            "bias": st.booleans(),
            "batch_first": st.booleans(),
        }
    ),
    st.fixed_dictionaries({"need_weights": st.booleans(), "average_attn_weights": st.booleans()}),
    st.sampled_from(["self", "cross", "other width"]),
    st.sampled_from(["none", "future", "causal hint", "for each head"]),
    st.booleans(),
)
def test_multi_head_attention_matches_the_reference(device, arguments, call_arguments, keys, mask, masks_padding):
    def encode(self, x, tokens):
        query_count = LENGTH if keys == "self" else 3
        attn_mask = None if mask == "none" else create_future_mask(x, query_count)
        padding_mask = tokens == 0
        if mask == "for each head":
            attn_mask = x[:, :query_count, :LENGTH].repeat(self.inner.num_heads, 1, 1)
            padding_mask = x[..., 0].detach()
        query = x[:, :query_count]
        query, x = (query, x) if self.inner.batch_first else (query.transpose(0, 1), x.transpose(0, 1))
        key = query if keys == "self" else x[..., : self.inner.kdim]
        output, weights = self.inner(
            query,
            key,
            key,
            padding_mask if masks_padding else None,
            attn_mask=attn_mask,
            is_causal=mask == "causal hint",
            **call_arguments,
        )
        output = F.dropout(output, 0.2, self.training)
        output = (output if self.inner.batch_first else output.transpose(0, 1)).flatten(1)
        return output if weights is None else torch.cat([output, weights.flatten(1)], 1)

    key_width = 3 if keys == "other width" else None
    assert_stacked(
        lambda: TextClassifier(encode, inner=nn.MultiheadAttention(WIDTH, kdim=key_width, vdim=key_width, **arguments)),
        device=device,
    )


@parametrize_torch_device
@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries(
        {
            "dropout": st.sampled_from([0.1, 0.0]),
            "activation": st.sampled_from(["relu", "gelu"]),
            "batch_first": st.booleans(),
            "norm_first": st.booleans(),
        }
    ),
    st.booleans(),
    st.booleans(),
    TRAINING_SETTINGS,
)
def test_transformer_encoders_match_the_reference(device, arguments, masks_future, masks_padding, training):
    def encode(self, x, tokens):
        masks = create_future_mask(x) if masks_future else None, tokens == 0 if masks_padding else None
        if arguments["batch_first"]:
            return self.inner(x, *masks)
        return self.inner(x.transpose(0, 1), *masks).transpose(0, 1)

    def create_model():
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, **arguments)
        return TextClassifier(encode, inner=nn.TransformerEncoder(layer, 2))

    assert_stacked(create_model, device=device, **training)


def split_heads(x):
    """Return a query, a key and a value, each (batch_size, 2, LENGTH, WIDTH / 2)."""
    heads = x.view(len(x), LENGTH, 2, -1).transpose(1, 2)
    return heads, heads.roll(1, -1), heads.tanh()


def attend(x, **arguments):
    return F.scaled_dot_product_attention(*split_heads(x), **arguments)


def attend_with_matmul(_, x, tokens):
    query, key, value = split_heads(x)
    scores = torch.matmul(query, key.transpose(-2, -1)) / math.sqrt(query.size(-1))
    scores = scores.masked_fill(create_future_mask(x) | (tokens == 0)[:, None, None], -math.inf)
    return F.dropout(F.softmax(scores, dim=-1), 0.2) @ value


def attend_with_shared_keys(_, x, __):
    query, key, value = split_heads(x)
    return F.scaled_dot_product_attention(query, key[:, :1], value[:, :1], enable_gqa=True)


def add_sinusoids(_, x, __):
    encoding = torch.zeros(LENGTH, WIDTH, device=x.device)
    encoding[:, ::2] = torch.arange(LENGTH, device=x.device).unsqueeze(1).sin()
    return x + encoding


ENCODERS = {
    "causal": lambda _, x, __: attend(x, is_causal=True, scale=0.7),
    "attention dropout": lambda _, x, __: attend(x, dropout_p=0.3),
    "padding mask": lambda _, x, tokens: attend(x, attn_mask=(tokens != 0)[:, None, None]),
    "queries without keys": lambda _, x, tokens: attend(x, attn_mask=(tokens > 6)[:, None, None]),
    "learned offsets": lambda self, x, _: attend(x, attn_mask=self.matrix[:LENGTH, :LENGTH]),
    "shared keys": attend_with_shared_keys,
    "matmul": attend_with_matmul,
    "bmm": lambda _, x, __: torch.bmm(torch.bmm(x, x.mT).softmax(2), x),
    "baddbmm": lambda _, x, __: torch.baddbmm(x, x, x.mT @ x, beta=0.5, alpha=0.1),
    "einsum": lambda _, x, __: torch.einsum("bqk,bkd->bqd", torch.einsum("bqd,bkd->bqk", x, x).softmax(-1), x),
    "pooling by a vector": lambda self, x, _: ((x @ self.matrix[0]).softmax(1).unsqueeze(2) * x).sum(1),
    "matrix on each side": lambda self, x, _: self.matrix[:, :LENGTH] @ x @ self.matrix,
    "last token": lambda _, x, tokens: x[torch.arange(len(x), device=x.device), (tokens != 0).sum(1) - 1],
    "gathered token": lambda _, x, tokens: x.gather(1, tokens.clamp(max=LENGTH - 1)[..., None]),
    "one-hot": lambda self, x, tokens: x + F.one_hot(tokens, TOKEN_COUNT)[..., 1:].double() @ self.matrix,
    "sinusoids": add_sinusoids,
}


@parametrize_torch_device
@pytest.mark.parametrize("name", ENCODERS)
def test_functional_encoders_match_the_reference(device, name):
    assert_stacked(
        lambda: TextClassifier(ENCODERS[name], matrix=nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)), device=device
    )


@parametrize_torch_device
@pytest.mark.parametrize(
    "arguments", [{}, {"padding_idx": 3}, {"padding_idx": -1}, {"scale_grad_by_freq": True}, {"_freeze": True}], ids=str
)
def test_embeddings_match_the_reference(device, arguments):
    def create_model():
        embedding = nn.Embedding(TOKEN_COUNT, WIDTH, _weight=torch.randn(TOKEN_COUNT, WIDTH), **arguments)
        return TextClassifier(lambda _, x, __: x, embedding)

    assert_stacked(create_model, device=device)


@pytest.mark.parametrize("tokens", [[[4], [0]], [[0], [-1]]])
def test_a_token_out_of_range_does_not_read_the_table_of_another_device(tokens):
    with pytest.raises(IndexError):
        STACKED_OPERATIONS["embedding"](F.embedding, torch.tensor(tokens), torch.ones(2, 4, 3))


@parametrize_torch_device
def test_a_language_model_with_tied_weights_matches_the_reference(device):
    def predict_tokens(self, tokens):
        x = self.embedding(tokens) + self.positions(torch.arange(LENGTH, device=tokens.device))
        return F.linear(self.decoder(x, x, create_future_mask(x), tgt_is_causal=True), self.embedding.weight)

    def create_model():
        return FunctionModule(
            predict_tokens,
            embedding=nn.Embedding(TOKEN_COUNT, WIDTH),
            positions=nn.Embedding(LENGTH, WIDTH),
            decoder=nn.TransformerDecoderLayer(WIDTH, 2, 12, batch_first=True),
        ).double()

    def compute_loss(scores, labels):
        return F.cross_entropy(scores.mT, labels)

    assert_stacked(create_model, labels=TOKENS.roll(-1, 1), reference_loss=compute_loss, device=device)


def encode_packed(self, x, _):
    return self.inner(pack_padded_sequence(x, [LENGTH] * len(x), batch_first=True))[1][0]


def mutate_used_constant(_, x, __):
    scale = torch.ones(WIDTH)
    x = x + scale
    return x * scale.mul_(2)


UNSUPPORTED_MODELS = {
    "proj_size": lambda: TextClassifier(
        lambda self, x, _: self.inner(x)[0], inner=nn.LSTM(WIDTH, 4, batch_first=True, proj_size=2)
    ),
    "pack_padded_sequence": lambda: TextClassifier(encode_packed, inner=nn.GRU(WIDTH, 4)),
    "add_bias_kv": lambda: TextClassifier(
        lambda self, x, _: self.inner(x, x, x)[0], inner=nn.MultiheadAttention(WIDTH, 2, add_bias_kv=True)
    ),
    "add_zero_attn": lambda: TextClassifier(
        lambda self, x, _: self.inner(x, x, x)[0], inner=nn.MultiheadAttention(WIDTH, 2, add_zero_attn=True)
    ),
    "shapes depend": lambda: TextClassifier(lambda _, x, tokens: x * x[:, : (tokens != 0).sum(1).max()].mean()),
    "mul_": lambda: TextClassifier(mutate_used_constant),
}
"""By a part of the reason for the loop trainer."""


@pytest.mark.parametrize("reason", UNSUPPORTED_MODELS)
def test_unsupported_models_use_the_loop_trainer(reason):
    federation = assert_matches_reference(UNSUPPORTED_MODELS[reason], inputs=TOKENS)
    assert federation.trainer["name"] == "loop"
    assert reason in federation.trainer["reason"]


@pytest.mark.parametrize(
    ("layer_class", "device_count", "expected"), [(nn.LSTM, 3, "loop"), (nn.LSTM, 4, "stacked"), (nn.GRU, 2, "stacked")]
)
def test_a_long_lstm_needs_more_devices_to_be_stacked(layer_class, device_count, expected):
    model = FunctionModule(lambda self, x: self.inner(x)[0][:, -1], inner=layer_class(1, CLASS_COUNT, batch_first=True))
    data = (torch.ones(len(LABELS), 40, 1), LABELS)
    assert create_federation(model, (data, data), device_count).trainer["name"] == expected


def test_attention_over_long_sequences_uses_the_loop_trainer():
    model = FunctionModule(
        lambda self, x: self.head(F.scaled_dot_product_attention(x, x, x).mean((1, 2))), head=nn.Linear(1, CLASS_COUNT)
    )
    data = (torch.ones(len(LABELS), 1, 400, 1), LABELS)
    assert "attention scores" in create_federation(model, (data, data), batch_size=8).trainer["reason"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_stacked_encoder_with_a_padding_mask_has_the_test_loss_of_plain_pytorch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 12, batch_first=True), 1)
    model = TextClassifier(lambda self, x, tokens: self.inner(x, src_key_padding_mask=tokens == 0), inner=encoder)
    federation = create_federation(model, ((TOKENS, LABELS),) * 2)
    assert federation.trainer["name"] == "stacked"
    with torch.no_grad():
        expected = float(F.cross_entropy(model.eval()(TOKENS), LABELS))
    assert federation.evaluate().loss == pytest.approx(expected)


@pytest.mark.parametrize("kind", RECURRENT_LAYERS)
def test_the_gpu_code_path_matches_the_reference_on_cpu_tensors(monkeypatch, kind):
    for module in (arrays, gradients, linear, matmul, recurrence, trainer):
        monkeypatch.setattr(module, "as_array", torch.Tensor.detach)
    layer_class, _, arguments = RECURRENT_LAYERS[kind]
    assert_stacked(
        lambda: TextClassifier(
            lambda self, x, _: attend(self.inner(x)[0]), inner=layer_class(WIDTH, WIDTH, batch_first=True, **arguments)
        )
    )


def test_the_inputs_of_one_device_do_not_change_the_updates_of_the_others():
    def classify(self, x):
        return self.head(self.encoder(self.lstm(x)[0]).mean(1))

    model = FunctionModule(
        classify,
        lstm=nn.LSTM(2, WIDTH, 2, batch_first=True, dropout=0.2),
        encoder=nn.TransformerEncoderLayer(WIDTH, 2, 12, batch_first=True),
        head=nn.Linear(WIDTH, CLASS_COUNT),
    )
    inputs = torch.randn(3, 4, LENGTH, 2, generator=torch.Generator().manual_seed(0))

    def compute_updates(inputs):
        shards = [(shard, torch.arange(4) % CLASS_COUNT) for shard in inputs]
        federation = create_federation(model, (shards, shards[0]))
        assert federation.trainer["name"] == "stacked"
        return federation.train(1, 0.1).updates.dense()

    expected, actual = compute_updates(inputs), compute_updates(inputs * torch.tensor([1, -9, 1]).view(3, 1, 1, 1))
    np.testing.assert_array_equal(actual[[0, 2]], expected[[0, 2]])
    assert not np.allclose(actual[1], expected[1])
