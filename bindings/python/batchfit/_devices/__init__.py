"""Reading and freeing memory. No other package names torch.cuda."""
