"""Work on whole models: what their tensors mean, whatever file they came from."""
