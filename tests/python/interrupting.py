"""Raises KeyboardInterrupt at a chosen place in the bindings, among those where Ctrl-C can."""

import contextlib
import inspect
import os
import sys

import shardwire as sw

_PACKAGE = os.path.dirname(sw.__file__)


class Interrupter:
    """Python handles signals as a function starts and after a built-in one returns."""

    def __init__(self, place=None):
        self.place = place
        self.places_seen = 0

    def __call__(self, frame, event, _argument):
        code = frame.f_code
        # Closing a generator counts as a call too, but handles no signal.
        starts = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and code.co_filename.startswith(_PACKAGE):
            self.places_seen += 1
            if self.places_seen - 1 == self.place:
                raise KeyboardInterrupt

    @property
    def fired(self):
        return self.place is not None and self.places_seen > self.place


@contextlib.contextmanager
def interrupted_at(place):
    """Catches the interrupt, and fails if it was lost. With None, it only counts the places."""
    interrupter = Interrupter(place)
    sys.setprofile(interrupter)
    try:
        yield interrupter
    except KeyboardInterrupt:
        assert interrupter.fired
    else:
        assert not interrupter.fired, f"the interrupt at place {place} was lost"
    finally:
        sys.setprofile(None)
