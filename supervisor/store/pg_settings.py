"""The settings that a node's statements run under, whatever its role or PGOPTIONS would give."""

APPLY = (
    "SELECT count(pg_catalog.set_config(name, value, $1)) FROM ROWS FROM "
    "(pg_catalog.unnest($2::text[]), pg_catalog.unnest($3::text[])) AS settings(name, value)"
)


def settings_for(version: int, name: str, timeout: float, durability: str) -> dict[str, str]:
    milliseconds = str(int(timeout * 1000))
    return {
        "application_name": name,  # tells other nodes whose connection it is
        "synchronous_commit": durability,
        "client_min_messages": "warning",  # an unreplicated commit is reported only by a warning
        "exit_on_error": "off",
        # Frees the locks of a node that froze, though not after a pipeline: see `_terminate_lost`.
        "idle_in_transaction_session_timeout": milliseconds,
        "lock_timeout": milliseconds,
        # The node times its statements itself, and gives a large one longer.
        "statement_timeout": "0",
        **({"idle_session_timeout": "0"} if version >= 14_00_00 else {}),
        **({"transaction_timeout": "0"} if version >= 17_00_00 else {}),
        "default_transaction_isolation": "read committed",
        "search_path": "pg_catalog, pg_temp",  # tables are named with their schema
        "row_security": "off",  # an error, where a policy would hide rows
        "array_nulls": "on",
        "work_mem": "64MB",  # or a large message would pass through a temporary file
        "plan_cache_mode": "force_generic_plan",
        # Plans are cached, and one made while a table was empty would scan it for ever.
        "enable_seqscan": "off",
        "enable_hashjoin": "off",
        "enable_mergejoin": "off",
        "enable_bitmapscan": "off",
        "enable_sort": "off",
        "enable_indexscan": "on",
        "enable_nestloop": "on",
        "jit": "off",
    }


def durability_for(inherited: str, *, fsync: bool) -> str:
    """Returns the value for `synchronous_commit`.

    The node always sets it, so that a reload of the server's configuration can't weaken it.
    """
    if not fsync:
        return "off"
    return inherited if inherited == "remote_apply" else "on"  # the only level above "on"
