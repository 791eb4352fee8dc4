"""An epoch's losses and metrics, added up over batches and ranks."""
