"""Small random models of the real classes."""

import torch
import transformers as hf
from safetensors.torch import load_file

from video_opd.demo.blank import CHAT, save_blank, small_tokenizer, token_ids

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def qwen3_vl(folder, seed):
    """Two DeepStack levels and an untied head, unlike the demo's models."""
    save_blank(folder, width=32, layers=3, seed=seed)
    config = hf.AutoConfig.from_pretrained(folder)
    config.vision_config.depth, config.vision_config.deepstack_visual_indexes = 2, [0, 1]
    config.tie_word_embeddings = False
    _save(hf.Qwen3VLForConditionalGeneration, config, folder, seed)


def qwen3_vl_moe(folder, seed):
    save_blank(folder, width=32, layers=2, seed=seed)
    dense = hf.AutoConfig.from_pretrained(folder).to_dict()
    text, vision = (dense.pop(part) for part in ("text_config", "vision_config"))
    del dense["model_type"], dense["architectures"], text["model_type"], vision["model_type"]
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = hf.Qwen3VLMoeConfig(text_config=text, vision_config=vision, **dense)
    _save(hf.Qwen3VLMoeForConditionalGeneration, config, folder, seed)


def smolvlm(folder, seed):
    control = [
        "<image>",
        "<video>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
    ]
    tokenizer = small_tokenizer(control)
    end = tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    config = hf.SmolVLMConfig(
        text_config={
            **TEXT,
            "model_type": "llama",
            "num_hidden_layers": 2,
            "vocab_size": len(tokenizer),
            "max_position_embeddings": 8192,
            "eos_token_id": end,
            "initializer_range": 0.1,
        },
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 64,
            "patch_size": 16,
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    _save(hf.SmolVLMForConditionalGeneration, config, folder, seed)
    size = {"max_image_size": {"longest_edge": 64}}
    videos = hf.SmolVLMVideoProcessor(**size, num_frames=64, fps=1)
    processor = hf.SmolVLMProcessor(
        hf.SmolVLMImageProcessor(**size), tokenizer, videos, image_seq_len=4
    )
    processor.save_pretrained(folder)


def qwen2_5_vl(folder, seed, head=8):
    tokenizer = small_tokenizer()
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [head // 4, head // 8, head // 8],
    }
    windows = {"depth": 2, "window_size": 28, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    config = hf.Qwen2_5_VLConfig(
        text_config={**_text(tokenizer), "hidden_size": 4 * head, "rope_parameters": rope},
        vision_config=_vision() | windows | {"out_hidden_size": 4 * head},
        **token_ids(tokenizer),
    )
    _save(hf.Qwen2_5_VLForConditionalGeneration, config, folder, seed)
    parts = hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
    hf.Qwen2_5_VLProcessor(*parts, chat_template=CHAT).save_pretrained(folder)


def qwen3_5(folder, seed):
    tokenizer = small_tokenizer()
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.5,
    }
    linear = {"key_head_dim": 8, "value_head_dim": 8, "num_key_heads": 2, "num_value_heads": 2}
    config = hf.Qwen3_5Config(
        text_config={
            **_text(tokenizer),
            **{f"linear_{name}": value for name, value in linear.items()},
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention"],
            "rope_parameters": rope,
        },
        vision_config={**_vision(), "num_position_embeddings": 16},
        **token_ids(tokenizer),
    )
    _save(hf.Qwen3_5ForConditionalGeneration, config, folder, seed)
    parts = hf.Qwen2VLImageProcessor(patch_size=16), tokenizer, hf.Qwen3VLVideoProcessor()
    hf.Qwen3VLProcessor(*parts, chat_template=CHAT).save_pretrained(folder)


def llava_onevision(folder, seed):
    """A model whose processor sets the frame size, and whose prompt says nothing of time."""
    tokenizer = small_tokenizer(["<image>", "<video>"])
    config = hf.LlavaOnevisionConfig(
        text_config={**_text(tokenizer), "model_type": "qwen2"},
        vision_config={
            "model_type": "siglip_vision_model",
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 56,
            "patch_size": 14,
            "vision_use_head": False,
        },
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    _save(hf.LlavaOnevisionForConditionalGeneration, config, folder, seed)
    size = {"height": 56, "width": 56}
    hf.LlavaOnevisionProcessor(
        image_processor=hf.LlavaOnevisionImageProcessor(size=size),
        tokenizer=tokenizer,
        video_processor=hf.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=CHAT.replace("<|vision_start|><|video_pad|><|vision_end|>", "<video>\n"),
    ).save_pretrained(folder)


def _text(tokenizer):
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    return {
        **TEXT,
        **ids,
        "num_hidden_layers": 2,
        "vocab_size": len(tokenizer),
        "initializer_range": 0.1,
    }


def _vision():
    return {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 32,
    }


def _save(kind, config, folder, seed):
    torch.manual_seed(seed)
    kind(config).save_pretrained(folder)


def edit_network(folder, change):
    network = hf.AutoModelForImageTextToText.from_pretrained(folder)
    with torch.no_grad():
        change(network)
    network.save_pretrained(folder)


def weights(folder):
    return load_file(folder / "model.safetensors")
