"""Running the user's code. Nothing here imports PyTensor."""
