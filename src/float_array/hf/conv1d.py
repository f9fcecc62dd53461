"""Where transformers uses Conv1D, which is a linear layer whose weight is stored transposed."""

CONV1D_LAYERS = ("c_attn", "c_fc", "c_proj", "q_attn")
CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
