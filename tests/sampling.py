"""What `make test` leaves for `make test-release`. This plugin acts only when pytest is given `--sample=TEXT`.

The tests in `RELEASE_ONLY` are then left out, and the cases marked `release`, such as those in Firefox. Of a test that
is marked `sampled(n)`, every nth case runs, and the text decides which.
An n in `SAMPLED` takes the place of the mark. Of a group in `IN_TURNS`, every nth test runs.
The Makefile gives the commit as the text, so every case has its turn in time.
"""

import random
from collections import defaultdict

import pytest

#: The comment above a group of these says what `make test` has of the same feature.
RELEASE_ONLY = {
    # The rest of their file, and the other tests of two ranks.
    "corpus/test_pretraining.py::test_two_ranks_and_accumulation_equal_one_batch",
    # The rest of test_clusters.py and test_lost_work.py, against stand-ins for the cluster.
    "sweeps/test_clusters.py::test_ray",
    "sweeps/test_clusters.py::test_submitit",
    # The same kinds of run on made-up data, and the manual's other commands.
    "test_guides.py::test_the_class_incremental_study",
    "test_guides.py::test_preferences_rewards_and_measuring",
    "test_guides.py::test_blurry_streams",
    "test_guides.py::test_a_method_of_ones_own_is_compared_with_its_rivals",
    "updating/test_guide.py::test_with_minilm",
    # The rest of their files.
    "instructions/test_tools_and_reasoning.py::test_a_model_learns_to_call_and_its_export_is_prompted_as_it_was",
    "updating/test_gate.py::test_the_report_opens_with_what_got_worse",
    "updating/test_label_edits.py::test_a_table_with_several_labels_for_a_row_is_gated_edited_and_evaluated",
    "instructions/test_probes.py::test_on_the_published_probes",
    "runs/test_run.py::test_minilm_learns_two_real_clinc_domains",
    # test_ranks.py, and the tests of two ranks for each method, each kind of growth and the closed-form heads.
    "objectives/test_grpo.py::test_two_ranks_equal_one_also_where_one_has_no_rows",
    "objectives/test_grpo.py::test_a_reward_that_fails_on_one_rank_stops_both_with_its_row",
    "methods/test_combined.py::test_two_ranks_match_one_through_growth",
    "plasticity/test_cures.py::test_two_ranks_that_accumulate_match_one_that_does_not",
    "sweeps/test_local.py::test_one_failing_rank_fails_its_own_job_alone",
    "instructions/test_probes.py::test_two_ranks_find_what_one_does",
    "instructions/test_drift.py::test_two_ranks_find_what_one_does",
    "measuring/test_own_runs.py::test_two_ranks_find_what_the_run_did",
    "measuring/test_other_trainers.py::test_the_trainers_checkpoints_of_different_ranks_and_targets",
    "objectives/test_dpo.py::test_two_ranks_equal_one",
    "python_api/test_callbacks.py::test_a_sweep_s_jobs_and_two_ranks_each_get_a_copy",
    "runs/test_ranks.py::test_under_torchrun",
    # The rest of their files, and the tests that kill and resume a run or a sweep.
    "large/test_fetch.py::test_after_a_fetch_a_sweep_makes_no_request_even_from_a_copy_of_the_cache",
    "large/test_sharding.py::test_two_ranks_match_one_resume_to_the_bit_after_a_kill_and_open_under_ddp",
    "sweeps/test_tpe.py::test_a_killed_search_resumes_and_optimises_validation_over_all_seeds",
    "streams/test_stream_runs.py::test_a_killed_stream_resumes_to_the_bit",
    # The rest of test_classifiers.py, and the exports of the stored runs.
    "exporting/test_classifiers.py::test_a_run_in_bfloat16_is_exported_in_float32",
    "exporting/test_classifiers.py::test_onnx_permutes_numbers_as_the_task_does",
    # The rest of test_plan.py, and the estimate that every run of a pretrained model makes.
    "large/test_plan.py::test_every_architecture_has_an_estimate_for_its_batch",
}
#: Slow tests that repeat one check over many methods, models or files, each with its n.
SAMPLED = {
    "classes/test_defaults.py::test_the_run_stores_what_it_chose": 2,
    "classes/test_heads_in_runs.py::test_an_exported_head_that_is_not_linear_is_as_the_manual_says": 2,
    "classes/test_heads_in_runs.py::test_any_method_in_any_scenario_scores_as_its_saved_model_does": 4,
    "classes/test_heads_in_runs.py::test_the_same_head_in_one_task_as_in_ten_with_nothing_trained": 2,
    "classes/test_keeping_training.py::test_resuming_within_a_trial_is_exact": 2,
    "classes/test_vision.py::test_a_convolutional_backbone_needs_no_settings": 4,
    "configuration/test_settings_take_effect.py::test_a_key_that_nothing_reads_is_named": 2,
    "exporting/test_classifiers.py::test_onnx_with_any_head": 12,
    "instructions/test_packing.py::test_the_same_losses_gradients_and_fisher": 2,
    "instructions/test_per_task.py::test_a_task_has_its_own_length_and_learning_rate": 2,
    "instructions/test_rows.py::test_a_run_predicts_and_learns_online_from_rows_of_its_own_form": 2,
    "large/test_check.py::test_a_table_of_positions_that_does_not_train_fails": 2,
    "large/test_loading.py::test_a_bfloat16_base_trains_in_float32_resumes_and_exports": 2,
    "large/test_memory_of_batches.py::test_the_plan_counts_attention_weights_where_a_kernel_keeps_them": 2,
    "large/test_plan.py::test_it_has_the_rows_steps_and_parameters_of_the_run": 2,
    "merging/test_folders.py::test_the_method_equals_the_command_on_separate_adapters": 4,
    "methods/test_in_runs.py::test_the_cost_is_recorded": 2,
    "methods/test_in_runs.py::test_warnings": 2,
    "models/test_architectures.py::test_a_decoder_starts_as_it_does_in_transformers": 2,
    "models/test_architectures.py::test_a_pad_token_without_an_embedding": 2,
    "models/test_architectures.py::test_native_pooling_exports_a_classifier_that_agrees": 4,
    "models/test_architectures.py::test_the_fisher_is_the_sum_of_each_examples_squared_gradient": 2,
    "objectives/test_outside.py::test_the_references_pass_changes_nothing": 2,
    "online/test_defaults.py::test_a_learned_task_gains_a_new_label": 4,
    "online/test_learner.py::test_any_kind_of_run_goes_on": 2,
    "online/test_methods.py::test_a_saved_learner_goes_on_to_the_bit": 2,
    "reporting/test_tracking.py::test_wandbs_own_commands_keep_everything_from_the_server": 2,
    "runs/test_export.py::test_a_native_classifier_loads_in_transformers_with_its_labels": 4,
    "runs/test_export.py::test_a_peft_adapter_gives_the_same_logits_here": 2,
    "runs/test_export.py::test_an_export_that_would_be_wrong_is_refused_and_writes_nothing": 2,
    "runs/test_resume.py::test_a_damaged_checkpoint_falls_back_and_says_so": 2,
    "runs/test_run.py::test_bf16_learns_with_float32_adapters": 2,
    "runs/test_run.py::test_other_settings_learn": 2,
    "sweeps/test_extend_and_rerun.py::test_seeds_that_are_added_with_a_change_that_resuming_allows_are_pooled": 2,
    "sweeps/test_planning.py::test_every_shipped_sweep_plans_valid_jobs": 2,
    "tasks/test_builders.py::test_a_vision_transformer_learns_from_image_folders": 2,
    "test_extending.py::test_the_adapter_on_an_mlp": 2,
    "test_extending.py::test_the_callbacks_in_a_readers_own_module": 2,
    "test_extending.py::test_the_head_gives_cosines_in_every_scenario": 2,
    "test_fast_paths.py::test_a_cached_frozen_prefix_changes_no_result_and_runs_once_for_each_row": 2,
    "training/test_guard.py::test_a_bad_step_changes_no_weight_moment_or_fisher": 2,
    "training/test_steps.py::test_batches_without_rows_change_nothing": 2,
    "streams/test_timeline.py::test_a_stopped_timeline_resumes_to_the_bit": 2,
    "streams/test_timeline.py::test_every_row_is_learned_in_time_order": 2,
    "streams/test_timeline.py::test_no_later_row_changes_what_was_computed_before": 2,
    "classes/test_heads_in_runs.py::test_a_stream_of_new_classes_gives_the_head_of_one_run": 4,
    "classes/test_calibration.py::test_every_head_is_calibrated_and_marks_what_is_unlike_its_classes": 2,
    "classes/test_heads_in_runs.py::test_resuming_within_a_later_task_is_exact": 3,
    "configuration/test_settings_take_effect.py::test_every_key": 16,
    "growth/test_defaults.py::test_a_layer_that_no_fisher_would_hold_trains_through_lora": 3,
    "growth/test_inheritance.py::test_inheriting_forgets_less_than_leaving_the_new_weights_free": 2,
    "growth/test_net2net.py::test_a_grown_run_resumes_loads_and_exports": 8,
    "growth/test_net2net.py::test_two_ranks_grow_alike": 5,
    "growth/test_trials.py::test_a_run_that_is_stopped_while_it_decides_resumes_to_the_bit": 3,
    "growth/test_trials.py::test_a_run_whose_trials_all_decline_is_the_run_without_growth_to_the_bit": 4,
    "instructions/test_probes.py::test_every_row_is_scored_as_the_harness_scores_it": 3,
    "instructions/test_probes.py::test_other_architectures_and_a_prompt_over_the_models_limit": 3,
    "instructions/test_self_distill.py::test_it_resumes_exactly_also_in_a_combination": 2,
    "large/test_pretend_gpu.py::test_a_table_and_several_labels": 2,
    "large/test_pretend_gpu.py::test_no_tensor_is_on_the_wrong_device": 14,
    "large/test_quantized.py::test_a_run_equals_one_on_the_rounded_weights_through_growth_resuming_and_export": 4,
    "large/test_sharding.py::test_ranks_with_unequal_passes_do_not_deadlock": 2,
    "methods/test_auto_strength.py::test_trials_leave_no_trace": 4,
    "methods/test_combined.py::test_beside_a_member_of_no_strength_a_method_is_what_it_is_alone": 2,
    "methods/test_combined.py::test_it_grows_resumes_to_the_bit_and_evaluates": 4,
    "methods/test_ewc_pp.py::test_it_forgets_less_than_fine_tuning_and_logs_its_penalty_apart": 2,
    "methods/test_fit_task.py::test_it_keeps_the_first_task_better_than_fine_tuning": 6,
    "methods/test_in_runs.py::test_init_from_continues_as_one_run_would": 8,
    "methods/test_in_runs.py::test_it_keeps_the_first_task_better_than_fine_tuning": 4,
    "methods/test_in_runs.py::test_on_a_transformer_and_on_a_quantised_one": 10,
    "methods/test_in_runs.py::test_two_ranks_that_accumulate_match_one_that_does_not": 14,
    "methods/test_in_runs.py::test_with_growth_it_resumes_to_the_bit_and_evaluates_to_its_matrix": 8,
    "methods/test_routed.py::test_each_row_is_scored_and_predicted_as_the_task_that_is_chosen_for_it": 3,
    "models/test_architectures.py::test_from_training_to_peft": 8,
    "objectives/test_dpo.py::test_losses_and_gradients_are_those_of_trl": 2,
    "objectives/test_mixed.py::test_every_method_works_with_every_objective_or_is_refused_by_name": 86,
    "objectives/test_pair_rows.py::test_answers_longer_than_the_model_takes_are_cut_and_a_prompt_may_be_empty": 2,
    "online/test_learner.py::test_a_new_task_is_learned_with_the_benchmarks_labels_or_with_those_that_come": 8,
    "online/test_methods.py::test_a_transformer_meets_a_new_task_with_new_labels": 6,
    "online/test_methods.py::test_adapt_protects_the_runs_task_by_the_runs_method": 3,
    "reporting/test_report.py::test_many_tasks_stay_legible_on_a_desk_and_on_a_phone": 2,
    "runs/test_export.py::test_an_exported_adapter_and_a_merged_model_give_the_same_logits": 4,
    "runs/test_ranks.py::test_ranks_stay_identical_through_growth_and_a_fault_on_one": 2,
    "runs/test_ranks.py::test_two_ranks_match_one": 2,
    "runs/test_saved_model.py::test_evaluate_gives_the_last_row_of_the_matrix": 8,
    "runs/test_saved_model.py::test_what_a_method_does_to_the_base_is_stored_resumed_and_learned_on": 3,
    "sweeps/test_composing.py::test_jobs_have_the_settings_of_a_full_composition": 3,
    "sweeps/test_planning.py::test_the_sweeps_behind_the_results_still_plan": 2,
    "sweeps/test_sharing.py::test_every_setting_that_a_method_declares_first_matters_after_task_1": 4,
    "updating/test_gate.py::test_a_gate_that_could_judge_nothing_is_refused_before_training": 2,
    "updating/test_label_edits.py::test_every_head_takes_edits_and_its_method_goes_on": 8,
    "runs/test_evaluate_file.py::test_a_model_that_writes_scores_as_in_the_run": 3,
    "tasks/test_generative.py::test_labels_are_learned_as_words_with_lora_and_ewc": 2,
    "updating/test_update.py::test_a_buffer_outlasts_the_files": 8,
    "updating/test_update.py::test_a_trained_head_gains_labels_in_any_scenario": 6,
    "updating/test_update.py::test_every_method_goes_on_twice": 19,
    "updating/test_probabilities.py::test_it_outlasts_months_of_few_rows_and_few_classes": 2,
    "test_fast_paths.py::test_scores_in_batches_equal_those_of_one_row_at_a_time": 3,
}
#: Groups of slow tests that make one check, each for a feature whose other tests always run. Each has its n.
IN_TURNS = {
    # Long tests of a whole path, whose parts the rest of their files check.
    (
        "large/test_check.py::test_this_machine_passes",
        "instructions/test_probes.py::test_the_harness_is_handed_the_live_model_and_leaves_the_run_alone",
        "test_fast_paths.py::test_a_compiled_run_equals_the_plain_one_fisher_included",
        "reporting/test_tracking.py::test_rows_that_the_server_lost_are_sent_again_and_no_others",
    ): 2,
    # `perdure watch` in a browser.
    (
        "reporting/test_live.py::test_the_live_view_picks_up_new_runs_and_new_steps_and_a_death",
        "reporting/test_live.py::test_a_folder_of_different_runs_has_a_short_page_with_their_names_the_running_first",
    ): 2,
    # One run's page in a browser. test_report.py always draws one, and the rest of their files check the words.
    (
        "reporting/test_status.py::test_after_a_stop_a_resume_and_a_kill_the_page_tells_of_the_kill",
        "reporting/test_growth_table.py::test_the_table_counts_steps_as_the_terminal_does",
        "reporting/test_growth_table.py::test_further_growths_and_loans_say_what_they_added_and_the_charts_explain_them",
        "reporting/test_status.py::test_a_diverged_run_shows_its_peak_of_memory",
        "reporting/test_stages.py::test_the_page_leads_with_what_each_stage_cost",
        "reporting/test_streams.py::test_a_streams_page_opens_with_its_predictions_against_the_baselines",
        "classes/test_confusions.py::test_the_page_names_confusions_and_classes_and_shows_forgotten_pictures",
        "classes/test_confusions.py::test_an_updates_page_says_whether_to_ship_and_shows_the_pictures_that_became_wrong",
    ): 4,
    # Two ranks give what one does. test_ranks.py always checks that of the loop itself.
    (
        "classes/test_heads_in_runs.py::test_two_ranks_give_the_same_head_and_the_same_drift",
        "classes/test_keeping_training.py::test_two_ranks_choose_as_one_does",
        "growth/test_trials.py::test_two_ranks_end_a_loan_about_as_one_does",
        "growth/test_trials.py::test_two_ranks_decide_as_one_does",
        "methods/test_auto_strength.py::test_two_ranks_find_what_one_does",
        "methods/test_calibration.py::test_two_ranks_calibrate_as_one_does",
        "methods/test_routed.py::test_two_ranks_and_init_from_give_the_router_of_one_run",
        "objectives/test_outside.py::test_it_is_chosen_by_name_in_a_sweep_and_two_ranks_match_one",
        "runs/test_patience.py::test_two_ranks_end_at_the_step_that_one_does",
        "test_extending.py::test_the_projection_resumes_and_two_ranks_match_one",
    ): 3,
    # A new Python imports everything and trains. All other commands are forked.
    (
        "cli/test_commands.py::test_a_piped_run_prints_plain_progress_then_the_matrix_and_no_warnings",
        "cli/test_commands.py::test_the_wheel_runs_outside_the_checkout",
        "sweeps/test_local.py::test_a_sweep_of_text_jobs_prints_no_library_warning",
    ): 2,
    # One more kind of run keeps its tensors on the pretend GPU. The rest of the file always checks some.
    (
        "large/test_pretend_gpu.py::test_an_update",
        "large/test_pretend_gpu.py::test_resuming_scoring_and_adapting_give_the_cpus_numbers",
        "large/test_pretend_gpu.py::test_a_mixture_of_experts_grows",
        "classes/test_keeping_training.py::test_remembered_features_change_nothing",
    ): 4,
    # One more kind of run is stopped and goes on. test_resume.py always checks that of the loop itself.
    (
        "runs/test_ranks.py::test_a_transformer_signalled_on_one_rank_saves_and_resumes_exactly",
        "sweeps/test_local.py::test_a_stopped_sweep_leaves_no_process_and_resumes_without_redoing_work",
        "sweeps/test_halving.py::test_a_stopped_sweep_resumes_and_its_survivor_equals_an_unbroken_run",
        "methods/test_auto_strength.py::test_it_resumes_within_a_trial_and_within_a_task_and_goes_on_from_a_finished_run",
        "classes/test_defaults.py::test_a_run_resumes_with_its_choice_and_a_derived_one_chooses_again",
        "runs/test_past_tasks.py::test_a_long_sequence_is_thinned_summed_up_and_resumed_to_the_bit",
    ): 2,
    # `perdure measure` scores one more kind of model.
    (
        "large/test_pretend_gpu.py::test_measuring_an_adapter_and_a_whole_model",
        "measuring/test_other_trainers.py::test_an_adapter_on_the_whole_model_before_it",
        "measuring/test_own_runs.py::test_a_base_that_the_run_made_and_what_does_not_fit_it",
    ): 3,
    # Runs that sample their own answers.
    (
        "objectives/test_grpo.py::test_rows_without_a_response_have_their_drift_along_the_earlier_models_answers",
        "objectives/test_grpo.py::test_a_function_gets_what_trl_would_give_it",
        "objectives/test_grpo.py::test_tool_call_as_the_reward_is_also_the_metric",
        "objectives/test_grpo.py::test_beside_a_supervised_task_each_file_is_scored_as_rows_of_its_kind_are",
        "objectives/test_grpo.py::test_accumulation_changes_neither_the_samples_nor_the_step",
        "objectives/test_on_policy_distill.py::test_it_resumes_to_the_bit",
    ): 2,
    # What a stage keeps of its objective outlasts the stage. test_dpo.py always checks that of the scores.
    (
        "large/test_pretend_gpu.py::test_pairs_and_own_answers_are_trained_scored_and_rehearsed",
        "objectives/test_dpo.py::test_a_buffer_of_pairs_outlasts_their_files",
        "objectives/test_dpo.py::test_replay_keeps_a_preference_that_the_next_task_teaches_against",
        "objectives/test_mixed.py::test_a_reward_stage_is_rehearsed_by_its_greedy_answers_also_after_resuming",
        "objectives/test_mixed.py::test_init_from_keeps_the_learned_tasks_objectives_and_imports_nothing_unasked",
    ): 5,
    # A base is sharded over two ranks.
    (
        "large/test_sharding.py::test_a_model_that_is_built_whole_is_sharded_afterwards",
        "large/test_sharding.py::test_a_run_of_one_device_goes_on_sharded_and_no_rank_holds_a_whole_matrix",
    ): 2,
    # Trained at full length, it does what the manual says.
    (
        "growth/test_trials.py::test_growth_follows_the_need",
        "runs/test_not_learned.py::test_a_penalty_that_is_too_strong_is_named_everywhere_also_after_resuming",
        "test_extending.py::test_the_callbacks_in_a_readers_own_module",
        "test_extending.py::test_the_projection_protects",
    ): 2,
}

_LEFT_OUT = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="TEXT", help="leave out the slowest tests, and cases that this text chooses")


def chosen_cases(cases, every, seed):
    """Every nth case, and at least one."""
    first = random.Random(seed).randrange(min(every, len(cases)))
    return cases[first::every]


@pytest.hookimpl(tryfirst=True)  # before `-k`, which would change what is chosen
def pytest_collection_modifyitems(config, items):
    if (sample := config.getoption("--sample")) is None:
        return
    cases_by_test, kept = defaultdict(list), set()
    resting = [set(group) - set(chosen_cases(group, n, f"{sample} {group[0]}")) for group, n in IN_TURNS.items()]
    for_the_release = RELEASE_ONLY.union(*resting)
    for item in items:
        test = item.nodeid.removeprefix("tests/").partition("[")[0]
        if test not in for_the_release and not item.get_closest_marker("release"):
            cases_by_test[test].append(item)
    for test, cases in cases_by_test.items():
        marker = cases[0].get_closest_marker("sampled")
        kept.update(chosen_cases(cases, SAMPLED.get(test, marker.args[0] if marker else 1), f"{sample} {test}"))
    left_out = [item for item in items if item not in kept]
    items[:] = [item for item in items if item in kept]
    config.hook.pytest_deselected(items=left_out)
    config.stash[_LEFT_OUT] = len(left_out)
    if hasattr(config, "workeroutput"):  # under xdist, only the workers collect
        config.workeroutput["left_out"] = len(left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if left_out := getattr(node, "workeroutput", {}).get("left_out"):  # a worker that crashed has no output
        node.config.stash[_LEFT_OUT] = left_out


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash.get(_LEFT_OUT, 0):
        terminalreporter.write_line(
            f"{left_out} tests were left for `make test-release`. "
            f"To repeat this choice: make test SAMPLE={config.getoption('--sample')}"
        )
