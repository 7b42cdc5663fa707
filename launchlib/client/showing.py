"""A new view of a job in a notebook, made from its journal."""

from __future__ import annotations

import threading

from launchlib.client.feed import Feed
from launchlib.client.tracker import Tracker
from launchlib.display import jobview, jupyter
from launchlib.jobstore.events import Event


def show_again(tracker: Tracker) -> bool:
    """False where no view can be shown, or where the running cell has one of this job already."""
    if not jupyter.is_live() or jobview.is_in_this_cell(tracker.record.id):
        return False
    view = jobview.JobView(tracker.record, has_started_it=False)

    def follow() -> None:
        try:
            for event in Feed[Event](tracker, None, True, None):
                if tracker.is_echoed(event):
                    view.show(event)
        finally:
            view.record = tracker.record
            view.close()

    if tracker.is_done:
        follow()
    else:
        threading.Thread(target=follow, name="launchlib-view", daemon=True).start()
    return True
