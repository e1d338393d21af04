"""`pytest --core` runs a short selection that uses every dependency, for `make test-versions`."""

import math
import re
from collections import defaultdict
from importlib.util import find_spec

from tests.support.scripts import ROOT

# Tests by name, wherever they live, under the optional packages that they or their files import.
CORE = {
    "": """
        keys_shapes_and_dtypes cartpole continuous_control the_same_data_for_any_worker_count
        split_trajs late_sparse_and_nested_keys ids_registered_at_run_time_and_local_classes
        the_signature_and_the_manual_list_every_option set_attr_reaches_the_env_through_wrappers
        workers_keep_their_snapshot_until_the_update
        weights_travel_from_wherever_the_policy_keeps_them tied_late_growing_and_bfloat16_weights
        nested_spaces_are_stored_by_name_and_actions_arrive_whole
        values_are_stored_in_the_dtype_of_their_space reset_and_step_follow_gymnasium
        a_fault_is_raised_and_ends_every_process a_gru_needs_no_setup results_equal_a_plain_loops
        batches_equal_those_of_gymnasium_envs every_dtype_text_and_agent_dimensions
        frequencies_and_weights_follow_the_formula a_resumed_buffer_goes_on_as_the_original
        the_console_shows_every_kind values_come_back_exactly torch_opens_the_single_file
        format_1_loads_and_goes_on a_checkpoint_gives_back_the_trained_policy every_command_has_help
        the_table a_run_is_saved_logged_and_resumed a_mistake_is_one_line the_floors_are_installed
        random_calls_give_what_sync_vector_env_gives a_config_reads_the_same_however_it_was_saved
    """,
    "ale_py": """
        atari_members_replay_one_by_one a_vector_env_gives_what_its_members_give_alone
        episode_statistics_of_a_vector_wrapper_survive_the_resets_of_other_members
        observation_wrappers_apply_to_last_and_first_observations
    """,
    "ale_py cv2": "atari_frames_are_preprocessed",
    "av pygame": "a_released_sac_run_is_filmed a_video_has_each_frame_of_the_episodes_and_no_more",
    "envpool": "members_replay_one_by_one a_lost_life_does_not_restart_the_game",
    "matplotlib": """
        each_component_gets_a_panel_without_the_padding
        seeds_share_a_curve_and_labels_say_what_differs
    """,
    "minari h5py matplotlib": """
        the_collectors_batches_come_back the_first_releases_dataset_opens
        d4rl_with_next_observations nested_spaces_are_lossless minari_and_we_append_in_turn
        the_picture_shows_the_data
    """,
    "mujoco": "other_envs",
    "onnx onnxruntime onnxscript torchrl": """
        every_distribution_is_right_and_fresh a_convolution_on_bytes the_torch_engine
        a_failed_export_is_quiet_and_names_the_operator
        a_compiled_wrapped_closure_acts_on_a_snapshot
    """,
    "pettingzoo torchrl": """
        agents_leave_in_the_middle_of_an_episode attributes_are_set_beneath_wrappers
    """,
    "ray": "a_batch_comes_from_ray",
    "stable_baselines3": "random_calls_give_what_dummy_vec_env_gives ppo_learns_the_same_weights",
    "tensorboard": """
        a_resumed_run_keeps_every_record_and_both_steps pictures_of_any_depth
        a_gif_plays_at_the_true_speed
    """,
    "torchrl": """
        batches_equal_torchrls attributes_are_found_through_wrappers
        all_envs_update_one_set_of_statistics
    """,
    "wandb": "every_kind_of_value_and_a_run_that_fails steps_that_go_back_keep_every_record",
}
WHOLE_FILE = "test_private_names.py"
MOST_CASES = 4  # of each test


def names_in(path):
    return set(re.findall(r"^def test_(\w+)", path.read_text(), re.MULTILINE))


def unknown_names():
    defined = set().union(*map(names_in, (ROOT / "tests").rglob("test_*.py")))
    return set(" ".join(CORE.values()).split()) - defined


def _runnable():
    installed = (names for needs, names in CORE.items() if all(map(find_spec, needs.split())))
    return set(" ".join(installed).split())


def _is_quick(item):
    return item.get_closest_marker("versions") or not item.get_closest_marker("exhaustive")


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="only what `make test-versions` runs")
    parser.addoption("--floors", action="store_true", help="require the lowest declared versions")


def pytest_configure(config):
    if config.option.core:
        config.option.markexpr = ""


def pytest_ignore_collect(collection_path, config):
    """Other files may import an extra that this Python does not have."""
    if config.option.core and collection_path.match("test_*.py"):
        is_wanted = collection_path.name == WHOLE_FILE or names_in(collection_path) & _runnable()
        return None if is_wanted else True


def pytest_collection_modifyitems(config, items):
    if not config.option.core:
        return
    names, cases = _runnable(), defaultdict(list)
    for item in items:
        if item.path.name == WHOLE_FILE or item.originalname.removeprefix("test_") in names:
            cases[item.path, item.originalname].append(item)
    # A named test always runs, even if all its cases are exhaustive.
    chosen = (list(filter(_is_quick, each)) or each for each in cases.values())
    spread = (each[:: math.ceil(len(each) / MOST_CASES)] for each in chosen)
    wanted = [item for each in spread for item in each]
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = wanted
