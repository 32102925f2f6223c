-- Helpers that the other files share: time, ids, errors, the policy and locks.
--
-- Functions whose names begin with an underscore are internal. Brokers call those that begin with `_call_` or
-- `_export_`.

-- Returns the time in milliseconds. It does not use `now()`, which stands still during a transaction.
create or replace function _now() returns bigint language sql
    return floor(date_part('epoch', clock_timestamp()) * 1000)::bigint;

-- Records the time in `clock_mark`, at most once a second. Call it before a lease or a wait begins: if the clock is
-- later set back, `rewind.sql` notices by finding `clock_mark` in the future. It is one expression, so that it is
-- inlined.
create or replace function _mark_clock() returns bigint language sql
    return case when _now() > coalesce(pg_sequence_last_value('clock_mark'), 0) + 1000
        then setval('clock_mark', _now()) end;

-- Returns the time that stands for never.
create or replace function _never() returns bigint language sql immutable return 281474976710655;

create or replace function _most_batch_bytes() returns bigint language sql immutable return 67108864;

-- Returns how many messages a group can have that were delivered and are not finished yet.
create or replace function _most_outstanding() returns integer language sql immutable return 100000;

-- Returns the time `length` after `at`. A null length never ends.
create or replace function _after(at bigint, length bigint) returns bigint language sql immutable
    return case when length is null then _never() else least(at + length, 253402207200000) end;

-- Returns how many bytes a message counts for in a batch or a page.
create or replace function _size(body bytea, headers text) returns integer language sql immutable
    return octet_length(body) + coalesce(octet_length(headers), 0);

-- Returns the limit `own`, or `inherited` if `own` is null. A limit of -1 is no limit, and is returned as null.
create or replace function _limit(own bigint, inherited bigint) returns bigint language sql immutable
    return nullif(coalesce(own, inherited), -1);

-- Returns a priority's lane, the number that ready messages are sorted by first. Lower lanes are received first. These
-- lanes are even: a released message gets the odd lane just below, which puts it at the front of its priority.
create or replace function _lane(priority integer) returns bigint language sql immutable
    return priority * -2::bigint;

create or replace function _hex(number bigint) returns text language sql immutable
    return encode(int8send(number), 'hex');

create or replace function _from_hex(digits text) returns bigint language sql immutable
    return ('x' || digits)::bit(64)::bigint;

-- Returns a random number for a lease's token or a group's epoch. Unlike a sequence's, it is not issued twice after a
-- failover to a standby that lags.
create or replace function _random() returns bigint language sql
    return uuid_hash_extended(gen_random_uuid(), 0);

-- Returns the id of a queue or a topic, which is a hash of its name.
create or replace function _id_of(name text) returns bigint language sql stable
    return _from_hex(encode(substring(sha256(convert_to(name, 'UTF8')) for 8), 'hex'));

-- Returns the `identity` column for a message's id: the id itself if it is a UUID, or else its hash.
create or replace function _identity(id text) returns uuid language sql stable
    return case when id collate "C" ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$' then id::uuid
        else encode(substring(sha256(convert_to(id, 'UTF8')) for 16), 'hex')::uuid end;

-- Raises an error. Its SQLSTATE is MP followed by the status that HTTP would give.
create or replace function _fail(status integer, message text, detail text default '') returns void
language plpgsql as $$
begin
    if detail = '' then
        raise exception using errcode = 'MP' || status, message = message;
    end if;
    raise exception using errcode = 'MP' || status, message = message, detail = detail;
end $$;

create or replace function _quote(name text) returns text language sql stable
    return to_json(left(name, 256))::text;

-- Returns the first words of a warning that the clock has stepped back by `length`.
create or replace function _step_back_warning(length bigint) returns text language sql stable
    return 'the clock has stepped back by ' || justify_hours(length / 1000 * interval '1 second')::text;

create or replace function _check_name(what text, name text) returns void language plpgsql as $$
begin
    if name is null or octet_length(name) not between 1 and 256 or name in ('.', '..')
        or name collate "C" ~ '[\u0001-\u001f\u007f-\u009f]'
    then
        perform _fail(400, format(
            'the %s is %s; use 1 to 256 bytes of text without control characters, other than "." and ".."',
            what, coalesce(_quote(name), 'null')));
    end if;
end $$;

-- Returns the default of each of a table's columns, by name.
create or replace function _column_defaults(of_table regclass) returns jsonb language plpgsql as $$
declare
    found_defaults jsonb;
begin
    execute (
        select format('select to_jsonb(defaults) from (select %s) defaults',
            string_agg(format('%s as %I', pg_get_expr(adbin, adrelid), attname), ', '))
        from pg_attrdef join pg_attribute on attrelid = adrelid and attnum = adnum where adrelid = of_table
    ) into found_defaults;
    return found_defaults;
end $$;

-- Returns the policy, or the columns' defaults if its row is missing. A dump of the schema alone has no rows, and
-- applications' tests truncate tables.
create or replace function _policy() returns policy language plpgsql as $$
declare
    p policy;
begin
    select * into p from policy where is_the_only_row;
    if not found then
        p := jsonb_populate_record(p, _column_defaults('policy'));
    end if;
    return p;
end $$;

-- Returns the settings that a new queue of this name starts with, or the columns' defaults if `defaults` has no row for
-- it.
create or replace function _defaults(wanted text) returns queues language plpgsql as $$
declare
    q queues;
begin
    select * into q from defaults where name in (wanted, '') order by name desc limit 1;
    if not found then
        q := jsonb_populate_record(q, _column_defaults('defaults'));
    end if;
    return q;
end $$;

-- Refuses a name outside `allowed_queues`, or a body over `max_message_size`.
create or replace function _allow(wanted text, body_bytes bigint default 0) returns void language plpgsql as $$
declare
    p policy := _policy();
    globs text[] := p.allowed_queues;
    most bigint := p.max_message_size;
begin
    if body_bytes > most then
        perform _fail(413, format(
            'the body is %s bytes, but the limit is %s; send less, or raise `max_message_size`',
            body_bytes, most), most::text);
    end if;
    if globs is null then
        return;
    end if;
    if not exists (
        select from unnest(globs) glob
        where wanted like translate(regexp_replace(glob, '[\\%_]', '\\\&', 'g'), '*?', '%_')
    ) then
        perform _fail(403, _quote(wanted) || ' is not in `allowed_queues`; check the name, or add it there');
    end if;
end $$;

-- Refuses to add one more `what` if `count` has reached `most`. Transactions that overlap can each pass, so a cap can
-- be overshot by a few.
create or replace function _check_cap(what text, count bigint, most bigint) returns void language plpgsql as $$
begin
    if count >= most then
        perform _fail(413, format('there can be at most %s %s; delete some, or raise `max_%2$s`', most, what));
    end if;
end $$;

-- Refuses to add a queue, a topic or a schedule if there are `most` already. The sequence `creations` is never below
-- their number, so they are counted only when that has passed `most`.
create or replace function _check_room(what text, creations regclass, most bigint) returns void language plpgsql as $$
begin
    if nextval(creations) > most then
        perform _check_cap(what, setval(creations, _count_all(what) + 1) - 1, most);
    end if;
end $$;

create or replace function _count_all(what text) returns bigint language plpgsql as $$
begin
    return case what
        when 'topics' then (select count(*) from topics where name > '')
        when 'schedules' then (select count(*) from schedules where name > '')
        else (select count(*) from queues where name > '')
            + (select count(distinct name) from uncreated_queues where name > '') end;
end $$;

create or replace function _check_room_for_queue() returns void language plpgsql as $$
begin
    perform _check_room('queues', 'creations', (_policy()).max_queues);
end $$;

-- Refuses a name that is outside `allowed_queues`, unless it is some group's default dead-letter queue.
-- The exception lets a worker wait on a dead-letter queue before its first job has created it.
create or replace function _allow_queue(wanted text) returns void language plpgsql as $$
begin
    if wanted not like '%.dead' or not exists (
        select from topics t join groups g on g.topic_id = t.id
        where t.name > '' and starts_with(wanted, t.name) and _dead_letter_queue(t.name, g) = wanted)
    then
        perform _allow(wanted);
    end if;
end $$;

create or replace function _allow_new_queue(wanted text) returns void language plpgsql as $$
begin
    perform _allow_queue(wanted), _check_room_for_queue();
end $$;

create or replace function _check_room_for_topic() returns void language plpgsql as $$
begin
    perform _check_room('topics', 'topic_creations', (_policy()).max_topics);
end $$;

-- Returns the first key of the advisory locks for a purpose. These locks end with their transaction, so they work
-- through a pooler.
create or replace function _lock_class(purpose text) returns integer language sql immutable
    return 1835819008 + case purpose
        when 'create' then 1 when 'gate' then 2 when 'tidy' then 3 when 'replace' then 4
        when 'maintain' then 5 when 'schemas' then 6 when 'tickets' then 7 when 'bundles' then 8
        when 'dead_letters' then 9 when 'recount' then 10 when 'schedules' then 11
        when 'finished' then 12 when 'floors' then 13 end;

create or replace function _lock(purpose text, id bigint) returns void language sql
    return pg_advisory_xact_lock(_lock_class(purpose), (id >> 32)::integer);

-- Takes a lock that no application takes. Brokers soon release it, so this waits longer than for any other lock.
create or replace function _lock_among_brokers(purpose text, id bigint) returns void language sql set lock_timeout = '1s'
    return _lock(purpose, id);

create or replace function _try_lock(purpose text, id bigint) returns boolean language sql
    return pg_try_advisory_xact_lock(_lock_class(purpose), (id >> 32)::integer);

create or replace function _is_read_committed() returns boolean language sql stable
    return current_setting('transaction_isolation') in ('read committed', 'read uncommitted');

-- Sets how long a broker's statement waits for a lock. An application passes null, which leaves its own setting alone.
-- A call that does not take this argument, and can meet a lock all the same, has a timeout in its definition.
-- This also checks the isolation level, since a broker cannot be sure which default a pooler's next session has.
create or replace function _set_lock_timeout(lock_timeout_ms integer) returns text language sql
    return case when lock_timeout_ms is null then null
        when not _is_read_committed() then _fail(400, 'a broker needs a READ COMMITTED transaction', 'isolation')::text
        else set_config('lock_timeout', lock_timeout_ms::text, true) || set_config('millpond.is_broker', 'on', true) end;

-- Returns whether this transaction is a broker's call that has set its lock timeout.
create or replace function _is_broker() returns boolean language sql stable
    return coalesce(current_setting('millpond.is_broker', true) = 'on', false);

-- Returns a state as users see it: a held message, which waits for its key's limits, is shown as ready.
create or replace function _shown(state state) returns text language sql stable
    return case when state = 'held' then 'ready' else state::text end;
