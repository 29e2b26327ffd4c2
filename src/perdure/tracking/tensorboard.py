"""`tracker=tensorboard`: a thread that copies a run's events into TensorBoard's files, in the run's folder."""

import logging
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from perdure.errors import one_line
from perdure.storage.events import EventReader
from perdure.storage.folder import RunFolder
from perdure.tracking import curves

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


@contextmanager
def following(folder: Path) -> Iterator[None]:
    ended = threading.Event()
    thread = threading.Thread(target=_follow, args=(RunFolder(folder), ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _follow(folder: RunFolder, ended: threading.Event) -> None:
    try:
        _copy_events(folder, ended)
    except Exception as error:  # curves must not stand between a run and its result
        log.warning("TensorBoard's files could not be written, but the run's own are whole: %s", one_line(error))


def _copy_events(folder: RunFolder, ended: threading.Event) -> None:
    """From the run's first step, as a resumed run repeats those since its checkpoint."""
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    place, reader = folder.path / "tensorboard", EventReader(folder.events)
    tasks, step = (folder.read_result() or {}).get("tasks", []), 0
    shutil.rmtree(place, ignore_errors=True)
    with closing(EventFileWriter(str(place), max_queue_size=1000)) as writer:
        last = False
        while not last:
            last = ended.wait(_POLL_SECONDS)
            for event in reader.new_events():
                if row := curves.row(event, tasks):
                    step = row.pop(curves.AXIS)
                    writer.add_event(_scalars(row, step))
            writer.flush()
        if result := folder.finished_result():
            writer.add_event(_scalars({f"final/{name}": value for name, value in result["metrics"].items()}, step))


def _scalars(values: Mapping[str, object], step: int) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary

    numbers = [Summary.Value(tag=tag, simple_value=x) for tag, x in values.items() if isinstance(x, int | float)]
    return Event(wall_time=time.time(), step=step, summary=Summary(value=numbers))
