"""The architectures: transformers' classes and their settings, listed under what they are fed."""

# ruff: noqa: C408  (dict() keeps the rows short)

from pathlib import Path

from tests.zoo.architectures.inputs import VOCABULARY
from tests.zoo.case import Case, exclusion

# What makes a model small, under each name that configurations have for it.
_SMALL = (
    (32, "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim"),
    (48, "intermediate_size d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim"),
    (2, "num_hidden_layers num_layers n_layer n_layers num_key_value_heads num_experts_per_tok"),
    (1, "encoder_layers decoder_layers num_decoder_layers"),
    (4, "num_attention_heads num_heads n_head n_heads num_local_experts"),
    (4, "encoder_attention_heads decoder_attention_heads"),
    (8, "head_dim d_kv d_head"),
    (128, "max_position_embeddings n_positions max_seq_len"),
    (64, "image_size"),
    (VOCABULARY, "vocab_size decoder_vocab_size"),
    (0, "pad_token_id decoder_start_token_id"),
    (False, "use_cache"),
)
SMALL = {name: size for size, names in _SMALL for name in names.split()}

TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
TOWERS = dict(
    text_config=TOWER | dict(vocab_size=VOCABULARY, eos_token_id=2),
    vision_config=TOWER | dict(image_size=64, patch_size=16),
)
EAGER = dict(attn_implementation="eager")
TWO_HEADS = dict(hidden_size=16, num_attention_heads=2)
SLIDING = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
EXPERTS = dict(experts_implementation="batched_mm")
STAGES = dict(hidden_sizes=[8, 16, 24, 32], depths=[1, 1, 1, 1])
PYRAMID = STAGES | dict(num_attention_heads=[1, 2, 2, 4])
WINDOWS = dict(embed_dim=16, depths=[2, 1], num_heads=[2, 4], window_size=4)
RESNET = STAGES | dict(model_type="resnet", embedding_size=8, layer_type="basic")
NECK = dict(neck_hidden_sizes=[8, 16, 24, 32], fusion_hidden_size=16)
WAVEFORM = dict(
    conv_dim=[16, 16, 24],
    conv_stride=[5, 4, 2],
    conv_kernel=[10, 5, 3],
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=4,
)

TABLE = {
    "text": {
        "BertModel": {},
        "RobertaForSequenceClassification": {},
        "XLMRobertaForTokenClassification": {},
        "DistilBertForQuestionAnswering": {},
        "DebertaModel": dict(relative_attention=True, pos_att_type=["c2p", "p2c"]),
        "DebertaV2Model": dict(
            relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=16
        ),
        "MPNetModel": {},
        "AlbertForMaskedLM": dict(embedding_size=16),
        "ElectraForPreTraining": dict(embedding_size=16),
        "ConvBertModel": {},
        "RoFormerModel": {},
        "MobileBertModel": dict(
            embedding_size=16, intra_bottleneck_size=16, num_feedforward_networks=2
        ),
        "SqueezeBertModel": {},
        "ModernBertModel": dict(local_attention=8),
        "NomicBertModel": {},
        "LongformerModel": dict(attention_window=8, num_hidden_layers=1),
        "BigBirdModel": dict(attention_type="original_full"),
        "FunnelModel": dict(block_sizes=[1, 1]),
        "XLNetModel": dict(use_mems_eval=False),
        "XLMModel": {},
        "EsmModel": dict(position_embedding_type="rotary", token_dropout=True, mask_token_id=5),
        "LayoutLMModel": dict(max_2d_position_embeddings=16),
        "NystromformerModel": dict(conv_kernel_size=5),
        "FNetModel": {},
        "T5EncoderModel": {},
        "UMT5EncoderModel": {},
    },
    "blocks": {
        "BigBirdModel": dict(block_size=4, num_random_blocks=1, num_hidden_layers=1),
    },
    "prompt": {
        "GPT2LMHeadModel": {},
        "GPTNeoForCausalLM": dict(attention_types=[[["global", "local"], 1]], window_size=8),
        "GPTNeoXForCausalLM": {},
        "GPTJForCausalLM": dict(rotary_dim=4),
        "GPTBigCodeForCausalLM": {},
        "CodeGenForCausalLM": dict(rotary_dim=4),
        "OPTForCausalLM": {},
        "BloomForCausalLM": {},
        "FalconForCausalLM": dict(num_key_value_heads=1),
        "MptForCausalLM": {},
        "LlamaForCausalLM": {},
        "MistralForCausalLM": dict(sliding_window=8),
        "MixtralForCausalLM": EXPERTS,
        "Qwen3ForCausalLM": {},
        "Gemma2ForCausalLM": SLIDING | dict(query_pre_attn_scalar=8),
        "Gemma3ForCausalLM": SLIDING | dict(query_pre_attn_scalar=8),
        "PhiForCausalLM": {},
        "Olmo2ForCausalLM": {},
        "CohereForCausalLM": {},
        "GptOssForCausalLM": SLIDING | EXPERTS,
        "Lfm2ForCausalLM": dict(layer_types=["conv", "full_attention"]),
        "MambaForCausalLM": dict(state_size=4, num_hidden_layers=1),
        "Mamba2ForCausalLM": dict(
            num_heads=8, n_groups=2, state_size=4, chunk_size=8, num_hidden_layers=1
        ),
    },
    "cached": {
        "GPT2LMHeadModel": dict(n_embd=16, n_head=2),
        "GPTNeoXForCausalLM": TWO_HEADS,
        "BloomForCausalLM": dict(hidden_size=16, n_head=2),
        "LlamaForCausalLM": {},
        "Qwen2ForCausalLM": {},
        "GemmaForCausalLM": {},
        "Phi3ForCausalLM": {},
    },
    "translation": {
        "T5ForConditionalGeneration": EAGER,
        "MT5ForConditionalGeneration": {},
        "LongT5ForConditionalGeneration": dict(local_radius=4, num_layers=1),
        "BartForConditionalGeneration": {},
        "MarianMTModel": dict(scale_embedding=True, activation_function="swish"),
        "PegasusForConditionalGeneration": {},
        "M2M100ForConditionalGeneration": {},
    },
    "transcription": {
        "WhisperForConditionalGeneration": dict(num_mel_bins=16, max_source_positions=32),
    },
    "image": {
        "ViTForImageClassification": {},
        "DeiTForImageClassificationWithTeacher": {},
        "BeitModel": dict(use_relative_position_bias=True),
        "SwinModel": WINDOWS,
        "Swinv2Model": WINDOWS,
        "LevitModel": dict(
            hidden_sizes=[16, 32, 48], num_attention_heads=[1, 2, 3], depths=[1] * 3
        ),
        "MobileViTModel": dict(
            hidden_sizes=[16, 16, 24], neck_hidden_sizes=[8, 8, 16, 16, 24, 24, 32]
        ),
        "PvtModel": PYRAMID,
        "DPTForDepthEstimation": NECK
        | dict(num_hidden_layers=4, backbone_out_indices=[0, 1, 2, 3]),
        "YolosForObjectDetection": dict(image_size=[96, 128], num_detection_tokens=5),
        "RTDetrForObjectDetection": dict(
            backbone_config=RESNET | dict(model_type="rt_detr_resnet", out_indices=[2, 3, 4]),
            encoder_in_channels=[16, 24, 32],
            encoder_hidden_dim=32,
            decoder_in_channels=[32] * 3,
            num_queries=5,
        ),
    },
    "any-image": {
        "ResNetForImageClassification": STAGES,
        "RegNetModel": STAGES | dict(groups_width=8),
        "BitModel": dict(hidden_sizes=[32, 64], depths=[1, 1], num_groups=4),
        "ConvNextModel": STAGES,
        "ConvNextV2Model": STAGES,
        # Its last pooling window is `hidden_dim` wide, far larger than what it pools.
        "EfficientNetModel": dict(width_coefficient=0.25, depth_coefficient=0.25, hidden_dim=320),
        "MobileNetV1Model": dict(depth_multiplier=0.25),
        "MobileNetV2Model": dict(depth_multiplier=0.25),
        "MobileViTV2Model": dict(width_multiplier=0.25, n_attn_blocks=[1, 1, 1]),
        "PoolFormerModel": STAGES,
        "FocalNetModel": dict(embed_dim=16, depths=[1, 1], hidden_sizes=[16, 32]),
        "SwiftFormerModel": dict(embed_dims=[8, 16, 24, 32], depths=[2, 1, 1, 1]),
        "CvtModel": dict(embed_dim=[8, 16, 32], num_heads=[1, 2, 4], depth=[1, 2, 3]),
        "SegformerForSemanticSegmentation": PYRAMID | dict(decoder_hidden_size=16),
        "GLPNForDepthEstimation": PYRAMID | dict(decoder_hidden_size=8),
        "Dinov2Model": dict(patch_size=16),
        "UperNetForSemanticSegmentation": dict(
            backbone_config=RESNET | dict(out_indices=[1, 2, 3, 4]),
            pool_scales=[1, 2],
            use_auxiliary_head=False,
        ),
    },
    "padded-image": {
        "DetrForObjectDetection": dict(backbone_config=RESNET, num_queries=5),
    },
    "image-text": {"CLIPModel": TOWERS, "SiglipModel": TOWERS},
    "video": {"VideoMAEModel": dict(num_frames=4), "TimesformerModel": dict(num_frames=4)},
    "waveform": {
        "Wav2Vec2ForCTC": WAVEFORM,
        "Wav2Vec2ConformerModel": WAVEFORM | dict(max_source_positions=64),
        "WavLMModel": WAVEFORM,
        "HubertModel": WAVEFORM | dict(feat_extract_norm="layer", do_stable_layer_norm=True),
        "Data2VecAudioModel": WAVEFORM | dict(num_conv_pos_embeddings=2),
        "SEWModel": WAVEFORM,
        "SEWDModel": WAVEFORM | dict(position_buckets=16),
    },
    "codec": {
        "EncodecModel": dict(
            num_filters=4, upsampling_ratios=[5, 4], codebook_size=16, target_bandwidths=[12.0]
        ),
        "DacModel": dict(
            encoder_hidden_size=4,
            decoder_hidden_size=16,
            downsampling_ratios=[4, 8],
            n_codebooks=2,
            codebook_size=16,
        ),
    },
    "features": {
        "Wav2Vec2BertModel": dict(feature_projection_input_dim=16),
        "SpeechT5HifiGan": dict(
            model_in_dim=16,
            upsample_initial_channel=32,
            upsample_rates=[4, 4],
            upsample_kernel_sizes=[8, 8],
            resblock_kernel_sizes=[3, 7],
        ),
    },
    "window": {
        "ASTModel": dict(max_length=64, num_mel_bins=16),
        "PatchTSTForPrediction": dict(
            num_input_channels=16, context_length=64, patch_length=8, patch_stride=4
        ),
    },
}

# Settings for the model, options for `torch.onnx.export`, and whether shapes are free. Each
# exporter meets both spellings of attention. Opset 14 has no LayerNormalization or Gelu.
VARIANTS = {
    "dynamo-free": ({}, dict(dynamo=True), True),
    "dynamo-fixed": (EAGER, dict(dynamo=True), False),
    "torchscript-free": (EAGER, dict(dynamo=False), True),
    "torchscript-fixed": ({}, dict(dynamo=False, opset_version=14), False),
}

# A regular expression for case names, and why those cannot be exported.
EXCLUDED = {
    "FNet.*torchscript": "TorchScript cannot export an FFT",
    "RTDetr.*torchscript-fixed": "opset 14 has no GridSample",
    "MobileViTV2.*torchscript": "TorchScript cannot export this Col2Im",
    "UperNet.*torchscript-free": "TorchScript cannot export adaptive pooling of a free size",
    "Longformer.*torchscript-free": "the trace holds for one length only",
    "(Cohere|Mamba|PatchTST).*torchscript": "TorchScript writes a graph that is not valid",
    "(Longformer|Encodec).*dynamo": "Dynamo cannot trace a branch on the data",
    "(XLNet|BigBirdModel/blocks).*dynamo": "Dynamo cannot export a number less a tensor",
    "(Funnel|Mamba|Dinov2).*dynamo-free": "Dynamo fixes a size that should be free",
    "MobileViTV2.*dynamo-free": "Dynamo cannot solve its constraint on the size",
    "(T5Encoder|MT5|Beit|SwinModel|Wav2Vec2(Conformer|Bert)).*dynamo-free": (
        "Dynamo cannot view the result of this attention"
    ),
}

# This file is not among them: a case's arguments hold its row, so a new row exports only itself.
_SOURCES = tuple(Path(__file__).with_name(f"{name}.py") for name in ("inputs", "weights", "export"))
_LIBRARIES = ("torch", "transformers", "onnxscript", "onnxruntime")


def cases():
    for kind, rows in TABLE.items():
        for class_name, settings in rows.items():
            for variant, (attention, options, is_free) in VARIANTS.items():
                name = f"transformers/{class_name}/{kind}-{variant}"
                arguments = (class_name, kind, SMALL, settings | attention, options, is_free)
                why = exclusion(name, EXCLUDED)
                yield Case(name, f"{__package__}.export", arguments, _SOURCES, _LIBRARIES, why)
