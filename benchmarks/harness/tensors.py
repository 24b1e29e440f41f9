"""Observations that are not 8-bit pictures, as frames of one stream.

The float images are made from workload.py's recordings. MuJoCo's depth and segmentation are
rendered once and kept beside those. Boards and tokens are generated.
"""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

from harness.workload import (
    GAME_STEPS,
    N_ENVS,
    RECORDINGS,
    SCENE_STEPS,
    SHORT_SCENES,
    recording,
)

ITEMS = 2_000
RENDERED_STEPS, EPISODE_STEPS, SIDE = 600, 150, 96
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)  # ImageNet's


def pictures(name: str, is_channels_first: bool) -> np.ndarray:
    steps = GAME_STEPS if name == "MsPacman" else SHORT_SCENES.get(name, SCENE_STEPS)
    with np.load(recording(name, N_ENVS, steps)) as file:
        frames = np.concatenate(file["frames"][:SCENE_STEPS].swapaxes(0, 1))
    return np.ascontiguousarray(np.moveaxis(frames, -1, 1)) if is_channels_first else frames


def scaled(frames: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    return frames.astype(dtype) / dtype(255)


def normalised(frames: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    shape = (3,) if frames.shape[-1] == 3 else (3, 1, 1)
    return ((scaled(frames) - MEAN.reshape(shape)) / STD.reshape(shape)).astype(dtype)


# The recording, whether its channels come first, and how it is turned into floats.
FLOAT_IMAGES: dict[str, tuple[str, bool, Callable[[np.ndarray], np.ndarray]]] = {
    "MsPacman / 255, float32": ("MsPacman", True, scaled),
    "MsPacman / 255, float64": ("MsPacman", True, partial(scaled, dtype=np.float64)),
    "Crafter / 255, float32": ("Crafter", True, scaled),
    "Crafter / 255, float16, channels last": ("Crafter", False, partial(scaled, dtype=np.float16)),
    "MiniGrid / 255, float32, channels last": ("MiniGrid", False, scaled),
    "walker-walk normalised, float32": ("walker-walk", True, normalised),
    "PushT normalised, float32, channels last": ("PushT", False, normalised),
    "Video normalised, float16": ("Video", True, partial(normalised, dtype=np.float16)),
}


def render_ant() -> dict[str, np.ndarray]:
    """Depth from a camera on Ant's torso, and depth and segmentation from its tracking camera."""
    os.environ.setdefault("MUJOCO_GL", "osmesa")  # renders without a display
    import gymnasium
    import mujoco

    with gymnasium.make("Ant-v5") as env:
        specification = mujoco.MjSpec.from_file(env.unwrapped.fullpath)
    specification.body("torso").add_camera(
        name="torso", pos=[0.25, 0, 0.2], xyaxes=[0, -1, 0, 0.6, 0, 0.8], fovy=80
    )
    model, rng = specification.compile(), np.random.default_rng(0)
    world = mujoco.MjData(model)
    views: dict[str, list[np.ndarray]] = {"torso": [], "track": [], "segmentation": []}
    with mujoco.Renderer(model, SIDE, SIDE) as renderer:
        for step in range(RENDERED_STEPS):
            if step % EPISODE_STEPS == 0:
                mujoco.mj_resetData(model, world)
            world.ctrl = rng.uniform(-1, 1, model.nu)
            mujoco.mj_step(model, world, 5)
            renderer.enable_depth_rendering()
            for camera in "torso", "track":
                renderer.update_scene(world, camera)
                views[camera].append(renderer.render())
            renderer.enable_segmentation_rendering()
            views["segmentation"].append(renderer.render()[..., 0])
    return {name: np.array(frames) for name, frames in views.items()}


def ant(view: str) -> np.ndarray:
    path = RECORDINGS / f"Ant-cameras-{RENDERED_STEPS}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, **render_ant())
    with np.load(path) as file:
        return file[view]


def millimetres(view: str) -> np.ndarray:
    return np.minimum(ant(view) * 1000, 65_535).round().astype(np.uint16)


def go_planes() -> np.ndarray:
    """AlphaGo Zero's 17 planes: both players' stones in the last 8 positions, and whose turn it is.

    The moves are random, and no stone is captured.
    """
    rng, items = np.random.default_rng(0), np.zeros((ITEMS, 17, 19 * 19), np.float32)
    for game in items.reshape(-1, 200, 17, 19 * 19):
        history = np.zeros((8, 2, 19 * 19), np.float32)
        for move, point in enumerate(rng.permutation(19 * 19)[: len(game)]):
            history = np.concatenate([history[:1], history[:-1]])
            history[0, move % 2, point] = 1
            game[move, :16] = history[:, [1 - move % 2, move % 2]].reshape(16, -1)
            game[move, 16] = move % 2
    return items.reshape(ITEMS, 17, 19, 19)


def padded_tokens() -> np.ndarray:
    """Texts of 20 to 300 tokens, by Zipf's law from a vocabulary of 50,000, padded to 512."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, 50_001)
    tokens = rng.choice(len(shares), (ITEMS, 512), p=shares / shares.sum()) + 1
    return np.where(np.arange(512) < rng.integers(20, 300, (ITEMS, 1)), tokens, 0)


def one_hot_vectors() -> np.ndarray:
    return np.eye(2_000, dtype=np.float32)[np.random.default_rng(0).integers(2_000, size=ITEMS)]


OTHER_TENSORS: dict[str, Callable[[], np.ndarray]] = {
    "Depth in metres, Ant's torso": partial(ant, "torso"),
    "Depth in millimetres, Ant's torso": partial(millimetres, "torso"),
    "Depth in metres, tracking camera": partial(ant, "track"),
    "Depth in millimetres, tracking camera": partial(millimetres, "track"),
    "Segmentation, int32": partial(ant, "segmentation"),
    "Go planes, float32": go_planes,
    "Padded tokens, int64": padded_tokens,
}
