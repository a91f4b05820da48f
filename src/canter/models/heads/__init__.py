"""Draft heads: small networks that guess a model's next tokens from the model's own hidden state."""
