"""Networks: encoders turn inputs into features, and heads turn features into logits."""
