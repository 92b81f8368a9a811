"""Creating the schema, refusing one that is not ours, and migrating it."""

from __future__ import annotations

from importlib import resources

from jianmu_core import FormatError
from jianmu_store_postgres.address import Address
from jianmu_store_postgres.connections import Pool

# The schema's version is the number of these that have been applied.
MIGRATIONS = ("001_initial.sql",)

_TABLES = (
    "SELECT relname::text FROM pg_class WHERE relkind IN ('r', 'p') "
    "AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1)"
)

# One statement, so a process that freezes in the middle of starting keeps nobody waiting. It looks
# again once it has the lock, since another process may have done the work meanwhile.
_MIGRATE = """
DO $migrate$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('jianmu'), hashtext('{schema}'));
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
        CREATE SCHEMA "{schema}";
    END IF;
    CREATE TABLE IF NOT EXISTS "{schema}".jianmu_migrations (version integer PRIMARY KEY);
    INSERT INTO "{schema}".jianmu_migrations VALUES ({version}) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        EXECUTE $script${script}$script$;
    END IF;
END $migrate$
"""


def open_database(url: str) -> Pool:
    """Connect, and bring the schema up to date."""
    pool = Pool(Address.parse(url))
    try:
        for version in range(_version(pool) + 1, len(MIGRATIONS) + 1):
            file = resources.files(__package__) / "migrations" / MIGRATIONS[version - 1]
            script = file.read_text("utf-8")
            pool.query(_MIGRATE.format(schema=pool.address.schema, version=version, script=script))
    except BaseException:
        pool.close()
        raise
    return pool


def _version(pool: Pool) -> int:
    schema = pool.address.schema
    tables = [name for (name,) in pool.query(_TABLES, schema)]
    if not tables:
        return 0
    where = f"The schema {schema!r} of {pool.address.label}"
    if "jianmu_migrations" not in tables:
        raise FormatError(f"{where} has another program's tables. Choose another with ?schema=.")
    [(version,)] = pool.query(f'SELECT max(version) FROM "{schema}".jianmu_migrations')
    if version > len(MIGRATIONS):
        raise FormatError(
            f"{where} has version {version}, but this Jianmu reads up to {len(MIGRATIONS)}. "
            "Upgrade jianmu-store-postgres."
        )
    return int(version)
