"""transformers' models of text: encoders, decoders, both, mixtures of experts and state-space models."""

from functools import partial
from typing import Any

import torch
from cases import Case, Cases, with_keywords
from small_transformers import labelled_tokens, language_model, small, tokens


def sentences(name: str, **settings: Any) -> Case:
    return with_keywords(small(name, **settings), **tokens(), labels=torch.tensor([0, 1]))


def ended_sentences(name: str, **settings: Any) -> Case:
    """The classifier takes each row's state at its last token, which it finds by value."""
    model, given = small(name, **settings), tokens()
    given["input_ids"][[0, 1], [15, 10]] = model.config.eos_token_id
    return with_keywords(model, **given, labels=torch.tensor([0, 1]))


def answers(name: str, **settings: Any) -> Case:
    places = {"start_positions": torch.tensor([2, 3]), "end_positions": torch.tensor([5, 9])}
    return with_keywords(small(name, **settings), **tokens(), **places)


def lm(name: str, **settings: Any) -> partial[Case]:
    return partial(language_model, name, **settings)


_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_MIXED = ["sliding_attention", "full_attention"]

CASES: Cases = {
    "bert": partial(answers, "BertForQuestionAnswering"),
    "roberta": partial(sentences, "RobertaForSequenceClassification"),
    "albert": lm("AlbertForMaskedLM"),
    "deberta-v2": lm(
        "DebertaV2ForMaskedLM", relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "deberta": partial(sentences, "DebertaForSequenceClassification"),
    "modernbert": lm("ModernBertForMaskedLM", local_attention=8),
    "mpnet": lm("MPNetForMaskedLM"),
    "convbert": lm("ConvBertForMaskedLM"),
    "funnel": partial(sentences, "FunnelForSequenceClassification", block_sizes=[1, 1]),
    "fnet": lambda: with_keywords(small("FNetModel"), input_ids=tokens()["input_ids"]),
    "longformer": lm("LongformerForMaskedLM", attention_window=8),
    "longformer-global": partial(sentences, "LongformerForSequenceClassification", attention_window=8),
    "big-bird": lambda: with_keywords(
        small("BigBirdForMaskedLM", block_size=4, num_random_blocks=1), **labelled_tokens(64)
    ),
    "reformer": lm(
        "ReformerModelWithLMHead",
        is_decoder=True,
        attn_layers=["local"] * 2,
        axial_pos_embds=False,
        local_attn_chunk_length=4,
        attention_head_size=8,
    ),
    "xlnet": partial(sentences, "XLNetForSequenceClassification"),
    "xlm": partial(sentences, "XLMForSequenceClassification"),
    "roformer": lm("RoFormerForMaskedLM"),
    "canine": partial(sentences, "CanineForSequenceClassification", num_hash_buckets=128),
    "esm": lm("EsmForMaskedLM", vocab_size=128, pad_token_id=1, mask_token_id=9, token_dropout=True),
    "gpt2": partial(sentences, "GPT2ForSequenceClassification", pad_token_id=0),
    "gpt-neo": lm("GPTNeoForCausalLM", attention_types=[[["global", "local"], 1]], window_size=4),
    "gpt-neox": lm("GPTNeoXForCausalLM"),
    "gpt-j": lm("GPTJForCausalLM"),
    "opt": lm("OPTForCausalLM"),
    "bloom": lm("BloomForCausalLM"),
    "falcon": lm("FalconForCausalLM", alibi=True),
    "mpt": lm("MptForCausalLM"),
    "mistral": lm("MistralForCausalLM"),
    "qwen3": lm("Qwen3ForCausalLM"),
    "gemma2": lm("Gemma2ForCausalLM"),
    "gemma3": lm("Gemma3ForCausalLM", layer_types=_MIXED),
    "phi3": lm("Phi3ForCausalLM"),
    "cohere": lm("CohereForCausalLM", use_qk_norm=True),
    "t5": lm("T5ForConditionalGeneration", decoder_start_token_id=0),
    "long-t5": lm(
        "LongT5ForConditionalGeneration",
        decoder_start_token_id=0,
        encoder_attention_type="transient-global",
        local_radius=3,
        global_block_size=4,
    ),
    "bart": lm("BartForConditionalGeneration"),
    "bart-classifier": partial(ended_sentences, "BartForSequenceClassification"),
    "led": lm("LEDForConditionalGeneration", attention_window=8),
    "mbart": lm("MBartForConditionalGeneration"),
    "pegasus": lm("PegasusForConditionalGeneration"),
    "m2m100": lm("M2M100ForConditionalGeneration"),
    "prophetnet": lm("ProphetNetForConditionalGeneration"),
    "mixtral": lm("MixtralForCausalLM", output_router_logits=True),
    "qwen2-moe": lm("Qwen2MoeForCausalLM"),
    "granite-moe": lm("GraniteMoeForCausalLM"),
    "gpt-oss": lm("GptOssForCausalLM"),
    "deepseek-v3": lm(
        "DeepseekV3ForCausalLM",
        **_LATENT,
        num_key_value_heads=4,
        head_dim=4,
        first_k_dense_replace=1,
        n_group=2,
        topk_group=1,
    ),
    "dbrx": lm(
        "DbrxForCausalLM",
        attn_config={"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        ffn_config={"ffn_hidden_size": 32, "hidden_size": 32},
    ),
    "switch": lm(
        "SwitchTransformersForConditionalGeneration",
        decoder_start_token_id=0,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    ),
    "mamba": lm("MambaForCausalLM"),
    "mamba2": lm("Mamba2ForCausalLM", head_dim=16, n_groups=1, chunk_size=8),
    "bamba": lm("BambaForCausalLM", **_MAMBA2, attn_layer_indices=[1]),
    "rwkv": lm("RwkvForCausalLM"),
    "recurrent-gemma": lm("RecurrentGemmaForCausalLM", lru_width=32, num_hidden_layers=3),
    "lfm2": lm("Lfm2ForCausalLM", layer_types=["conv", "full_attention"]),
    "qwen3-next": lm(
        "Qwen3NextForCausalLM",
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
}
