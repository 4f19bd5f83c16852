"""Tiny random checkpoints of many families, each in the class and the file layout that its publisher uses."""

import json
from typing import NamedTuple

import pytest
import torch
import transformers

from tests import tiny

WINDOW = {"sliding_window": 6}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FOUR, LOCAL = EXPERTS | {"num_experts": 4}, EXPERTS | {"num_local_experts": 4}
GROUPED = EXPERTS | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
CONVOLVED = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
# The last two layers reuse the keys and values of the first two.
PER_LAYER = WINDOW | {"num_hidden_layers": 4, "layer_types": 2 * ALTERNATING["layer_types"], "num_kv_shared_layers": 2}
PER_LAYER |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0], "patch_size": 2}
GEMMA_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
PROCESSOR = {"preprocessor_config.json": {"do_resize": False}, "processor_config.json": {"image_seq_length": 4}}


class Family(NamedTuple):
    title: str
    model_type: str
    text: dict
    tower: dict | None = None

    @property
    def is_mixture(self):
        return any("experts" in setting for setting in self.text)


FAMILIES = {
    "llama": Family("Llama 2 and 3, SmolLM2", "llama", {}),
    "llama4": Family(
        "Llama 4",
        "llama4",
        {"num_local_experts": 4, "intermediate_size_mlp": 64, "attention_chunk_size": 16, "no_rope_layers": [1, 0]},
        PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mistral": Family("Mistral", "mistral", WINDOW),
    "mistral3": Family("Ministral 3", "mistral3", {"model_type": "ministral3"}, PATCHES | {"model_type": "pixtral"}),
    "mixtral": Family("Mixtral", "mixtral", LOCAL),
    "qwen2": Family("Qwen 2 and 2.5", "qwen2", TIED),
    "qwen2_moe": Family("Qwen2-MoE", "qwen2_moe", FOUR | SHARED_EXPERT),
    "qwen2_5_vl": Family("Qwen2.5-VL", "qwen2_5_vl", {"rope_parameters": THREE_AXES}, QWEN_TOWER),
    "qwen3": Family("Qwen3", "qwen3", TIED),
    "qwen3_moe": Family("Qwen3-MoE", "qwen3_moe", FOUR),
    "qwen3_next": Family("Qwen3-Next", "qwen3_next", FOUR | SHARED_EXPERT | DELTA_NET),
    "qwen3_vl": Family("Qwen3-VL", "qwen3_vl", {"rope_parameters": THREE_AXES}, QWEN_TOWER),
    "qwen3_vl_moe": Family("Qwen3-VL-MoE", "qwen3_vl_moe", FOUR | {"rope_parameters": THREE_AXES}, QWEN_TOWER),
    "qwen3_5": Family("Qwen3.5", "qwen3_5", DELTA_NET | {"rope_parameters": THREE_AXES}, QWEN_TOWER),
    "qwen3_5_moe": Family(
        "Qwen3.5-MoE", "qwen3_5_moe", FOUR | SHARED_EXPERT | DELTA_NET | {"rope_parameters": THREE_AXES}, QWEN_TOWER
    ),
    "gemma2": Family("Gemma 2", "gemma2", WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3_text": Family("Gemma 3 1B", "gemma3_text", ALTERNATING),
    "gemma3": Family("Gemma 3 4B and up", "gemma3", ALTERNATING, PATCHES),
    "gemma3n_text": Family(
        "Gemma 3n, text only", "gemma3n_text", PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4}
    ),
    "gemma4": Family("Gemma 4", "gemma4", PER_LAYER | {"global_head_dim": 16}, GEMMA_TOWER),
    "gemma4_moe": Family(
        "Gemma 4 with experts",
        "gemma4",
        ALTERNATING
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 0},
        GEMMA_TOWER,
    ),
    "gpt_oss": Family("gpt-oss", "gpt_oss", LOCAL | ALTERNATING),
    "gpt2": Family("GPT-2", "gpt2", {}),
    "deepseek_v3": Family("DeepSeek V3 and R1", "deepseek_v3", GROUPED | LATENT | {"num_key_value_heads": 4}),
    "glm4": Family("GLM-4", "glm4", {}),
    "glm4_moe": Family("GLM-4.5", "glm4_moe", GROUPED),
    "phi3": Family("Phi-3 and 4", "phi3", WINDOW),
    "phimoe": Family("Phi-3.5-MoE", "phimoe", LOCAL | WINDOW),
    "olmo2": Family("OLMo 2", "olmo2", {}),
    "olmo3": Family("OLMo 3", "olmo3", ALTERNATING),
    "olmoe": Family("OLMoE", "olmoe", FOUR),
    "granite": Family("Granite 3", "granite", {"logits_scaling": 4.0, "attention_multiplier": 0.3}),
    "granitemoe": Family("Granite 3 MoE", "granitemoe", LOCAL),
    "granitemoehybrid": Family(
        "Granite 4 H",
        "granitemoehybrid",
        LOCAL | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
    "cohere2": Family("Command A and R7B", "cohere2", ALTERNATING | {"logit_scale": 0.5}),
    "smollm3": Family("SmolLM3", "smollm3", {"no_rope_layer_interval": 2}),
    "ernie4_5_moe": Family(
        "ERNIE 4.5 MoE", "ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}
    ),
    "minimax_m2": Family("MiniMax M2", "minimax_m2", LOCAL),
    "lfm2": Family("LFM2", "lfm2", CONVOLVED),
    "lfm2_moe": Family("LFM2-MoE", "lfm2_moe", FOUR | CONVOLVED | {"num_dense_layers": 1}),
    "mamba": Family("Mamba", "mamba", {"state_size": 4}),
    "bloom": Family("BLOOM", "bloom", {}),
}


def publish(folder, name, tokenizer=None, **changes):
    """In bf16, and with every weight random: a norm of one or a bias of zero would hide its absence."""
    _, model_type, text, tower = FAMILIES[name]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    tokenizer = tokenizer or tiny.tiny_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    text = (tiny.GPT2 if model_type == "gpt2" else tiny.SIZE) | ids | {"vocab_size": len(tokenizer)} | text | changes
    torch.manual_seed(0)
    if tower is None:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **text))
    else:
        more = {"mm_tokens_per_image": 4} if model_type == "gemma3" else {}
        config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(tower), **more)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1 or not weight.any():
            weight.data += 0.1 * torch.randn_like(weight)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for file, settings in PROCESSOR.items() if tower else ():
        (folder / file).write_text(json.dumps(settings))
    return folder


def as_published(folder, **options):
    """In fp32, by the very class that the folder's config names."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, **options).eval()
