-- Schemas, schedules and the policy. Brokers do the thinking; each write here is one statement that
-- checks what it rests on, so a broker that freezes holds no lock.

-- `name` is the latest version, and `name@2` that one.
create function _schema(reference text) returns schemas language plpgsql as $$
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

create function _call_schema(reference text) returns schemas language sql return _schema(reference);

create function _call_allow(queue text, body_bytes bigint) returns void language sql
    return _allow(queue, body_bytes);

create function _call_schema_of(queue text) returns setof schemas language plpgsql as $$
declare
    reference text := (_queue(queue)).schema;
begin
    if reference is not null then
        return next _schema(reference);
    end if;
end $$;

create function _call_delete_schema(patience integer, wanted text) returns schemas language plpgsql as $$
declare
    latest schemas;
    queue text;
begin
    perform _be_patient(patience), _lock('schemas', 0);
    latest := _schema(wanted);
    select name into queue from queues where regexp_replace(schema, '@\+?[0-9]{1,10}$', '') = wanted limit 1;
    if found then
        perform _fail(423, format('queue %s has the schema %s; set its `schema` to "none" first',
            _quote(queue), _quote(wanted)));
    end if;
    delete from schemas where name = wanted;
    return latest;
end $$;

-- Writes a schedule that was read at `old_revision`, or was missing if that is null. Raises if it has
-- changed since, which undoes the message of a run that another broker was first to make.
create function _call_save_schedule(wanted text, old_revision bigint, new_due_at bigint, new_plan text,
    new_progress text) returns void language plpgsql as $$
begin
    if old_revision is null then
        insert into schedules values (wanted, nextval('tickets'), new_due_at, new_plan, new_progress)
        on conflict do nothing;
    else
        update schedules set revision = nextval('tickets'), due_at = new_due_at,
            plan = coalesce(new_plan, plan), progress = new_progress
        where name = wanted and revision = old_revision;
    end if;
    if not found then
        perform _fail(428, 'the schedule has changed');
    end if;
end $$;

-- Stores a queue's defaults, which are given as `_call_settings` has them.
create function _call_save_defaults(changed text) returns void language plpgsql as $$
declare
    new defaults := jsonb_populate_record(null::defaults, changed::jsonb);
begin
    perform _lock('create', 0);
    delete from defaults where name = new.name;
    insert into defaults select (new).*;
end $$;
