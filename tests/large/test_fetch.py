"""`perdure fetch`, and a machine that lacks W&B, plotly and perdure's own installation."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from hub_stand_in import hub
from support import QUICK, Command, lose_wandb_plotly_and_the_installation, perdure_says, result

# datasets would also ask two other hosts, for a summary of the data set and to count the download.
ONLY_THE_HUB = "import datasets; datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False"
COMMAND = "import sys; from perdure.cli import main; sys.exit(main(sys.argv[1:]))"


def command(*arguments, first="pass", **environment):
    script = [sys.executable, "-c", f"{first}; {COMMAND}", *arguments]
    done = subprocess.run(script, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_after_a_fetch_a_sweep_makes_no_request_even_from_a_copy_of_the_cache(tiny, text_tasks, tmp_path):
    folders = {"lab/writer": tiny("llama-chat"), "lab/reader": tiny("bert"), "lab/animals": text_tasks / "animals"}
    overrides = ["-m", "benchmark=hub", "benchmark.path=lab/animals", "model.name=lab/writer,lab/reader"]
    overrides += ["train.steps_per_task=1", "benchmark.max_test_rows=4", "model.dtype=bfloat16"]

    def at(home):
        caches = {"HF_HUB_CACHE": f"{tmp_path / home}/hub", "HF_DATASETS_CACHE": f"{tmp_path / home}/datasets"}
        return {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / home), "HF_HUB_OFFLINE": "0", **caches}

    with hub(folders) as server:
        said = command("fetch", *overrides, first=ONLY_THE_HUB, **at("login")).stdout
        assert said.splitlines()[:3] == [
            f"Fetched {n}" for n in ("data lab/animals", "model lab/writer", "model lab/reader")
        ]
        assert any(path.endswith("model.safetensors") for path in server.requests)
        server.requests.clear()
        shutil.move(tmp_path / "login", tmp_path / "node")
        command("run", *overrides, "out=sweep", **at("node"))
        assert server.requests == []
    assert [result(job)["status"] for job in Path("sweep").glob("0*")] == ["finished"] * 2


def test_with_local_inputs_there_is_nothing_to_fetch(on_text, capsys):
    said = perdure_says(capsys, "fetch", *on_text, "tracker=wandb")
    assert said.startswith("Nothing to fetch") and "WANDB_MODE=offline" in said


def test_a_run_needs_neither_wandb_nor_plotly_nor_an_installation():
    done = Command("run", *QUICK, "out=run", prepare=lose_wandb_plotly_and_the_installation).expect(0)
    assert result("run")["status"] == "finished" and result("run")["environment"]["versions"]["perdure"]
    assert "report.html could not be drawn" in done.err
