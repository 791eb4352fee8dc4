"""Labels, losses and scores of tasks. Nothing here knows of Lightning."""
