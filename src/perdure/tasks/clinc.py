"""`benchmark=clinc`: the ten domains of CLINC150 (Larson et al. 2019), each a task of fifteen intents."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from perdure.errors import InputError
from perdure.tasks.benchmark import Benchmark, TaskData
from perdure.tasks.clinc_domains import DOMAINS
from perdure.tasks.files import labelled_texts, read_task
from perdure.tasks.jsonl import Columns

_HUB_ID, _HUB_CONFIG = "clinc/clinc_oos", "plus"


@dataclass
class Clinc(Benchmark):
    def task_names(self, data_dir: Path | None) -> list[str]:
        return list(DOMAINS)

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        if data_dir is None:
            tables = {split: _domain(table, DOMAINS[name].split()) for split, table in self._hub.items()}
            return labelled_texts(name, tables, {split: f"{_HUB_ID} ({split})" for split in tables})
        folder = data_dir / "clinc150" / name
        if not folder.is_dir():
            raise InputError(
                f"{folder} does not exist. data_dir must hold clinc150/<domain>/train.jsonl[.gz] and so on; "
                "leave data_dir unset to download the data."
            )
        return read_task(folder, Columns())

    @cached_property
    def _hub(self) -> Any:
        import datasets

        try:
            return datasets.load_dataset(_HUB_ID, _HUB_CONFIG)
        except Exception as error:  # the hub client's network errors share no base class
            cause = str(error).strip().splitlines()[0]
            raise InputError(
                f"{_HUB_ID} could not be loaded from the Hugging Face hub: {cause}\n"
                "To work from local files, set data_dir to a folder that holds clinc150/."
            ) from None


def _domain(table: Any, intents: list[str]) -> Any:
    """The rows of one domain. The hub's copy has no domain column, and has out-of-scope queries too."""
    import datasets

    names = table.features["intent"].names
    if missing := set(intents) - set(names):
        raise InputError(f"{_HUB_ID} has no intent '{min(missing)}'. Use local files, with data_dir.")
    rows = [
        {"text": row["text"].strip(), "text_pair": None, "label": names[row["intent"]], "line": line}
        for line, row in enumerate(table.to_list(), start=1)
        if names[row["intent"]] in intents
    ]
    return datasets.Dataset.from_list(rows)
