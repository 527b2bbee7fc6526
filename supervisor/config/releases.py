"""Deploys that switch a link, such as `current`, from one release's folder to the next.

The configuration's path is kept with that link in it, so each new process follows the link to the
release of the moment. A state folder inside a release would be left behind by the next, and in time
deleted with it. So it is kept beside the link, in `.current.state`, and each release links to it.
"""

import contextlib
import os
from pathlib import Path

from supervisord_lite.runtime.kernel import mount_of

DEFAULT_STATE_DIR = ".supervisord-lite"

_USUAL_NAME = "current"


def through_links(path: Path) -> Path:
    """The absolute path, with the links by which it was reached. The kernel's own has none."""
    shells = Path(os.environ.get("PWD", ""))
    with contextlib.suppress(OSError):
        if shells.is_absolute() and shells.samefile("."):
            path = shells / path
    path = path.absolute()
    if any(folder.name == _USUAL_NAME for folder in path.parents):
        return path
    # A service manager enters `current` and leaves no trace of that.
    for release in path.parents[:3]:
        for link in (folder / _USUAL_NAME for folder in release.parents[:2]):
            with contextlib.suppress(OSError):
                if link.is_symlink() and link.samefile(release):
                    return link / path.relative_to(release)
    return path


def find_state(directory: Path, state_dir: Path) -> Path:
    """Where the state folder is, for a configuration in `directory`."""
    if any(state_dir.glob("[!.]*")):  # a release may bring an empty one, with only a `.gitkeep`
        return state_dir
    return beside_the_link(directory, state_dir) or state_dir


def beside_the_link(directory: Path, state_dir: Path) -> Path | None:
    """Where a state folder belongs that would otherwise be inside a release."""
    link = next(filter(_is_release_link, (directory, *directory.parents)), None)
    if link is None:
        return None
    inside, release = state_dir.parent.resolve() / state_dir.name, link.resolve()
    if inside == release or not inside.is_relative_to(release) or _is_on_a_volume(inside, release):
        return None
    return link.parent.resolve() / f".{link.name}.state" / inside.relative_to(release)


def _is_on_a_volume(path: Path, release: Path) -> bool:
    """What is mounted in a release outlasts it, and is where its owner wants the state."""
    for place in (path, *path.parents):
        with contextlib.suppress(OSError):  # it is yet to be made
            return mount_of(place) != mount_of(release)
    return False


def _is_release_link(path: Path) -> bool:
    """Not a shortcut that has its target's name, a link to another disk, or one of the system's."""
    try:
        return (
            path.is_symlink()
            and path.resolve().name != path.name
            and path.lstat().st_dev == path.stat().st_dev
            and (len(path.parts) > 2 or path.name == _USUAL_NAME)
            and os.access(path.parent, os.W_OK)
        )
    except OSError:
        return False
