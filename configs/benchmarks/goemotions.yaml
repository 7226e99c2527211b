# GoEmotions, which the SLP paper does not use, with that paper's settings for text.
extends: [_text.yaml]
data: {class_path: GoEmotions, batch_size: 32}
