"""Hugging Face models, built from configs with random weights, give the same losses as a plain PyTorch loop."""

import copy
import importlib

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from hil.errors import InputError
from hil.learning.batches import BatchSchedule
from tests.hil.learning.support import create_federation, train_rounds

pytestmark = pytest.mark.slow

PAD_TOKEN_ID = 19
LEARNING_RATE = 0.5
LLAMA_SIZES = {
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": PAD_TOKEN_ID,
    "initializer_range": 0.3,
}
SEQUENCES = [(torch.arange(3 + index % 4) + 5 * index) % PAD_TOKEN_ID for index in range(14)]


@pytest.fixture
def transformers():
    """The library. Every worker would spend seconds on a module-level import."""
    return importlib.import_module("transformers")


def collate_samples(samples):
    def pad_rows(rows, value):
        return pad_sequence(rows, batch_first=True, padding_value=value)

    input_ids = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": pad_rows(input_ids, PAD_TOKEN_ID),
        "attention_mask": pad_rows(list(map(torch.ones_like, input_ids)), 0),
        "labels": pad_rows([sample["labels"] for sample in samples], -100),
    }


def run_plain_loop(model, samples, schedule: BatchSchedule, round_count):
    """Return the test loss after each round of FedAvg with exact sums, on the batches of `schedule`."""
    shared_model, losses = copy.deepcopy(model), []
    for round_index in range(1, round_count + 1):
        weighted_parameters = []
        for cohort in schedule.draw_cohorts(round_index):
            for position, sender in enumerate(cohort.senders):
                local_model = copy.deepcopy(shared_model).train()
                parameters = [parameter for parameter in local_model.parameters() if parameter.requires_grad]
                optimizer = torch.optim.SGD(parameters, LEARNING_RATE)
                for step_rows in cohort.split_batches():
                    optimizer.zero_grad()
                    local_model(**collate_samples([samples[row] for row in step_rows[position]])).loss.backward()
                    optimizer.step()
                weighted_parameters.append([schedule.sizes[sender] / len(samples) * entry for entry in parameters])
        trainable = [parameter for parameter in shared_model.parameters() if parameter.requires_grad]
        with torch.no_grad():
            for parameter, terms in zip(trainable, zip(*weighted_parameters, strict=True), strict=True):
                parameter.copy_(sum(terms))
            losses.append(shared_model.eval()(**collate_samples(samples)).loss.item())
    return losses


def assert_losses_match_plain_loop(create_model, samples, data_set):
    federation = create_federation(create_model, (data_set, data_set), batch_size=4, local_steps=2)
    expected = run_plain_loop(federation.model, samples, federation.schedule, 3)
    initial_loss = federation.evaluate().loss
    actual = [train_rounds(federation, 1, index, LEARNING_RATE).evaluate().loss for index in (1, 2, 3)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert actual[-1] < 0.95 * initial_loss
    return federation


@pytest.mark.parametrize(("task_type", "uses_loader"), [("CAUSAL_LM", False), ("CAUSAL_LM", True), (None, False)])
def test_lora_on_a_causal_model_gives_the_losses_of_a_plain_loop(transformers, task_type, uses_loader):
    import peft

    def create_model():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_SIZES))
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type=task_type, r=2, target_modules=["q_proj", "v_proj"])
        )

    samples = [{"input_ids": tokens, "labels": tokens} for tokens in SEQUENCES]
    data_set = DataLoader(samples, len(samples), collate_fn=collate_samples) if uses_loader else samples
    federation = assert_losses_match_plain_loop(create_model, samples, data_set)
    assert federation.parameter_count == 2 * 2 * 2 * 16
    correct_mask = [federation.model(tokens[None]).logits[0, :-1].argmax(1) == tokens[1:] for tokens in SEQUENCES]
    assert federation.evaluate().accuracy == pytest.approx(torch.cat(correct_mask).double().mean().item())


def test_an_encoder_decoder_model_gives_the_losses_of_a_plain_loop(transformers):
    def create_model():
        sizes = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, dropout_rate=0, pad_token_id=PAD_TOKEN_ID, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)

    samples = [{"input_ids": tokens, "labels": tokens[1:] % 4} for tokens in SEQUENCES]
    federation = assert_losses_match_plain_loop(create_model, samples, samples)
    batch = collate_samples(samples)
    correct_mask = (federation.model(**batch).logits.argmax(2) == batch["labels"])[batch["labels"] >= 0]
    assert federation.evaluate().accuracy == pytest.approx(correct_mask.double().mean().item())


@pytest.mark.parametrize("loss", ["cross_entropy", torch.nn.CrossEntropyLoss()])
def test_a_classifier_that_reads_the_last_token_gets_its_own_padding_token(transformers, loss):
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**LLAMA_SIZES))
    samples = [(tokens, index % 2) for index, tokens in enumerate(SEQUENCES)]
    expected = np.mean([model(tokens[None], labels=torch.tensor([label])).loss.item() for tokens, label in samples])
    assert create_federation(model, (samples, samples), loss=loss).evaluate().loss == pytest.approx(expected, rel=1e-5)


def test_a_custom_loss_may_use_the_loss_of_the_model(transformers):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_SIZES))
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in SEQUENCES]
    actual = create_federation(model, (samples, samples), loss=lambda outputs, labels: 2 * outputs.loss).evaluate().loss
    assert actual == pytest.approx(2 * model(**collate_samples(samples)).loss.item())


def test_an_unshifted_loss_on_a_causal_model_is_rejected(transformers):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_SIZES))
    with pytest.raises(InputError, match="same as input_ids"):
        create_federation(model, ((SEQUENCES, SEQUENCES),) * 2, loss=torch.nn.CrossEntropyLoss())


def test_a_decoder_receives_the_labels_with_a_custom_loss(transformers):
    """Without labels, BART would silently build the decoder's inputs from `input_ids`."""
    sizes = {
        f"{part}_{size}": 1 for part in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BartConfig(**sizes, vocab_size=20, d_model=8, pad_token_id=PAD_TOKEN_ID, init_std=0.3)
    model = transformers.BartForConditionalGeneration(config).eval()
    samples = [{"input_ids": tokens, "labels": tokens.flip(0)} for tokens in SEQUENCES]
    actual = create_federation(model, (samples, samples), loss=torch.nn.CrossEntropyLoss()).evaluate().loss
    assert actual == pytest.approx(model(**collate_samples(samples)).loss.item())
