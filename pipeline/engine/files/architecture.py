"""Which of transformers' classes holds a model: the one that its publisher's config names."""

import copy
from typing import Any

import transformers
from accelerate import init_empty_weights
from torch import nn

from pipeline.engine import structure
from pipeline.engine.files.source import ModelSource
from pipeline.engine.libraries import loading_weights
from pipeline.errors import UserError, first_line

WITH_ENCODER = {"encoder": "AutoModel", "encoder-decoder": "AutoModelForSeq2SeqLM"}
TEXT_ONLY, WITH_TOWER = "AutoModelForCausalLM", ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")
CLASSIFIER = "AutoModelForSequenceClassification"
MAPPINGS = {
    TEXT_ONLY: "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    CLASSIFIER: "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
}
# A model's config may name a kernel on the Hub as its attention or its experts. None is transformers' own choice.
STOCK_LAYERS = {"attn_implementation": None, "experts_implementation": None}


def built_class(auto_class: str, config: Any) -> Any:
    """The class that an auto class makes of a config, or None."""
    with loading_weights():  # looking it up imports its module, which may try to fetch a kernel
        return getattr(transformers, MAPPINGS[auto_class]).get(type(config), None)


def generator_class(source: ModelSource) -> str:
    """The name of an auto class. For many a model with a tower, AutoModelForCausalLM would drop that tower."""
    config = source.config
    if source.form != "decoder":
        return WITH_ENCODER[source.form]
    usual = (*WITH_TOWER, TEXT_ONLY) if structure.has_tower(config) else (TEXT_ONLY, *WITH_TOWER)
    own_code = getattr(config, "auto_map", None) or {}
    known = [name for name in usual if name in own_code or built_class(name, config)]
    named = [name for name in known if getattr(built_class(name, config), "__name__", "") in source.architectures]
    return next(iter(named or known), TEXT_ONLY)


def empty_model(source: ModelSource, auto_class: str | None = None, config: Any = None, **options: Any) -> Any:
    """The model's layers, without reading or holding any weights. `options` are for `from_config`."""
    loader = getattr(transformers, auto_class or model_class(source, classifier=False))
    config = copy.deepcopy(source.config) if config is None else config
    try:
        with loading_weights(), init_empty_weights(include_buffers=False):
            model = loader.from_config(config, trust_remote_code=source.trust_remote_code, **STOCK_LAYERS | options)
    except (ImportError, ValueError) as error:  # a tower may need a library of its own, as Gemma 3n's needs timm
        raise UserError(f"{source.base.name} does not load: {first_line(error)}") from error
    if hasattr(model, "pooler"):
        model.pooler = None
    return model


def has_stock_classifier(source: ModelSource) -> bool:
    """Whether a class of transformers is this very model with a reward head of our kind in place of its output head."""
    if source.form != "decoder" or source.score_file:
        return False
    if source.base_is_classifier:
        return True
    if not built_class(CLASSIFIER, source.config):
        return False
    classifier, generator = empty_model(source, CLASSIFIER), empty_model(source)
    ours, theirs = (model.state_dict().keys() for model in (generator, classifier))
    lost = {name.rpartition(".")[0] for name in ours - theirs} - {structure.head_name(generator)}
    return isinstance(getattr(classifier, "score", None), nn.Linear) and theirs - ours == {"score.weight"} and not lost


def model_class(source: ModelSource, classifier: bool) -> str:
    """The auto class to load. A reward model with no stock classifier is its generator, with a head beside it."""
    is_stock = (classifier or source.base_is_classifier) and has_stock_classifier(source)
    return CLASSIFIER if is_stock else generator_class(source)


def needed_attention(source: ModelSource) -> str | None:
    """SDPA leaves a soft cap out. None is transformers' own choice."""
    return "eager" if getattr(source.config.get_text_config(), "attn_logit_softcapping", None) else None


def loading_facts(source: ModelSource) -> dict[str, str | None]:
    """For a manifest, from which the model card takes its loading lines."""
    model, classifier = empty_model(source), CLASSIFIER if has_stock_classifier(source) else None
    body = next(name for name, module in model.named_modules() if module is structure.body(model))
    auto_class, attention = generator_class(source), needed_attention(source)
    return {"auto_class": auto_class, "classifier": classifier, "body": body, "attention": attention}


def published_names(model: Any) -> dict[str, str]:
    """For a model with a tower: what the modules of its text-only class, `model` and `lm_head`, are called in it."""
    if not structure.has_tower(model.config):
        return {}
    names = {module: name for name, module in model.named_modules()}
    return {"model": names[structure.decoder(model)], "lm_head": structure.head_name(model) or "lm_head"}


def renamed(name: str, names: dict[str, str]) -> str:
    """The name of a module or weight, given `published_names`. One that is published already stays."""
    first, dot, rest = name.partition(".")
    if first not in names or f"{name}.".startswith(f"{names[first]}."):
        return name
    return names[first] + dot + rest
