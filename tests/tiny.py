"""Small random models of the real classes.

Each function named for a family writes such a model, with its processor, into a folder.
"""

import torch
import transformers as hf
from safetensors.torch import load_file

from video_opd.demo.blank import CHAT, save_blank, small_tokenizer, token_ids

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 32,
}
_SIGLIP_VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}


def qwen3_vl(folder, seed):
    """Write a Qwen3-VL with two DeepStack levels and an untied head, unlike the demo's models."""
    save_blank(folder, width=32, layers=3, seed=seed)

    config = hf.AutoConfig.from_pretrained(folder)
    config.vision_config.depth = 2
    config.vision_config.deepstack_visual_indexes = [0, 1]
    config.tie_word_embeddings = False
    _save_random(hf.Qwen3VLForConditionalGeneration, config, folder, seed)


def qwen3_vl_moe(folder, seed):
    """Write a Qwen3-VL whose layers are mixtures of four experts."""
    save_blank(folder, width=32, layers=2, seed=seed)

    # It takes the dense model's settings, without the names of that model's classes.
    settings = hf.AutoConfig.from_pretrained(folder).to_dict()
    text = settings.pop("text_config")
    vision = settings.pop("vision_config")
    del settings["architectures"]
    for part in (settings, text, vision):
        del part["model_type"]

    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = hf.Qwen3VLMoeConfig(text_config=text, vision_config=vision, **settings)
    _save_random(hf.Qwen3VLMoeForConditionalGeneration, config, folder, seed)


def smolvlm(folder, seed):
    """Write a SmolVLM2 whose frames are 64 pixels wide, and cost 4 tokens."""
    tokenizer = small_tokenizer(
        ["<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    )
    config = hf.SmolVLMConfig(
        text_config={
            **TEXT,
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "max_position_embeddings": 8192,
            "eos_token_id": tokenizer.convert_tokens_to_ids("<end_of_utterance>"),
        },
        vision_config={**_SIGLIP_VISION, "image_size": 64, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    _save_random(hf.SmolVLMForConditionalGeneration, config, folder, seed)

    size = {"longest_edge": 64}
    image_processor = hf.SmolVLMImageProcessor(max_image_size=size)
    video_processor = hf.SmolVLMVideoProcessor(max_image_size=size, num_frames=64, fps=1)
    processor = hf.SmolVLMProcessor(image_processor, tokenizer, video_processor, image_seq_len=4)
    processor.save_pretrained(folder)


def qwen2_5_vl(folder, seed, head=8):
    """Write a Qwen2.5-VL with heads `head` wide. Its tower has a windowed layer and a full one."""
    tokenizer = small_tokenizer()
    width = TEXT["num_attention_heads"] * head
    config = hf.Qwen2_5_VLConfig(
        text_config={
            **_text_config(tokenizer),
            "hidden_size": width,
            "rope_parameters": {**_ROPE, "mrope_section": [head // 4, head // 8, head // 8]},
        },
        vision_config={
            **_QWEN_VISION,
            "depth": 2,
            "out_hidden_size": width,
            "window_size": 28,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        },
        **token_ids(tokenizer),
    )
    _save_random(hf.Qwen2_5_VLForConditionalGeneration, config, folder, seed)

    processor = hf.Qwen2_5_VLProcessor(
        hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=CHAT
    )
    processor.save_pretrained(folder)


def qwen3_5(folder, seed):
    """Write a Qwen3.5, with linear attention before and after its layer of full attention."""
    _save_qwen3_5(hf.Qwen3_5Config, hf.Qwen3_5ForConditionalGeneration, folder, seed)


def qwen3_5_moe(folder, seed):
    """Write a Qwen3.5 whose layers are mixtures of four experts."""
    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    }
    network_class = hf.Qwen3_5MoeForConditionalGeneration
    _save_qwen3_5(hf.Qwen3_5MoeConfig, network_class, folder, seed, **experts)


def _save_qwen3_5(config_class, network_class, folder, seed, **text_settings):
    tokenizer = small_tokenizer()
    config = config_class(
        text_config={
            **_text_config(tokenizer),
            **text_settings,
            "num_hidden_layers": 3,
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": {**_ROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
        },
        vision_config={**_QWEN_VISION, "num_position_embeddings": 16},
        **token_ids(tokenizer),
    )
    torch.manual_seed(seed)
    network = network_class(config)

    # As it is made, the state forgets within a few tokens, and the norms' weights are all zero. A
    # fast path could then lose either of them unnoticed.
    for name, weight in network.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(weight, -5, -3)
        elif "language_model" in name and "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    network.save_pretrained(folder)

    image_processor = hf.Qwen2VLImageProcessor(patch_size=16)
    processor = hf.Qwen3VLProcessor(
        image_processor, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=CHAT
    )
    processor.save_pretrained(folder)


def llava_onevision(folder, seed):
    """Write a model whose processor sets the frame size, and whose prompt says nothing of time."""
    tokenizer = small_tokenizer(["<image>", "<video>"])
    config = hf.LlavaOnevisionConfig(
        text_config={**_text_config(tokenizer), "model_type": "qwen2"},
        vision_config={
            **_SIGLIP_VISION,
            "model_type": "siglip_vision_model",
            "image_size": 56,
            "patch_size": 14,
            "vision_use_head": False,
        },
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    _save_random(hf.LlavaOnevisionForConditionalGeneration, config, folder, seed)

    size = {"height": 56, "width": 56}
    processor = hf.LlavaOnevisionProcessor(
        image_processor=hf.LlavaOnevisionImageProcessor(size=size),
        tokenizer=tokenizer,
        video_processor=hf.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=CHAT.replace("<|vision_start|><|video_pad|><|vision_end|>", "<video>\n"),
    )
    processor.save_pretrained(folder)


def edit_network(folder, change):
    """Apply `change` to the network in a folder, and save it there again."""
    network = hf.AutoModelForImageTextToText.from_pretrained(folder)
    with torch.no_grad():
        change(network)
    network.save_pretrained(folder)


def weights(folder):
    """Return a saved model's weights by their names."""
    return load_file(folder / "model.safetensors")


def _text_config(tokenizer):
    return {
        **TEXT,
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
    }


def _save_random(network_class, config, folder, seed):
    torch.manual_seed(seed)
    network_class(config).save_pretrained(folder)
