-- Each operation is one call of a function, and so one round trip and one transaction.
-- Locks are always taken in this order: owner, session, record.

-- A process that may own sessions. It is alive while its lease runs and its connection holds the
-- advisory lock of its id. An id is never used again, so it also fences a former owner off.
CREATE TABLE owners (
    id bigint PRIMARY KEY,
    expires_at timestamptz NOT NULL
);

-- A commit changes no indexed column here, so it leaves the indexes alone.
CREATE TABLE sessions (
    session text COLLATE "C" PRIMARY KEY,
    owner bigint,
    updated_at timestamptz,    -- Null until something is written.
    wake_at double precision,  -- What the last commit said: a Unix time, or 0 for now.
    due_at double precision    -- When a worker should take it. Null while it has an owner.
) WITH (fillfactor = 80);
CREATE INDEX sessions_by_owner ON sessions (owner) WHERE owner IS NOT NULL;
CREATE INDEX sessions_due ON sessions (due_at) WHERE due_at IS NOT NULL;

CREATE TABLE records (
    session text COLLATE "C",
    key text COLLATE "C",
    value bytea NOT NULL,
    PRIMARY KEY (session, key)
) WITH (fillfactor = 80);

CREATE TABLE checkpoints (
    thread text COLLATE "C",
    id bigint GENERATED ALWAYS AS IDENTITY,
    data bytea NOT NULL,
    PRIMARY KEY (thread, id)
);

CREATE FUNCTION unix_now() RETURNS double precision LANGUAGE sql
RETURN date_part('epoch', clock_timestamp());

CREATE FUNCTION is_alive(candidate owners) RETURNS boolean LANGUAGE sql
RETURN candidate.expires_at > clock_timestamp()
    AND NOT pg_try_advisory_xact_lock_shared(candidate.id);

CREATE FUNCTION is_owner_alive(owner_id bigint) RETURNS boolean LANGUAGE sql
RETURN EXISTS (SELECT FROM owners WHERE id = owner_id AND is_alive(owners));

-- Raise unless the caller is alive, and keep it from being reaped until the transaction ends.
CREATE FUNCTION hold_lease(me bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM owners WHERE id = me AND is_alive(owners) FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'the lease has ended' USING ERRCODE = 'JM001';
    END IF;
END $$;

-- A crash of the server ends every lease anyway, so changes of ownership need not wait for disk.
CREATE FUNCTION skip_flush() RETURNS text LANGUAGE sql
RETURN set_config('synchronous_commit', 'off', true);

-- Take a session from its owner, and queue it for the workers if it has work or a timer.
CREATE FUNCTION free_session(former bigint, name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    freed sessions;
BEGIN
    PERFORM skip_flush();
    -- The lock comes first, so that the next statement sees every command that was queued.
    SELECT * INTO freed FROM sessions WHERE session = name AND owner = former FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    ELSIF freed.updated_at IS NULL THEN
        DELETE FROM sessions WHERE session = name;
        RETURN;
    END IF;
    IF freed.wake_at < unix_now() OR EXISTS (
        SELECT FROM records WHERE session = name AND key >= 'command/' AND key < 'command0'
    ) THEN
        freed.due_at := unix_now();
    ELSE
        freed.due_at := freed.wake_at;
    END IF;
    UPDATE sessions SET owner = NULL, due_at = freed.due_at WHERE session = name;
    IF freed.due_at IS NOT NULL THEN
        PERFORM pg_notify(current_schema(), '');
    END IF;
END $$;

CREATE FUNCTION retire(former bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM skip_flush();
    DELETE FROM owners WHERE id = former;
    PERFORM free_session(former, session) FROM sessions WHERE owner = former;
END $$;

-- Free the sessions of dead owners. A caller's own lock looks free to it, hence `except_id`.
CREATE FUNCTION reap(except_id bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    dead bigint;
BEGIN
    FOR dead IN
        SELECT id FROM owners WHERE id <> except_id AND NOT is_alive(owners) FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM retire(dead);
    END LOOP;
END $$;

CREATE FUNCTION begin_lease(me bigint, seconds double precision) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM skip_flush(), pg_advisory_lock(me), reap(me);
    INSERT INTO owners VALUES (me, clock_timestamp() + make_interval(secs => seconds));
    EXECUTE format('LISTEN %I; LISTEN %I', current_schema(), 'jianmu_' || me);
END $$;

CREATE FUNCTION renew_lease(me bigint, seconds double precision) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM skip_flush();
    UPDATE owners SET expires_at = clock_timestamp() + make_interval(secs => seconds)
    WHERE id = me AND expires_at > clock_timestamp();
    IF NOT FOUND THEN
        RAISE 'the lease has ended' USING ERRCODE = 'JM001';
    END IF;
END $$;

-- Returns null if the session has another owner. If not, it returns the size of the session's
-- first `most` records, and whether those are all.
CREATE FUNCTION take_session(me bigint, name text, most integer, OUT size bigint, OUT whole boolean)
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM skip_flush();
    PERFORM hold_lease(me);
    INSERT INTO sessions (session, owner) VALUES (name, me)
    ON CONFLICT (session) DO UPDATE SET owner = me, due_at = NULL WHERE sessions.owner IS NULL;
    IF FOUND THEN
        SELECT coalesce(sum(length(key) + length(value)), 0), count(*) < most INTO size, whole
        FROM (SELECT key, value FROM records WHERE session = name LIMIT most) AS head;
    END IF;
END $$;

CREATE FUNCTION erase_session(me bigint, name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM hold_lease(me);
    DELETE FROM sessions WHERE session = name AND owner = me;
    IF FOUND THEN
        DELETE FROM records WHERE session = name;
    END IF;
END $$;

-- The batches of any number of sessions.
-- Loops, because a join that was planned while a table was small would go on scanning all of it.
CREATE FUNCTION commit_batches(
    me bigint, names text[], wakes double precision[],
    cleared_names text[], prefixes text[],
    deleted_names text[], deleted_keys text[],
    written_names text[], written_keys text[], new_values bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    holder bigint;
    item record;
BEGIN
    PERFORM hold_lease(me);
    FOR item IN SELECT unnest(names) AS name, unnest(wakes) AS wake LOOP
        UPDATE sessions SET updated_at = clock_timestamp(), wake_at = item.wake
        WHERE session = item.name RETURNING owner INTO holder;
        IF holder IS DISTINCT FROM me THEN
            RAISE 'a session was taken from its owner' USING ERRCODE = 'JM001';
        END IF;
    END LOOP;
    IF cardinality(prefixes) > 0 THEN
        FOR item IN SELECT unnest(cleared_names) AS name, unnest(prefixes) AS prefix LOOP
            DELETE FROM records
            WHERE session = item.name AND key >= item.prefix AND key < item.prefix || chr(127);
        END LOOP;
    END IF;
    FOR item IN SELECT unnest(deleted_names) AS name, unnest(deleted_keys) AS key LOOP
        DELETE FROM records WHERE session = item.name AND key = item.key;
    END LOOP;
    INSERT INTO records SELECT unnest(written_names), unnest(written_keys), unnest(new_values)
    ON CONFLICT (session, key) DO UPDATE SET value = excluded.value;
END $$;

-- Tells the session's owner, or the workers if it has none.
CREATE FUNCTION enqueue(name text, command_key text, command bytea) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    holder bigint;
BEGIN
    INSERT INTO sessions (session, updated_at, due_at) VALUES (name, clock_timestamp(), unix_now())
    ON CONFLICT (session) DO UPDATE SET
        updated_at = excluded.updated_at,
        due_at = CASE WHEN sessions.owner IS NULL THEN least(sessions.due_at, excluded.due_at) END
    RETURNING owner INTO holder;
    INSERT INTO records VALUES (name, command_key, command)
    ON CONFLICT (session, key) DO UPDATE SET value = excluded.value;
    IF holder IS NULL THEN
        PERFORM pg_notify(current_schema(), '');
    ELSE
        PERFORM pg_notify('jianmu_' || holder, name);
    END IF;
END $$;

-- Hands out the sessions that have waited longest, and hides them from other workers for `seconds`
-- so that the caller can open them. `pause` is the time until another one is due.
CREATE FUNCTION claim_work(
    most integer, skipped text[], seconds double precision,
    OUT names text[], OUT pause double precision
) LANGUAGE plpgsql AS $$
DECLARE
    moment double precision := unix_now();
BEGIN
    PERFORM skip_flush();
    names := ARRAY(
        SELECT session FROM sessions WHERE due_at <= moment AND session <> ALL (skipped)
        ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED
    );
    UPDATE sessions SET due_at = moment + seconds WHERE session = ANY (names);
    SELECT due_at - moment INTO pause FROM sessions
    WHERE due_at IS NOT NULL AND session <> ALL (skipped) ORDER BY due_at LIMIT 1;
END $$;
