-- Storing schemas, schedules and the policy. A broker computes each change, and writes it in one statement that checks
-- its own preconditions, so a broker that freezes keeps no lock.

-- Returns a version of a schema: the latest for the reference `name`, and version 2 for `name@2`.
create or replace function _schema(reference text) returns schemas language plpgsql as $$
declare
    parts text[] := coalesce(regexp_match(reference, '^(.*)@\+?([0-9]{1,10})$'), array[reference]);
    s schemas;
begin
    select * into s from schemas where name = parts[1] and coalesce(version = parts[2]::bigint, true)
    order by version desc limit 1;
    if not found then
        perform _fail(404, format('there is no schema %s; register it first', _quote(reference)));
    end if;
    return s;
end $$;

-- Returns the serial number of the schema version that is in force for a queue, or null if it has no schema.
create or replace function _schema_serial(q queues) returns bigint language plpgsql as $$
begin
    return case when q.schema is not null then (_schema(q.schema)).serial end;
end $$;

-- Returns the schema version with this serial number, or no row if its schema has been deleted.
create or replace function _call_schema_by_serial(wanted bigint) returns setof schemas language plpgsql as $$
begin
    return query select * from schemas where name > '' and serial = wanted;
end $$;

-- Makes leased messages dead because they have failed their schema. After a redrive, they are checked against the
-- schema that the queue has then.
create or replace function _call_refuse(lock_timeout_ms integer, queue text, receipts text[], errors text[])
returns void language plpgsql as $$
declare
    q queues := _queue(queue);
    now bigint := _begin();
    rows tid[];
begin
    perform _set_lock_timeout(lock_timeout_ms);
    with refused as (
        update messages m set schema_serial = -abs(m.schema_serial)
        from unnest(receipts, errors) given(receipt, error), lateral (
            select ctid from messages where identity = left(given.receipt, 32)::uuid and queue_id = q.id offset 0
        ) known
        where m.ctid = known.ctid and m.token = _from_hex(substr(given.receipt, 33, 16))
        returning m.ctid, given.error
    )
    select array_agg(ctid), array_agg(_shorten(error)) into rows, errors from refused;
    perform _requeue(q, now, 'nack', rows, null, errors);
end $$;

create or replace function _call_schema(reference text) returns schemas language sql return _schema(reference);

create or replace function _call_allow(queue text, body_bytes bigint) returns void language sql
    return _allow(queue, body_bytes);

create or replace function _call_schema_of(queue text) returns setof schemas language plpgsql as $$
declare
    reference text := (_queue(queue)).schema;
begin
    if reference is not null then
        return next _schema(reference);
    end if;
end $$;

-- Adds a version of a schema and returns it, or returns no row if that version exists. A null `new_created_at` is now.
create or replace function _call_add_schema(wanted text, new_version integer, new_created_at bigint, new_json text)
returns setof schemas language plpgsql as $$
begin
    if not exists (select from schemas where name = wanted and version = new_version) then
        perform _check_cap('schema_versions', count(*), (_policy()).max_schema_versions) from schemas where name > '';
        return query insert into schemas (name, version, created_at, json)
            values (wanted, new_version, coalesce(new_created_at, _now()), new_json) on conflict do nothing returning *;
    end if;
end $$;

create or replace function _call_delete_schema(lock_timeout_ms integer, wanted text)
returns schemas language plpgsql as $$
declare
    latest schemas;
    queue text;
begin
    perform _set_lock_timeout(lock_timeout_ms), _lock('schemas', 0);
    latest := _schema(wanted);
    select name into queue from queues where regexp_replace(schema, '@\+?[0-9]{1,10}$', '') = wanted
    order by name limit 1;
    if found then
        perform _fail(423, format('queue %s has the schema %s; set its `schema` to "none" first',
            _quote(queue), _quote(wanted)));
    end if;
    delete from schemas where name = wanted;
    return latest;
end $$;

-- Writes a schedule that was read at `old_revision`, or was missing if that is null. Raises if the schedule has changed
-- since. `seen_now` is the time at which the next run was worked out, if that is known.
create or replace function _call_save_schedule(lock_timeout_ms integer, wanted text, old_revision bigint,
    new_due_at bigint, new_plan text, new_progress text, seen_now bigint) returns void language plpgsql as $$
begin
    perform _set_lock_timeout(lock_timeout_ms);
    if old_revision is null then
        if not exists (select from schedules where name = wanted) then
            perform _check_room('schedules', 'schedule_creations', (_policy()).max_schedules);
        end if;
        insert into schedules values (wanted, nextval('tickets'), new_due_at, new_plan, new_progress, coalesce(seen_now, _never()))
        on conflict do nothing;
    else
        update schedules set revision = nextval('tickets'), due_at = new_due_at,
            plan = coalesce(new_plan, plan), progress = new_progress, planned_at = coalesce(seen_now, _never())
        where name = wanted and revision = old_revision;
    end if;
    if not found then
        perform _fail(428, 'the schedule has changed');
    end if;
end $$;

-- Makes brokers take turns to run schedules, and raises if one of these has changed since it was read, such as by another
-- broker's run. Otherwise it returns true. It comes before the runs' sends, which would only be undone.
create or replace function _call_claim_runs(lock_timeout_ms integer, names text[], revisions bigint[]) returns boolean
language plpgsql as $$
begin
    perform _set_lock_timeout(lock_timeout_ms), _lock_among_brokers('schedules', 0);
    perform _fail(428, 'the schedule has changed') from unnest(names, revisions) given(name, revision)
    where revision is distinct from (select revision from schedules where name = given.name);
    return true;
end $$;

-- Stores the progress of schedules that have run or skipped a run, and returns `ids`, those of the runs' jobs. Each of
-- `id_places` says which of them takes the place of `@id` in that schedule's progress, and is null for a skip.
create or replace function _call_save_runs(names text[], revisions bigint[], dues bigint[], progresses text[],
    seen_nows bigint[], id_places integer[], ids text[]) returns text[] language plpgsql as $$
begin
    perform _call_save_schedule(null, name, revision, due, null,
        coalesce(replace(progress, '@id', ids[id_place]), progress), seen_now)
    from unnest(names, revisions, dues, progresses, seen_nows, id_places)
        given(name, revision, due, progress, seen_now, id_place);
    return ids;
end $$;

-- Stores the policy and the defaults if their rows are missing, so that they can be changed.
create or replace function _restore_rows() returns void language plpgsql as $$
begin
    if not exists (select from policy where is_the_only_row) then
        insert into policy default values on conflict do nothing;
    end if;
    if not exists (select from defaults where name = '') then
        insert into defaults (id, name) values (0, '') on conflict do nothing;
    end if;
end $$;

-- Restores the rows and the ticket sequence that a dump of the schema or a move to another cluster leaves out.
create or replace function _call_repair() returns void language plpgsql as $$
begin
    perform _restore_rows(), _check_tickets();
end $$;

create or replace function _call_max_message_size() returns bigint language sql
    return (_policy()).max_message_size;

create or replace function _call_defaults(queue text) returns text language sql return to_jsonb(_defaults(queue))::text;

-- Changes the columns that `patch` names in a queue's defaults, and no others.
create or replace function _call_save_defaults(queue text, patch text) returns void language plpgsql as $$
declare
    new queues;
begin
    perform _lock('create', 0);
    new := jsonb_populate_record(_defaults(queue), patch::jsonb);
    new.name := queue;
    delete from defaults where name = queue;
    insert into defaults select (new).*;
end $$;
