"""What to do about each of supervisord's keys and sections that have no counterpart."""

import re

_KEYS = {
    r"std(out|err)_logfile|redirect_stderr|childlogdir": (
        "both streams go to state_dir/logs/NAME.log, and to the supervisor's output"
    ),
    r"std(out|err)_logfile_(maxbytes|backups)": (
        "logs.max_size and logs.backups under [supervisor] apply to all programs"
    ),
    r"std(out|err)_syslog": "under systemd, the supervisor's output goes to the journal",
    r"std(out|err)_(events_enabled|capture_maxbytes)": "there are no event listeners",
    r"logfile(_maxbytes|_backups)?|loglevel|silent|strip_ansi|nocleanup": (
        "the supervisor logs to its standard output"
    ),
    r"pidfile": "the supervisor's pid is the first in `status`",
    r"minfds|minprocs": "the supervisor raises its descriptor limit; set others before it starts",
    r"identifier": "the nearest is `node` under [supervisor]",
    r"serverurl": "there is no XML-RPC",
}
_SECTIONS = {
    r"unix_http_server|supervisorctl": "commands use a socket in state_dir, with no settings",
    r"rpcinterface|ctlplugin": "there is no XML-RPC",
    r"inet_http_server": "set `listen` under [supervisor] for the dashboard; it takes a token",
    r"eventlistener": (
        "event listeners are not run; see on_failure, max_memory, watchdog and [schedule.NAME]"
    ),
    r"fcgi-program": "it is not run, as no socket is opened for it; wrap it in spawn-fcgi -n",
}


def about_key(key: str) -> str:
    return _look_up(_KEYS, key) or "supervisord ignores it too; check its spelling"


def about_section(kind: str) -> str:
    return _look_up(_SECTIONS, kind) or "supervisord ignores this section too; check its spelling"


def _look_up(advice: dict[str, str], name: str) -> str | None:
    return next((text for pattern, text in advice.items() if re.fullmatch(pattern, name)), None)
