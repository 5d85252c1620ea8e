"""The lower bound."""

from maskedrl.training.strategies.base import Strategy


class Finetune(Strategy):
    """One dense network learns the tasks in turn, and nothing protects the earlier ones."""
