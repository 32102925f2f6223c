-- The functions that applications call. These names and their arguments keep working in every later release.

create or replace function send(queue text, body anycompatible, id text default null, key text default null,
    priority integer default 0, delay interval default null, deliver_at timestamptz default null,
    ttl interval default null, max_attempts integer default null, lease interval default null,
    content_type text default null, headers jsonb default null, notify boolean default false,
    timeout interval default null, backoff_min interval default null, backoff_max interval default null,
    bundle text default null, after text default null, after_all text[] default null, after_any boolean default false,
    replace boolean default false, max_delay interval default null)
returns text language plpgsql security definer as $$
declare
    stored text;
begin
    if num_nonnulls(id, key, delay, deliver_at, ttl, max_attempts, lease, content_type, headers, timeout,
            backoff_min, backoff_max, bundle, after, after_all, max_delay) = 0
        and priority = 0 and not (notify or after_any or replace) and pg_typeof(body) <> 'bytea'::regtype
        and _is_built_in(pg_typeof(body))
    then
        stored := _store_one_plainly(queue, body::text, _type_of(pg_typeof(body)));
        if stored is not null then
            return stored;
        end if;
    end if;
    return (select sent.id from _send_jobs(queue, array[_bytes(body)], pg_typeof(body), _each(id, 1), _each(key, 1),
        priority, delay, deliver_at, ttl, max_attempts, lease, content_type, headers, notify,
        _job_options(timeout, backoff_min, backoff_max, bundle, after, after_all, after_any, replace, max_delay)) sent);
end $$;

-- Sends as `send` does, and also returns the state of the message with that id, whether the id was a duplicate, and
-- whether the message replaced another.
create or replace function send_returning(queue text, body anycompatible, inout id text default null,
    key text default null, priority integer default 0, delay interval default null,
    deliver_at timestamptz default null, ttl interval default null, max_attempts integer default null,
    lease interval default null, content_type text default null, headers jsonb default null,
    notify boolean default false,
    timeout interval default null, backoff_min interval default null, backoff_max interval default null,
    bundle text default null, after text default null, after_all text[] default null, after_any boolean default false,
    replace boolean default false, max_delay interval default null,
    out state text, out duplicate boolean, out replaced boolean) language plpgsql security definer as $$
begin
    select sent.* into id, state, duplicate, replaced
    from _send_jobs(queue, array[_bytes(body)], pg_typeof(body), _each(id, 1),
        _each(key, 1), priority, delay, deliver_at, ttl, max_attempts, lease, content_type, headers, notify,
        _job_options(timeout, backoff_min, backoff_max, bundle, after, after_all, after_any, replace, max_delay)) sent;
end $$;

create or replace function send_batch(queue text, bodies anycompatiblearray, ids text[] default null,
    keys text[] default null, priority integer default 0, delay interval default null,
    deliver_at timestamptz default null, ttl interval default null, max_attempts integer default null,
    lease interval default null, content_type text default null, headers jsonb default null,
    notify boolean default false,
    timeout interval default null, backoff_min interval default null, backoff_max interval default null,
    bundle text default null, after text default null, after_all text[] default null, after_any boolean default false,
    replace boolean default false, max_delay interval default null)
returns setof text language plpgsql security definer as $$
begin
    perform _check_bodies(bodies, ids, keys);
    if num_nonnulls(ids, keys, delay, deliver_at, ttl, max_attempts, lease, content_type, headers, timeout,
            backoff_min, backoff_max, bundle, after, after_all, max_delay) = 0
        and priority = 0 and not (notify or after_any or replace) and pg_typeof(bodies) <> 'bytea[]'::regtype
        and _is_built_in(pg_typeof(bodies))
    then
        return query select unnest(_store_plainly(queue, bodies::text[], _type_of(pg_typeof(bodies[1]))));
        if found then
            return;
        end if;
    end if;
    return query select sent.id from _send_jobs(queue, _all_bytes(bodies), pg_typeof(bodies[1]), ids, keys,
        priority, delay, deliver_at, ttl, max_attempts, lease, content_type, headers, notify,
        _job_options(timeout, backoff_min, backoff_max, bundle, after, after_all, after_any, replace, max_delay)) sent;
end $$;

create or replace function send_batch_returning(queue text, bodies anycompatiblearray, ids text[] default null,
    keys text[] default null, priority integer default 0, delay interval default null,
    deliver_at timestamptz default null, ttl interval default null, max_attempts integer default null,
    lease interval default null, content_type text default null, headers jsonb default null,
    notify boolean default false,
    timeout interval default null, backoff_min interval default null, backoff_max interval default null,
    bundle text default null, after text default null, after_all text[] default null, after_any boolean default false,
    replace boolean default false, max_delay interval default null)
returns table (id text, state text, duplicate boolean, replaced boolean)
language plpgsql security definer as $$
begin
    perform _check_bodies(bodies, ids, keys);
    return query select * from _send_jobs(queue, _all_bytes(bodies), pg_typeof(bodies[1]), ids, keys,
        priority, delay, deliver_at, ttl, max_attempts, lease, content_type, headers, notify,
        _job_options(timeout, backoff_min, backoff_max, bundle, after, after_all, after_any, replace, max_delay));
end $$;

create or replace function receive(queue text, max integer default 1, lease interval default null, worker text default null)
returns table (id text, receipt text, body text, body_bytes bytea, attempt integer, max_attempts bigint,
    key text, priority integer, content_type text, headers json, last_error text, created_at timestamptz,
    lease_length interval, lease_expires_at timestamptz)
language plpgsql security definer as $$
declare
    length bigint := case when lease is not null then _millis('lease', lease, false) end;
    claim record;
begin
    if max is null or max not between 1 and 10000 then
        perform _fail(400, format('`max` is %s; use 1 to 10000', coalesce(max::text, 'null')));
    elsif worker is not null then
        perform _check_name('worker name', worker);
    end if;
    claim := _claim(queue, true, max, '{1}', false, 'suspects_alone');
    if claim.rows is null then
        return;
    end if;
    -- This leases as `_receive` does. Going through that function's wider rows would make a receive a tenth slower.
    return query
    update messages m set state = 'leased', lane = null, token = claim.token, leased_at = claim.now,
        lease_length = _limit(coalesce(length, m.lease), claim.lease),
        at = _lease_end(claim.now, _limit(coalesce(length, m.lease), claim.lease), _limit(m.timeout, claim.timeout)),
        attempts = m.attempts + 1, extensions = 0, lapsed_token = null, worker = receive.worker
    from (select unnest(claim.rows) as row) given where m.ctid = given.row
    returning coalesce(m.chosen_id, m.identity::text), _receipt(m.identity, m.token, m.ctid),
        case when m.is_text then convert_from(m.body, 'UTF8') end, m.body, m.attempts,
        coalesce(m.max_attempts, claim.max_attempts, -1), m.key, m.priority, m.content_type,
        coalesce(m.headers::json, '{}'), m.last_error, _time(m.created_at), m.lease_length * interval '1 millisecond',
        _time(m.at);
end $$;

create or replace function ack(queue text, receipt text, late boolean default false, result jsonb default null)
returns void language plpgsql security definer as $$
begin
    if result is not null or not _ack_one_plainly(queue, receipt) then
        perform _settle_all(queue, array[receipt], 'ack', is_late => late,
            texts => case when result is not null then array[_json_text('result', result, 1048576)] end);
    end if;
end $$;

create or replace function ack_batch(queue text, receipts text[], late boolean default false,
    results jsonb[] default null) returns void language plpgsql security definer as $$
begin
    if cardinality(results) <> cardinality(receipts) then
        perform _fail(400, 'give as many `results` as `receipts`, with null where a job has none');
    end if;
    -- Aggregating a receive that found nothing gives null.
    if receipts is not null then
        perform _check_batch('receipts', receipts), _settle_all(queue, receipts, 'ack', is_late => late,
            texts => (select array_agg(_json_text('result', result, 1048576)) from unnest(results) result));
    end if;
end $$;

create or replace function nack(queue text, receipt text, error text default null, delay interval default null,
    dead boolean default null, late boolean default false) returns void language plpgsql security definer as $$
begin
    perform _settle_all(queue, array[receipt], 'nack', _millis('delay', delay, true), _shorten(error), dead, late);
end $$;

create or replace function release(queue text, receipt text, delay interval default null, late boolean default false)
returns void language plpgsql security definer as $$
begin
    perform _settle_all(queue, array[receipt], 'release', coalesce(_millis('delay', delay, true), 0), is_late => late);
end $$;

create or replace function extend(queue text, receipt text, lease interval default null, late boolean default false,
    progress jsonb default null) returns void language plpgsql security definer as $$
begin
    perform _settle_all(queue, array[receipt], 'extend', _millis('lease', lease, false), is_late => late,
        texts => _each(_json_text('progress', progress, 4096), 1));
end $$;

-- Cancels a message. Returns whether there was one with this id that was not yet done or canceled.
create or replace function cancel(queue text, id text) returns boolean language plpgsql security definer as $$
begin
    perform _check_name('id', id);
    return _cancel(_queue(queue), array[id]) > 0;
end $$;

-- Makes a scheduled or dead message ready now. Returns whether there was one with this id.
create or replace function retry(queue text, id text) returns boolean language plpgsql security definer as $$
begin
    perform _check_name('id', id);
    return coalesce(_retry(_queue(queue), id) in ('scheduled', 'dead'), false);
end $$;

-- Returns one job's row of the view `jobs`, which has no index by id.
create or replace function job(queue text, id text) returns setof jobs language plpgsql security definer as $$
begin
    return query select j.queue, j.id, state, body, body_bytes, content_type, headers, key, priority, attempt, bundle,
        created_at, deliver_at, finished_at, last_error, progress, result, attempts
    from _jobs j where identity = _identity(job.id) and queue_id = _id_of(job.queue);
end $$;

create or replace function bundle(name text, out waiting bigint, out leased bigint, out done bigint, out dead bigint,
    out canceled bigint) language plpgsql security definer as $$
begin
    select * into waiting, leased, done, dead, canceled from _bundle_counts(name);
end $$;

-- Returns all members of a bundle, in the order of sending.
create or replace function bundle_results(name text) returns table (queue text, id text, state text, result json)
language plpgsql security definer as $$
declare
    next bigint := 0;
    member record;
begin
    while next is not null loop
        for member in select * from _call_members(name, next, 10000) union all select null, null, null, null, null loop
            next := member.position;
            exit when member.id is null;
            return query select member.queue, member.id, member.state, member.result::json;
        end loop;
    end loop;
end $$;

-- Cancels those of a bundle's members and followers that are not done, and returns how many.
create or replace function cancel_bundle(name text) returns bigint language plpgsql security definer as $$
declare
    step record := _cancel_bundle_step(name, null, null);
    canceled bigint := step.canceled;
begin
    while step.cursor is not null loop
        step := _cancel_bundle_step(name, null, step.cursor);
        canceled := canceled + step.canceled;
    end loop;
    return canceled;
end $$;

create or replace function publish(topic text, body anycompatible, content_type text default null,
    headers jsonb default null, notify boolean default false) returns void language plpgsql security definer as $$
declare
    bytes bytea := _bytes(body);
begin
    perform _check_name('topic name', topic), _allow(topic, octet_length(bytes)), _pin();
    if not exists (select from topics t where t.name = topic) then
        perform _check_room_for_topic();
    end if;
    insert into inbox values (_id_of(topic), nextval('tickets'), topic,
        _content_type(content_type, pg_typeof(body)), _headers(headers), bytes);
    if notify then
        perform _notify('t', topic);
    end if;
end $$;

-- Returns a text that is the same on all connections to this database, until PostgreSQL restarts or fails over. A client
-- compares it with a server's, to know that the server will see its jobs. It is stored nowhere, since a copy of the
-- database would then have it too.
create or replace function database_id() returns text language plpgsql stable security definer as $$
begin
    return (select encode(sha256(timestamptz_send(pg_postmaster_start_time()) || oidsend(oid)), 'hex')
        from pg_database where datname = current_database());
end $$;

-- Changes the settings that new queues start with, and which queues may be used. A null argument changes nothing.
create or replace function set_defaults(lease interval default null, max_attempts integer default null,
    allowed_queues text[] default null) returns void language plpgsql as $$
#variable_conflict use_variable
begin
    perform _check_attempts(max_attempts), _restore_rows();
    update policy p set allowed_queues = coalesce(allowed_queues, p.allowed_queues) where is_the_only_row;
    update defaults d set lease = coalesce(_millis('lease', lease, false), d.lease),
        max_attempts = _limit(max_attempts, d.max_attempts)
    where name = '';
end $$;
