"""Supports deploys that switch a symlink, such as `current`, from one release folder to the next.

The configuration's path is kept with that link unresolved, so each new process follows the link to
the latest release. A state folder inside a release would be left behind at the next deploy, and in
time deleted with its release. So the state is kept beside the link, in `.current.state`, and each
release has a symlink to it.
"""

import contextlib
import os
from pathlib import Path

from supervisord_lite.runtime.kernel import mount_of

DEFAULT_STATE_DIR = ".supervisord-lite"

_USUAL_NAME = "current"


def through_links(path: Path) -> Path:
    """Makes the path absolute, keeping the symlinks by which the user reached it.

    `os.getcwd()` has them resolved, so $PWD is used if it names the same folder.
    """
    shells = Path(os.environ.get("PWD", ""))
    with contextlib.suppress(OSError):
        if shells.is_absolute() and shells.samefile("."):
            path = shells / path
    path = path.absolute()
    if any(folder.name == _USUAL_NAME for folder in path.parents):
        return path
    # A service manager changes into `current` without setting $PWD, so look for a link of that name
    # that leads to this release.
    for release in path.parents[:3]:
        for link in (folder / _USUAL_NAME for folder in release.parents[:2]):
            with contextlib.suppress(OSError):
                if link.is_symlink() and link.samefile(release):
                    return link / path.relative_to(release)
    return path


def find_state(directory: Path, state_dir: Path) -> Path:
    """Where the state folder is, for a configuration in `directory`."""
    if state_dir.is_symlink():
        return Path(os.path.realpath(state_dir))
    # Ignore hidden files, since a release may ship the folder with only a `.gitkeep`.
    if any(state_dir.glob("[!.]*")):
        return state_dir
    return beside_the_link(directory, state_dir) or state_dir


def beside_the_link(directory: Path, state_dir: Path) -> Path | None:
    """Returns the state folder's place beside the release link, or None if it need not move."""
    link = next(filter(_is_release_link, (directory, *directory.parents)), None)
    if link is None:
        return None
    inside, release = state_dir.parent.resolve() / state_dir.name, link.resolve()
    if inside == release or not inside.is_relative_to(release) or _is_on_a_volume(inside, release):
        return None
    return link.parent.resolve() / f".{link.name}.state" / inside.relative_to(release)


def _is_on_a_volume(path: Path, release: Path) -> bool:
    """Whether the path is on a volume mounted inside the release, which outlasts the release."""
    for place in (path, *path.parents):
        with contextlib.suppress(OSError):  # this folder does not exist yet, so try its parent
            return mount_of(place) != mount_of(release)
    return False


def _is_release_link(path: Path) -> bool:
    """Whether the path looks like a symlink that deploys switch.

    That excludes a shortcut with the same name as its target, a link to another disk, and a system
    link: one in `/` that is not named `current`, or one in a folder that we can't write to.
    """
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
