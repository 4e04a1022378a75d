"""What a module's calls need, and what a running one has entered.

The model's ends, its large embeddings and heads, were they entered by their modules' calls, would
miss a loss that only reads the weight. So they are entered for *windows*. The embeddings' window
lasts from the start of the *host*, the call that enters the root, to its first large block. The
heads' lasts from the last block, or from their use between blocks, to the next or the host's end.
An end that is used anywhere else is *kept* from then on, for the whole of the host's calls.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ._calls import Call
from ._layout import ROOT, Layout, Site
from ._unit import Unit

Watch = Callable[[torch.Tensor], None]


class Needs:
    """A `Site`, in terms of units."""

    def __init__(self, units: list[Unit], layout: Layout, site: Site) -> None:
        def around_blocks(end: int | None) -> Unit | None:
            return units[end] if site.around_blocks and end in site.ends else None

        self.own: tuple[Unit, ...] = () if site.unit is None else (units[site.unit],)
        self.enclosing = [units[index] for index in sorted(site.enclosing)]
        self.ends = [units[index] for index in sorted(site.ends)]
        self.around_blocks = site.around_blocks
        self.embeddings, self.heads = around_blocks(layout.embeddings), around_blocks(layout.heads)
        self.may_host = bool(layout.large_blocks) and ROOT in (site.unit, *site.enclosing)
        self.is_large_block = site.unit in layout.large_blocks
        self.is_last_block = self.is_large_block and site.unit == layout.last_block
        self.kept: list[Unit] = []


class Frame:
    """A module that is running. One that needs no more units than are entered has no call."""

    call: Call | None = None
    # Of a host: the windows that are open, oldest first. None in other frames.
    windows: list[tuple[Call, Watch | None]] | None = None

    def __init__(self, module_id: int, needs: Needs) -> None:
        self.module_id = module_id
        self.needs = needs
        # The units that it has entered so far, each with the `watch` to restore when it leaves.
        self.entered: list[tuple[Unit, Watch | None]] = []

    def calls(self) -> list[Call]:
        """Innermost first."""
        windows = [call for call, _ in reversed(self.windows or ())]
        return windows if self.call is None else [*windows, self.call]

    def entries(self) -> list[tuple[Unit, bool]]:
        """The units that it has entered, each with whether that was for the weights only."""
        windows = (call.window for call, _ in self.windows or ())
        ends = [(window.units[0], window.weights_only) for window in windows if window]
        return [(unit, False) for unit, _ in self.entered] + ends
