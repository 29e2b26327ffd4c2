# Apart from config.yaml, where these overrides would beat those of an experiment or a sweep.
defaults:
  - _self_
  - override hydra/launcher: local
  - override hydra/sweeper: grid
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  # perdure makes the output folder itself, once it knows that the input is good.
  run: {dir: .}
  sweep: {dir: ., subdir: .}
  output_subdir: null
  job: {name: perdure, chdir: false}
  help:
    app_name: perdure run
    template: |
      usage: perdure run [-m] [--config-dir DIR] [--cfg job [--resolve]] [KEY=VALUE ...]

      Train one model through a sequence of tasks and measure what it forgets.

        perdure run experiment=digits method=finetune seed=1 out=runs/first
        perdure run -m method=finetune,ewc_pp seed=0,1,2

      == Groups (GROUP=OPTION; `perdure list` describes them) ==

      $APP_CONFIG_GROUPS
      == Settings (KEY=VALUE) ==

      $CONFIG
      --hydra-help lists Hydra's own flags.
