# emotions, which the DELA paper does not use, under that paper's protocol.
extends: [_table.yaml]
data: {name: emotions}
