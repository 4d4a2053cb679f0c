"""Numba kernels for a CPU. Numba is loaded only when one first runs, and autograd stays the definition."""

from lightning_bandits.core.contracts import NO_KERNEL, Explorer, Kernel, Network, Refit
from lightning_bandits.core.history import History
from lightning_bandits.core.networks.embedding import EmbeddingMLP
from lightning_bandits.kernels.replay import ReplayKernel


def pick_kernel(network: Network) -> Kernel:
    """The one place where a kernel is picked: by the network alone, so that a resumed run picks the same."""
    if not network.weights[0].is_cpu:
        return NO_KERNEL
    return ReplayKernel() if type(network) is EmbeddingMLP else NO_KERNEL


def is_default_recipe(network: Network, explorer: Explorer, refit: Refit | None, history: History) -> bool:
    return False
