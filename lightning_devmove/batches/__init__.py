"""Walking, casting and moving nested batches. Nothing here knows of Lightning."""
