"""Encoder-decoder models in every stage, and encoders as reward models, against the stock models."""

import pytest
import torch
import transformers
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import pipeline
from pipeline import UserError
from pipeline.data.group import Group, Response, Unusable, assistant, user
from pipeline.distributed.world import World
from pipeline.engine.files.saving import save
from pipeline.engine.files.source import locate
from pipeline.engine.loading import ModelLoader
from pipeline.engine.paths import FastPath
from pipeline.methods.sft import SftSettings
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Decoding, Request
from pipeline.tokenization.examples import encode_demonstration, encode_preference
from pipeline.tokenization.rows import response_rows
from tests import tiny
from tests.stages.test_outputs import EXCHANGE, card_lines, score

T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in [("layers", 1), ("ffn_dim", 32)]}
BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
FAMILIES = {
    "t5": T5,  # it scales the decoder's output
    "mt5": T5,
    "bart": BART | {"d_model": 32, "init_std": 0.2, "decoder_start_token_id": 1, "forced_eos_token_id": None},
    "roberta": BERT | {"intermediate_size": 64, "max_position_embeddings": 66},
    "bert": BERT | {"intermediate_size": 64},
    "distilbert": BERT | {"hidden_dim": 64},
}
WORDS = "yes no there hello What is so ? , . : User Assistant Where are my keys I can ' t know 0 1 2 3 4 5 6 7 8 9"


def saved(folder, family):
    names = ["<pad>", "</s>", "<unk>", "<s>", *WORDS.split()]
    backend = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Digits(True)])
    backend.decoder = decoders.WordPiece()
    form = "$A </s>" if "t5" in family else "<s> $A </s>"
    backend.post_processor = processors.TemplateProcessing(form, special_tokens=[("</s>", 1), ("<s>", 3)])
    ends = {"cls_token": "<s>", "sep_token": "</s>"} if "bert" in family else {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", **ends
    )
    ids = {"vocab_size": len(names), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
    loader = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(family, **FAMILIES[family], **ids))
    model.get_output_embeddings().weight.data *= 2.5  # a faint frozen head can never be sure of a token
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("t5"), "t5")


@pytest.fixture(scope="module")
def tuned(stage, t5):
    return stage("sft", t5, max_steps=40, learning_rate=1e-2)


@pytest.fixture(params=["t5", "mt5", "bart"])
def pair(request, tmp_path):
    base = saved(tmp_path / "base", request.param)
    settings, source = SftSettings(model=base, data="unused", out=tmp_path, device="cpu"), locate(str(base))
    loaded = ModelLoader(settings, World(settings)).trainable(source, settings, source.chat())
    for weight in loaded.parameters().values():
        weight.data += 0.02 * torch.randn_like(weight)
    save(loaded, source.chat(), tmp_path / "adapter")
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    return loaded, PeftModel.from_pretrained(stock, tmp_path / "adapter", is_trainable=True).eval()


def stock_logprobs(stock, prompt, response):
    labels = [3] * (stock.config.model_type == "bart") + response  # as BART's tokenizer begins a target
    logits = stock(input_ids=torch.tensor([prompt]), labels=torch.tensor([labels])).logits[0, -len(response) :]
    return logits.log_softmax(-1)[range(len(response)), response]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_values_and_gradients_are_the_stock_models_with_each_prompt_encoded_once(pair, checkpointing):
    loaded, stock = pair
    groups = [([5, 6, 7, 8, 1], [[9, 10, 1], [1], [11, 0, 12, 13]]), ([7, 1], [[9, 10, 1], [4, 4, 4, 4, 4, 1]])]
    shapes, loaded.backbone.plan.checkpointing = [], checkpointing
    loaded.backbone.model.get_encoder().register_forward_hook(lambda _, __, out: shapes.append(out[0].shape[:2]))
    ours = loaded.logprobs([row for group in groups for row in response_rows(*group)])
    theirs = torch.cat([stock_logprobs(stock, prompt, each) for prompt, responses in groups for each in responses])
    assert shapes == [(2, 5)]
    assert FastPath.HEAD in loaded.backbone.paths
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    ((ours + theirs) @ torch.linspace(-1, 2, len(ours))).backward()
    expected = {name: each.grad for name, each in stock.named_parameters() if each.requires_grad}
    assert len(expected) == len(loaded.parameters()) and any(".encoder." in name for name in expected)
    for name, gradient in expected.items():
        mine = loaded.parameters()[name.removeprefix("base_model.model.").replace(".default", "")].grad
        assert (mine - gradient).norm() <= 1e-4 * gradient.norm(), name


@torch.no_grad()
def test_samples_of_unequal_prompts_have_the_stock_models_probabilities(pair):
    loaded, stock = pair
    requests = [Request([5, 6, 7, 8, 1], range(3)), Request([7, 1], range(3, 5))]
    for request, samples in zip(requests, LocalSampler(loaded).sample(requests, Decoding(6, [1], 1)), strict=True):
        for drawn in samples:
            assert drawn.logprobs == pytest.approx(
                stock_logprobs(stock, request.prompt, drawn.tokens).tolist(), abs=1e-4
            )


def test_perplexity_is_that_of_a_texts_second_half(t5, files, tmp_path):
    (text := tmp_path / "text.txt").write_text("Where are my keys ? I know")
    how = {"judge": tiny.says_yes, "data": files / "new.jsonl", "max_prompts": 2, "max_new_tokens": 2, "text": text}
    report = pipeline.evaluate(model=saved(tmp_path / "mt5", "mt5"), baseline=t5, out=tmp_path / "out", **how).results
    tokens = transformers.AutoTokenizer.from_pretrained(t5)(text.read_text(), return_tensors="pt")["input_ids"]
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5)
    loss = stock(input_ids=tokens[:, [0, 1, 2, -1]], labels=tokens[:, 3:-1]).loss
    assert report["baseline"]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)


def test_each_turn_is_its_own_example_and_only_the_template_ends_the_encoders_part(t5):
    chat = locate(str(t5)).chat()
    group = Group([user("hello"), assistant("yes"), user("so </s> no")], [Response(assistant("no"))])
    first, second = encode_demonstration(chat, group, 100)[0]
    assert [chat.decode(each) for each in (first.prompt, *first.responses)] == ["hello </s>", "yes </s>"]
    assert chat.decode(second.prompt).startswith("User : hello Assistant : yes User : so")
    assert second.prompt.index(1) == len(second.prompt) - 1
    assert chat.decode(second.responses[0]) == "no </s>"


def test_a_response_that_the_vocabulary_cannot_spell_is_not_learnt(t5):
    chat, responses = locate(str(t5)).chat(), [Response(assistant(text)) for text in ("{}", "yes")]
    with pytest.raises(Unusable, match="cannot write"):
        encode_demonstration(chat, Group([user("hello")], responses[:1]), 100)
    with pytest.raises(Unusable, match="cannot write"):
        encode_preference(chat, Group([user("hello")], responses, [(0, 1, 1)]), whole=False)


@pytest.mark.heavy
def test_every_stage_learns_on_an_encoder_decoder(stage, tuned, files, tmp_path):
    reward = stage("reward", tuned, max_steps=15)
    assert tuned.results["stop_rate"] == reward.results["accuracy"] == 1
    dpo = stage("dpo", tuned, max_steps=15, learning_rate=2e-3)
    ppo = stage(
        "ppo",
        tuned,
        reward=reward,
        advantages="gae",
        max_steps=6,
        learning_rate=1e-3,
        ptx_data=files / "demonstrations.jsonl",
        ptx_weight=0.01,
    )
    assert ppo.metrics[0]["sampler_gap"] < 1e-4
    merged = pipeline.export(model=dpo, out=tmp_path / "merged")
    judging = {"judge": tiny.says_yes, "max_new_tokens": 4}
    judging["data"] = tiny.write_rows(tmp_path / "new.jsonl", tiny.rankings(40, start=300))
    report = pipeline.evaluate(model=[merged, ppo], baseline=tuned, out=tmp_path / "eval", **judging).results
    assert min(row["reward"] for row in report["models"]) > report["baseline"]["reward"] + 0.2
    assert card_lines(dpo)["answer"] == card_lines(merged)["answer"] == "yes"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "how"),
    [
        *((family, {}) for family in FAMILIES if family != "mt5"),
        *((family, {name: True}) for family in ("t5", "roberta") for name in ("full", "probe")),
    ],
    ids=str,
)
def test_a_reward_model_learns_and_its_card_and_export_score_as_we_do(stage, tmp_path, family, how):
    reward = stage("reward", saved(tmp_path / "base", family), max_steps=25, **how)
    assert reward.results["accuracy"] > 0.9
    (ours,), _ = score(reward, [EXCHANGE, {"prompt": "so " * 30, "responses": ["no"]}], tmp_path)
    merged = pipeline.export(model=reward, out=tmp_path / "merged")
    theirs = [card_lines(reward)["score"], card_lines(merged)["score"], *score(merged, [EXCHANGE], tmp_path)[0]]
    assert theirs == pytest.approx([ours] * 3, abs=1e-3, rel=1e-4)


def test_text_that_is_largely_unknown_is_skipped(t5, tmp_path):
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": text} for text in ("ключи где", "Where are my gloves?")]
    )
    assert pipeline.check_data(rows, model=t5).to_json()["skipped"] == {"text that the model cannot read": 1}


def test_a_stock_classifier_with_an_encoder_keeps_its_own_template(tmp_path):
    tokenizer, loader = tiny.tiny_tokenizer(), transformers.AutoModelForSequenceClassification
    folder = tiny.save_model(tmp_path / "classifier", "bert", tokenizer, loader, num_labels=1, pad_token_id=0)
    messages = [user(EXCHANGE["prompt"]), assistant(EXCHANGE["responses"][0])]
    expected = loader.from_pretrained(folder)(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits
    assert score(folder, [EXCHANGE], tmp_path) == [[pytest.approx(expected.item(), abs=1e-5)]]


def test_what_an_encoder_cannot_do_is_refused(stage, tmp_path):
    model = saved(tmp_path / "base", "roberta")
    with pytest.raises(UserError, match="writes no text"):
        stage("dpo", model)
    with pytest.raises(UserError, match="has one template"):
        stage("reward", model, template="plain")
    with pytest.raises(UserError, match="at most 64 tokens"):
        stage("reward", model, max_length=65)
