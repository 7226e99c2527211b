"""A tiny image-text model, as `save_pretrained` writes one."""

import torch

from tests.runs.support import LABELS


def write_image_text_model(folder, kind="siglip"):
    """A one-layer SigLIP or CLIP with random weights, for images of 4 x 4 patches. It knows the `LABELS`."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModel

    words = ["[UNK]", "<pad>", "a", "photo", "of", *LABELS, "zebra", "</s>"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer, end = pre_tokenizers.Whitespace(), len(words) - 1
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", end)])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(words), "max_position_embeddings": 10, "bos_token_id": 0, "eos_token_id": end}
    vision = {"image_size": 8, "patch_size": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=sizes | text, vision_config=sizes | vision)
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    (folder / "preprocessor_config.json").write_text("{}")
    return folder
