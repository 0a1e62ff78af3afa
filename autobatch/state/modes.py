"""Saving torch's switches, which a step that sets them with no `with` block leaves switched if it fails."""

from __future__ import annotations

from collections.abc import Callable

import torch


def save_modes(device: torch.device) -> Callable[[], None]:
    """A function that puts back the gradient mode, the default dtype and whether autocast is on."""
    is_grad_enabled, dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    autocast = torch.is_autocast_enabled(device.type) if torch.amp.is_autocast_available(device.type) else None

    def restore() -> None:
        torch.set_grad_enabled(is_grad_enabled)
        torch.set_default_dtype(dtype)
        if autocast is not None:
            torch.set_autocast_enabled(device.type, autocast)

    return restore
