"""GradientAggregation: a TorchJD method over the tasks of a whole optimizer step."""
