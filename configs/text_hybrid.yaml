# text_fast.yaml with a frozen sentence encoder beside the TF-IDF: the best that a CPU gives in minutes.
# The encoder is English; for other languages try sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2.
extends: [text_fast.yaml]
data: {batch_size: 256}
model:
  encoder: {sentence_encoder: sentence-transformers/all-MiniLM-L6-v2, max_length: 128}
