"""The commands of docs/instruction-tuning.md, as they stand, with a tiny model in place of each real one."""

import json
import re
import shlex
from pathlib import Path

from chat_models import questions
from support import IN_THIS_PROCESS, events, perdure_says, result, stand_in

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/instruction-tuning.md").read_text()
BLOCKS = [
    [shlex.split(line)[1:] for line in block.replace("\\\n", " ").splitlines()]
    for block in re.findall(r"```sh\n(.*?)```", PAGE, re.S)
]


def test_from_chat_files_to_a_table(chat_model, checks_in_this_process, capsys):
    assert len(BLOCKS) == 2, "each block needs a test"
    Path("examples").symlink_to(ROOT / "examples")
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", chat_model("smollm2"))
    sweep, compare = BLOCKS[0]
    perdure_says(capsys, *sweep, IN_THIS_PROCESS)
    printed = perdure_says(capsys, *compare)
    assert all(name in printed for name in ("self_distill", "1-routing", "2-numbers", "common-sense", "untrained"))
    jobs = sorted(Path("runs/chat").glob("00*"))
    assert len(jobs) == 6
    for job in jobs:  # some of which have taken over the work of others
        assert result(job)["probes"]["untrained"] == result(jobs[0])["probes"]["untrained"]
        assert len(list(job.glob("probes/*/*"))) == 3 and len(list(job.glob("predictions/*/*"))) == 4
        assert not result(job)["warnings"]


def test_trace(chat_model, capsys):
    place, text = re.search(r"`(mine/\S+)`\n\n```yaml\n(.*?)```", PAGE, re.S).groups()
    Path(place).parent.mkdir(parents=True)
    Path(place).write_text(text)
    stand_in("meta-llama/Llama-2-7b-chat-hf", chat_model("mistral"))
    names = ["C-STANCE", "FOMC", "MeetingBank", "Py150", "ScienceQA", "NumGLUE-cm", "NumGLUE-ds", "20Minuten"]
    for seed, name in enumerate(names):
        rows = [{"prompt": f"{question}\nAnswer:\n", "answer": answer} for question, answer in questions(6, seed)]
        Path("TRACE", name).mkdir(parents=True)
        for split, part in (("train", rows[:4]), ("eval", rows[4:5]), ("test", rows[5:])):
            Path("TRACE", name, f"{split}.json").write_text(json.dumps(part, indent=4))
    perdure_says(capsys, *BLOCKS[1][0], "evaluation.max_new_tokens=2", "evaluation.future_tasks=false", "out=run")
    found, steps = result("run"), [event["task"] for event in events("run", "step")]
    assert found["tasks"] == names and [steps.count(name) for name in names] == [5, 3, 7, 5, 3, 5, 5, 7]
    assert found["task_metrics"][2:5] + found["task_metrics"][7:] == [
        "rouge_l",
        "edit_similarity",
        "first_character",
        "sari",
    ]
    assert len(found["warnings"]) == 1 and "different metrics" in found["warnings"][0]
