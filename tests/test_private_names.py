"""Names of other libraries that we look up as text, where a renaming would raise no error."""

import ast
import dis
import importlib
import inspect
import pickletools
import sys
import weakref
from abc import ABC
from functools import cache
from pathlib import Path
from pickle import dumps

import cloudpickle
import gymnasium
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rollstream
from rollstream.common.optional import is_instance_of

CHECKED = set()
# Text that looks like such a name, but is no attribute, class or module of another library.
OURS = {"_action_mask", "_final_info", "_env_statistics", "_noise", "_ou", "_VISIBLE_DEVICES"}


def checks(*names):
    CHECKED.update(names)
    return lambda test: test


@cache
def sources():
    package = Path(rollstream.__file__).parent
    return {
        str(path.relative_to(package)): list(ast.walk(ast.parse(path.read_text())))
        for path in package.rglob("*.py")
    }


def texts(nodes):
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def text_arguments(function):
    """For each call of one of our functions, the strings that it is given."""
    return [
        texts(node.args)
        for nodes in sources().values()
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == function
    ]


def own_names(nodes):
    """The attributes, functions and type variables that a file defines."""
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                yield node.attr


def is_private(text):
    parts = text.split(".")
    return all(map(str.isidentifier, parts)) and any(
        part[0] == "_" and part[1:2].isalpha() and part[-1] != "_" for part in parts
    )


def module_lookups(nodes):
    """`name in sys.modules` and `sys.modules.get(name)`."""
    for node in nodes:
        if isinstance(node, ast.Compare) and ast.unparse(node.comparators[0]) == "sys.modules":
            yield from texts([node.left])
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "get":
            yield from texts(node.args[:1]) if ast.unparse(node.func.value) == "sys.modules" else ()


def class_names(nodes):
    """`kind.__name__ == name`, and `is_instance_of`."""
    for node in nodes:
        if isinstance(node, ast.Compare) and getattr(node.left, "attr", None) == "__name__":
            yield from (text for text in texts(ast.walk(node)) if text[:1].isupper())
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "is_instance_of":
            yield from texts(node.args[2:])


def test_every_such_name_in_the_source_has_a_check():
    unchecked = set()
    for path, nodes in sources().items():
        pieces = {piece for n in nodes if isinstance(n, ast.JoinedStr) for piece in n.values}
        whole = texts(node for node in nodes if node not in pieces)
        private = set(filter(is_private, whole)) - set(own_names(nodes))
        submodules = {name for name in module_lookups(nodes) if "." in name}
        names = private | submodules | set(class_names(nodes))
        unchecked.update(f"{path}: {name}" for name in names - CHECKED - OURS)
    assert not unchecked, "Check each on a real object in this file, or add it to OURS."


@checks("_registry", "_abc", "_GLOBAL")
def test_the_standard_library():
    finalizer = weakref.finalize(held := set(), int)
    assert finalizer in weakref.finalize._registry and finalizer.peek()[0] is held
    added = [name for name in vars(type("Abstract", (ABC,), {})) if not name.startswith("__")]
    assert added and all(name.startswith("_abc") for name in added)
    loads = [op.argval for op in dis.get_instructions(lambda: nn) if op.opname.endswith("_GLOBAL")]
    assert loads == ["nn"]


@checks("_class_setstate")
def test_cloudpickles_classes():
    assert b"_class_setstate" in cloudpickle.dumps(type("Local", (), {}))


@checks("_modules", "_buffers", "_parameters", "_metadata", "_extra_state", "_save_to_state_dict")
def test_torchs_modules():
    class Stateful(nn.BatchNorm1d):
        def get_extra_state(self):
            return 7

    net = nn.Sequential(norm := Stateful(1))
    assert vars(net)["_modules"]["0"] is norm
    assert vars(norm)["_parameters"]["weight"] is norm.weight
    assert vars(norm)["_buffers"]["running_mean"] is norm.running_mean
    assert net.state_dict()._metadata["0"]["version"] >= 2
    assert net.state_dict()["0._extra_state"] == 7
    norm._save_to_state_dict = lambda state, *_: state.update(own=8)
    assert net.state_dict() == {"own": 8}


@checks("_orig_mod", "torch._dynamo")
def test_torchs_compiled_wrapper():
    wrapper = torch.compile(net := nn.Linear(1, 1), backend="eager")
    assert wrapper._orig_mod is net
    assert type(wrapper).__module__.startswith("torch._dynamo") and "torch._dynamo" in sys.modules


@checks("_load_from_bytes")
def test_torchs_pickles():
    words = {argument for _, argument, _ in pickletools.genops(dumps(torch.ones(1)))}
    assert {"torch.storage", "_load_from_bytes"} <= words


@checks("_schema", "_local_scalar_dense", "_is_all_true", "_to_copy", "_like", "_assert_async")
def test_torchs_operators():
    seen = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func.overloadpacket.__name__] = func._schema.is_mutable
            return func(*args, **(kwargs or {}))

    with Watch():
        one = torch.tensor(1.0)
        torch.distributions.Normal(one, one, validate_args=True)
        torch.rand_like(one).add_(1).double().item()
        torch._assert_async(one)
    assert {"_local_scalar_dense", "_is_all_true", "_to_copy", "rand_like"} <= seen.keys()
    assert (seen["add_"], seen["lift_fresh"], seen["_assert_async"]) == (True, False, False)
    assert inspect.ismethod(TorchDispatchMode._should_skip_dynamo)  # which we override


def test_gymnasiums_wrappers_to_torch_are_named_so():
    """Read from the source, since importing them needs packages that we do not."""
    folder = Path(gymnasium.wrappers.vector.__file__).parent
    for name in ("numpy_to_torch.py", "jax_to_torch.py"):
        body = ast.parse((folder / name).read_text()).body
        assert any(n.name.endswith("ToTorch") for n in body if isinstance(n, ast.ClassDef))


@checks("_single_action_space")
def test_gymnasiums_vector_wrappers():
    env = gymnasium.make_vec("CartPole-v1", 1, "sync")
    wrapper = gymnasium.vector.VectorWrapper(env)
    wrapper.single_action_space = space = gymnasium.spaces.Discrete(5)
    assert wrapper._single_action_space is space and not hasattr(env, "_single_action_space")
    assert issubclass(gymnasium.wrappers.vector.RecordVideo, gymnasium.vector.VectorWrapper)


def test_gymnasiums_normalizers():
    for kind in (gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward):
        wrapper = kind(gymnasium.make("CartPole-v1"), epsilon=0.5)
        assert (wrapper.epsilon, wrapper.update_running_mean) == (0.5, True)


@checks("_ezpickle_args", "_ezpickle_kwargs", "_np_random_seed")
def test_what_gymnasium_keeps_of_construction_and_seeding():
    held = vars(gymnasium.utils.EzPickle(1, two=2))
    assert held == {"_ezpickle_args": (1,), "_ezpickle_kwargs": {"two": 2}}
    env = gymnasium.make("CartPole-v1").unwrapped
    env.reset(seed=3)
    assert vars(env)["_np_random_seed"] == 3


@checks("MjData", "MujocoRenderer", "_viewers")
def test_a_mujoco_envs_parts():
    env = gymnasium.make("InvertedPendulum-v5").unwrapped
    assert is_instance_of(env.data, "mujoco", "MjData")
    assert is_instance_of(env.mujoco_renderer, "gymnasium", "MujocoRenderer")
    assert {"viewer", "_viewers"} <= vars(env.mujoco_renderer).keys()


@checks("AtariVectorEnv", "AtariEnv", "ALEInterface")
def test_ales_envs():
    pytest.importorskip("ale_py")
    game = gymnasium.make("ALE/Pong-v5").unwrapped
    assert is_instance_of(game, "ale_py", "AtariEnv")
    assert is_instance_of(vars(game)["ale"], "ale_py", "ALEInterface")
    env = gymnasium.make_vec("ALE/Pong-v5", 1)
    assert is_instance_of(env.unwrapped, "ale_py", "AtariVectorEnv")


@checks("FunctionalJaxVectorEnv")
def test_gymnasiums_vector_env_for_jax():
    source = Path(gymnasium.__file__).with_name("envs") / "functional_jax_env.py"  # it imports JAX
    assert "FunctionalJaxVectorEnv" in own_names(ast.walk(ast.parse(source.read_text())))


@checks("EnvPoolMixin")
def test_envpools_base_class():
    pool = pytest.importorskip("envpool").make_gymnasium("CartPole-v1")
    assert is_instance_of(pool, "envpool", "EnvPoolMixin")


@checks("AECEnv", "ParallelEnv")
def test_pettingzoos_base_classes_and_wrappers():
    pettingzoo = pytest.importorskip("pettingzoo")
    turns = pettingzoo.AECEnv()
    turns.metadata, turns.possible_agents, turns.render_mode = {"is_parallelizable": True}, [], None
    parallel = pettingzoo.utils.aec_to_parallel(turns)
    assert is_instance_of(turns, "pettingzoo", "AECEnv")
    assert is_instance_of(parallel, "pettingzoo", "ParallelEnv")
    assert vars(parallel)["aec_env"] is turns
    assert vars(pettingzoo.utils.BaseParallelWrapper(parallel))["env"] is parallel


@checks("BaseEnv", "Env", "Environment", "FunctionalJaxVectorEnv", "GymnaxToVectorGymWrapper")
@checks("GymnaxWrapper", "JaxToTorch", "MjxEnv", "RSLRLBraxWrapper")
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "path",
    [
        "brax.envs.Env",
        "gymnasium.envs.functional_jax_env.FunctionalJaxVectorEnv",
        "gymnasium.wrappers.vector.jax_to_torch.JaxToTorch",
        "gymnax.environments.environment.Environment",
        "gymnax.wrappers.gym.GymnaxToVectorGymWrapper",
        "gymnax.wrappers.purerl.GymnaxWrapper",
        "mani_skill.envs.sapien_env.BaseEnv",
        "mujoco_playground.MjxEnv",
        "mujoco_playground._src.wrapper_torch.RSLRLBraxWrapper",
    ],
)
def test_the_simulators_classes(path):
    pytest.importorskip("brax")  # `make test-simulators` installs them all
    module, _, name = path.rpartition(".")
    kind = getattr(importlib.import_module(module), name)
    assert (kind.__name__, kind.__module__.split(".")[0]) == (name, module.split(".")[0])


@checks("minari.dataset._storages")
def test_minaris_storages():
    pytest.importorskip("minari")
    assert "hdf5" in importlib.import_module("minari.dataset._storages").get_storage_keys()


@pytest.fixture
def envs():
    return pytest.importorskip("torchrl.envs")


@checks("ConsistentDropout", "SerialEnv")
def test_torchrls_class_names(envs):
    names = {name for names in text_arguments("is_torchrl") for name in names}
    assert "EnvBase" in names
    importlib.import_module("torchrl.modules"), importlib.import_module("torchrl.record")
    homes = [vars(module) for name, module in sys.modules.items() if name.startswith("torchrl.")]
    names |= {"VecNorm", "VecNormV2", "VideoRecorder", "ConsistentDropout", "SerialEnv"}
    for name in names:
        kinds = [home[name] for home in homes if name in home]
        assert any(k.__name__ == name and k.__module__.startswith("torchrl.") for k in kinds), name


@checks("torchrl.collectors")
def test_torchrls_collectors_have_an_abstract_base(envs):
    assert isinstance(importlib.import_module("torchrl.collectors").BaseCollector, type(ABC))


@checks("_env", "_EnvWrapper", "_reset")
def test_torchrls_gym_env(envs):
    single = envs.GymWrapper(inner := gymnasium.make("CartPole-v1"))
    assert vars(single)["_env"].unwrapped is inner.unwrapped
    assert is_instance_of(single, "torchrl", "_EnvWrapper")
    assert single.reset_keys == ["_reset"]


@checks("_torchrl_native_autoreset", "_post_step_mdp_hooks")
def test_torchrls_envs_that_reset_themselves(envs):
    plain = envs.GymEnv("CartPole-v1")
    assert plain._post_step_mdp_hooks is None
    plain._torchrl_native_autoreset = True  # as its Isaac Lab and mjlab envs do
    outer = envs.TransformedEnv(plain, envs.StepCounter())
    assert vars(outer)["_torchrl_native_autoreset"] and callable(outer._post_step_mdp_hooks)


@checks("_compiled_step_and_maybe_reset")
def test_torchrls_compiled_env(envs):
    env = envs.GymEnv("CartPole-v1")
    assert "_compiled_step_and_maybe_reset" not in vars(env)
    assert "_compiled_step_and_maybe_reset" in vars(env.compile(backend="eager"))


@checks("_td", "_loc")
@pytest.mark.filterwarnings("ignore:.*VecNorm")
@pytest.mark.parametrize("kind, name", [("VecNorm", "_td"), ("VecNormV2", "_loc")])
def test_torchrls_statistics(envs, kind, name):
    norm = getattr(envs, kind)(in_keys=["observation"])
    assert getattr(norm, name) is None
    envs.TransformedEnv(envs.GymEnv("CartPole-v1"), norm).rollout(2)
    assert getattr(norm, name) is not None
    assert kind == "VecNorm" or norm.stateful is True


@checks("_ou_prev_noise")
def test_torchrls_drifting_noise(envs):
    from torchrl.modules import OrnsteinUhlenbeckProcessModule

    env = envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.InitTracker())
    noise = OrnsteinUhlenbeckProcessModule(env.action_spec)
    with envs.set_exploration_type(envs.ExplorationType.RANDOM):
        assert "_ou_prev_noise" in noise(env.rand_action(env.reset()))
