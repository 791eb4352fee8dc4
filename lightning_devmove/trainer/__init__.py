"""The callbacks and mixins, and what they install in a Trainer for the length of a run."""
