"""What a trained model does on some images: one folder for each command that asks."""
