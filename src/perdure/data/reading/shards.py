"""A split that is stored in several files, as the hub, Spark and `save_to_disk` store it."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from perdure.data.images import Pictures
from perdure.data.reading.formats.pictures import visible
from perdure.data.reading.tables import PLACES_IN_A_SHARD, Table, quiet_datasets
from perdure.system.errors import InputError, one_line

#: As in train-00001-of-00004.parquet, which older uploads follow with a hash.
SHARD = re.compile(r"[-_.](\d+)-of-(\d+)(-[0-9a-f]+)?(?=\.)")


def series_of(file: Path) -> list[Path]:
    """The files that differ from this one only in their shard's number, in order. That is itself if it has none."""
    if not (own := SHARD.search(file.name)):
        return [file]
    stem = SHARD.sub("", file.name)
    numbered = ((SHARD.search(other.name), other) for other in visible(file.parent))
    found = sorted((int(at[1]), at[2], other) for at, other in numbered if at and SHARD.sub("", other.name) == stem)
    if not len(found) == len({number for number, count, _ in found if count == own[2]}) == int(own[2]):
        raise InputError(
            f"{file} is one of {int(own[2])} shards, and its folder has {len(found)} with such a name. "
            "Put back those that are missing, and remove any of another version."
        )
    return [other for *_, other in found]


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def saved_dataset(folder: Path) -> Any:
    """The datasets.Dataset that `save_to_disk` wrote there."""
    import datasets

    try:
        with quiet_datasets():
            return datasets.load_from_disk(str(folder)).with_format(None)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise InputError(
            f"{folder} is not a whole saved data set ({one_line(error)}). Save or copy it again."
        ) from None


def joined(shards: list[Table]) -> Table:
    import datasets
    import pyarrow
    import pyarrow.compute

    first, *others = shards
    if not others:
        return first
    if isinstance(first.images, Pictures):
        raise InputError(f"{first.source} names image files, and such a table cannot be in shards. Join them.")
    arrows, doubtful = [], []
    for number, shard in enumerate(shards):
        if shard.form != first.form or ("label" in shard.arrow.column_names) != ("label" in first.arrow.column_names):
            raise InputError(f"{shard.source} has other columns than {first.source}. The shards of a split must agree.")
        place = pyarrow.compute.add(shard.arrow["place"], number * PLACES_IN_A_SHARD)
        arrows.append(shard.arrow.drop_columns("place").append_column("place", place))
        doubtful += [number * PLACES_IN_A_SHARD + place for place in shard.doubtful_choices]
    return replace(
        first,
        source=f"{first.source} with its other shards",
        arrow=pyarrow.concat_tables(arrows, promote_options="default"),
        images=first.images and datasets.concatenate_datasets([shard.images for shard in shards]),
        first_choice=min((shard.first_choice for shard in shards if shard.first_choice is not None), default=None),
        doubtful_choices=doubtful,
        left_out=dict(sum((Counter(shard.left_out) for shard in shards), Counter())),
        shards=tuple(shard.source for shard in shards),
    )
