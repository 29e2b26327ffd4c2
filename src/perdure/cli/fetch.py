"""`perdure fetch`"""

from perdure.cli import _jobs


def main(arguments: list[str]) -> None:
    parser = _jobs.parser("fetch", "Download all that a run or a sweep needs, so that it then makes no request.")
    jobs, _ = _jobs.jobs(parser.parse_intermixed_args(arguments))

    from huggingface_hub import constants

    from perdure.sweeps.planning.preview import fetch

    if not (fetched := fetch(jobs)):
        print("Nothing to fetch: the model and the data are on this machine.")
    else:
        print(*(f"Fetched {name}" for name in fetched), sep="\n")
        print(f"They are in the Hugging Face cache. On the node, set HF_HOME={constants.HF_HOME}, or to a copy of it.")
    if any(job.settings["choices"].get("tracker") == "wandb" for job in jobs):
        print("tracker=wandb needs its server. On the node set WANDB_MODE=offline, and later use `perdure sync`.")
