"""The error of a store that cannot be reached."""

from lightning_bandits.errors import BanditError


class StoreError(BanditError):
    """The store is away, or too slow. The call is not acknowledged, and it is safe to make it again."""
