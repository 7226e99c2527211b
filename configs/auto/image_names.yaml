# Images whose labels are named in words: image_names.yaml, reranked.
extends: [../image_names.yaml]
rerank: true
