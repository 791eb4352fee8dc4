"""All that uses Lightning's private names or patches a Trainer. It knows nothing of tasks."""
