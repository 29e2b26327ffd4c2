"""The Lightning module, its callbacks, and the plain-PyTorch parts behind them."""
