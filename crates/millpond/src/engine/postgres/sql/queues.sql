-- What operators do with queues and their messages.

create or replace function _call_queue(queue text) returns text language plpgsql set lock_timeout = '100ms' as $$
declare
    q queues := _existing(queue);
begin
    perform _tidy_counted(q);
    return _describe(q);
end $$;

create or replace function _call_queues(after text, most bigint) returns setof text language plpgsql as $$
begin
    return query select described
    from _describe_all(array(select q from queues q where name > after order by name limit most));
end $$;

-- Returns a queue's settings as JSON. For a queue that is missing, they are those that it would start with.
create or replace function _call_settings(queue text) returns text language plpgsql as $$
begin
    return to_jsonb(_queue(queue));
end $$;

create or replace function _call_existing(queue text) returns text language plpgsql as $$
begin
    return to_jsonb(_existing(queue));
end $$;

create or replace function _call_count_finished(queue text, out done bigint, out canceled bigint)
language plpgsql set lock_timeout = '100ms' as $$
declare
    q queues := _existing(queue);
begin
    perform _tidy(q);
    select count(*) filter (where state = 'done'), count(*) filter (where state = 'canceled') into done, canceled
    from messages where queue_id = q.id and at is not null and state between 'done' and 'canceled';
end $$;

-- Refuses a dead-letter queue that is not allowed, or whose own dead letters lead back to `queue`.
create or replace function _check_dead_letter_queue(queue text, target text) returns void language plpgsql as $$
declare
    seen text[] := '{}'::text[];
begin
    perform _allow_queue(target);
    while target is not null and target <> all(seen) loop
        if target = queue then
            perform _fail(400, format(
                'the dead letters of queue %s would come back to it; choose another `dead_letter_queue`', _quote(queue)));
        end if;
        seen := seen || target;
        target := (_queue(target)).dead_letter_queue;
    end loop;
end $$;

-- Changes the columns that `patch` names, and no others, and returns the queue as JSON. Returns null if the queue is no
-- longer at the revision that `_call_settings` gave.
create or replace function _call_configure(lock_timeout_ms integer, queue text, old_revision bigint, patch text)
returns text language plpgsql as $$
declare
    old queues;
    new queues;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    perform _lock('create', _id_of(queue));
    old := _queue(queue);
    if old.revision <> old_revision then
        return null;
    elsif old.revision = -1 then
        perform _allow_new_queue(queue);
    end if;
    new := jsonb_populate_record(old, patch::jsonb);
    if new.schema is distinct from old.schema and new.schema is not null then
        perform _lock('schemas', 0), _schema(new.schema);
    end if;
    if new.dead_letter_queue is distinct from old.dead_letter_queue and new.dead_letter_queue is not null then
        perform _lock('dead_letters', 0), _check_dead_letter_queue(queue, new.dead_letter_queue);
    end if;
    -- Work that fell due under the old settings is done under those settings.
    perform _tidy(old);
    new.revision := nextval('tickets');
    delete from queues where name = new.name;
    insert into queues select (new).*;
    perform _note_change(new.id);
    update keeping set newest = null where queue_id = new.id;
    if (new.key_concurrency, new.key_rate_limit, new.key_rate_per, new.key_share)
        is distinct from (old.key_concurrency, old.key_rate_limit, old.key_rate_per, old.key_share)
    then
        perform _take_gate(new);
        perform _note_held_keys(new);
        perform _catch_up(new, _floors(new.id, _now()), _now(), true, false);
    end if;
    return _describe(new);
end $$;

-- Removes the messages in one state, or all, with this `ending` for `_end_jobs`, and counts them. A locked
-- message is retried for a moment, long enough for a broker's call to end, and is then left to its transaction.
create or replace function _purge_rows(q queues, only_state text, ending text, out purged bigint) language plpgsql as $$
declare
    states state[] := case when only_state is null then enum_range(null::state)
        when only_state = 'ready' then '{ready,held}' else array[only_state::state] end;
    rows tid[];
    identities uuid[];
    times bigint[];
    taken tid[];
begin
    purged := 0;
    select coalesce(array_agg(row), '{}'), array_agg(identity), array_agg(created_at) into rows, identities, times
    from (
        select ctid as row, identity, created_at from messages
        where queue_id = q.id and lane is not null and 'ready' = any(states)
        union all
        select ctid, identity, created_at from messages where queue_id = q.id and at is not null and state = any(states)
    ) present;
    for attempt in 1..5 loop
        select coalesce(array_agg(ctid), '{}'), purged + count(*) filter (where state <> 'remembered') into taken, purged
        from (select ctid, state from messages where ctid = any(rows) and state = any(states) for update skip locked) free;
        perform _end_jobs(q, _begin(), taken, ending);
        exit when cardinality(taken) = cardinality(rows);
        perform pg_sleep(0.01 * attempt);
        -- The rows that are left may have moved. A message that is sent meanwhile stays, even if it has the same id.
        select coalesce(array_agg(m.ctid), '{}'), array_agg(sought.identity), array_agg(sought.created_at)
        into rows, identities, times
        from unnest(identities, times) sought(identity, created_at), lateral (
            select ctid from messages where identity = sought.identity and queue_id = q.id
                and created_at = sought.created_at and state = any(states) limit 1
        ) m;
    end loop;
end $$;

create or replace function _call_purge(lock_timeout_ms integer, queue text, only_state text) returns bigint
language plpgsql as $$
declare
    q queues := _existing(queue);
    purged bigint;
begin
    perform _set_lock_timeout(lock_timeout_ms), _wait_to_unpack(q), _tidy(q);
    purged := _purge_rows(q, only_state, 'purged');
    delete from packs where queue_id = q.id and coalesce(only_state = 'done', true);
    perform _follow_up();
    return purged;
end $$;

create or replace function _call_delete_queue(lock_timeout_ms integer, queue text) returns text language plpgsql as $$
declare
    q queues := _existing(queue);
    described text;
begin
    perform _set_lock_timeout(lock_timeout_ms), _lock('create', q.id), _take_gate(q), _wait_to_unpack(q), _tidy(q);
    described := _describe(q);
    -- Clear `turns` before the purge. A message that commits during the purge survives it, and needs its key's row in
    -- `turns` to be delivered.
    delete from turns where queue_id = q.id;
    perform _purge_rows(q, null, 'deleted');
    perform _note_held_keys(q);
    delete from floors where ctid = any(array(select ctid from floors where queue_id = q.id for update skip locked));
    delete from keeping where queue_id = q.id;
    delete from packs where queue_id = q.id;
    delete from uncreated_queues where name = queue;
    delete from queues where name = queue;
    perform _follow_up();
    return described;
end $$;

-- Locks the messages with these ids, each once. Returns the rows of those whose state is from `first` to `last`.
create or replace function _by_ids(q queues, ids text[], first state, last state) returns tid[] language plpgsql as $$
begin
    return array(
        select m.ctid
        from (select id, min(n) n from unnest(ids) with ordinality given(id, n) group by id order by 2) given,
            lateral (
                select ctid, state from messages where identity = _identity(given.id) and queue_id = q.id for update
            ) m
        where m.state between first and last);
end $$;

create or replace function _cancel(q queues, ids text[]) returns bigint language plpgsql as $$
declare
    rows tid[] := _by_ids(q, ids, 'ready', 'dead');
begin
    perform _end_jobs(q, _begin(), rows, 'canceled');
    return cardinality(rows);
end $$;

create or replace function _call_cancel(lock_timeout_ms integer, queue text, ids text[])
returns bigint language plpgsql as $$
declare
    q queues := _existing(queue);
    canceled bigint;
begin
    perform _set_lock_timeout(lock_timeout_ms), _tidy(q);
    canceled := _cancel(q, ids);
    perform _follow_up();
    return canceled;
end $$;

-- Makes a scheduled message ready, or redrives a dead one. Returns the state that it had, or null if there is none.
create or replace function _retry(q queues, id text) returns text language plpgsql as $$
declare
    rows tid[] := _by_ids(q, array[id], 'ready', 'canceled');
    now bigint := _begin();
    m record;
begin
    select state, extra into m from messages where ctid = rows[1];
    if m.state = 'dead' then
        perform _redrive(q, now, rows);
    elsif m.state = 'scheduled' and m.extra ? 'following' then
        perform _fail(423, 'the job waits for a bundle, and cannot run before it; `millpond why` says what holds it');
    elsif m.state = 'scheduled' then
        perform _requeue(q, now, 'retry', rows, array[now], null);
    end if;
    return _shown(m.state);
end $$;

-- Retries a message, and returns it as `_call_message` does.
create or replace function _call_retry(lock_timeout_ms integer, queue text, id text, most_counted bigint)
returns setof _message language plpgsql as $$
declare
    q queues := _existing(queue);
    was text;
begin
    perform _set_lock_timeout(lock_timeout_ms), _tidy(q);
    was := _retry(q, id);
    if was not in ('scheduled', 'dead') then
        perform _fail(423, format('job %s is %s; only a scheduled or a dead job can be retried', _quote(id), was));
    elsif was is not null then
        perform _follow_up();
        return query select * from _call_message(queue, id, most_counted);
    end if;
end $$;

-- Removes a dead message, and returns whether there was one. A move leaves the followers of its bundle to the commit that
-- comes next, since that may add a member.
create or replace function _call_purge_dead(lock_timeout_ms integer, queue text, id text, is_move boolean default false)
returns boolean language plpgsql as $$
declare
    q queues := _existing(queue);
    rows tid[];
begin
    perform _set_lock_timeout(lock_timeout_ms), _tidy(q);
    rows := _by_ids(q, array[id], 'dead', 'dead');
    perform _end_jobs(q, _begin(), rows, 'purged');
    if not is_move or cardinality(rows) = 0 then
        perform _follow_up();
    end if;
    return cardinality(rows) > 0;
end $$;

-- Fails the statement if the message that it sent was a duplicate, and otherwise returns true.
create or replace function _call_require_new(is_duplicate boolean) returns boolean language plpgsql as $$
begin
    if is_duplicate then
        perform _fail(428, 'the id is taken');
    end if;
    return true;
end $$;

-- Redrives the messages with `ids`, or else one batch of the dead messages whose error contains `part`. `cursor` has
-- the time and ticket of the last message seen, and the latest ticket when the redrive began. It is null at the start
-- and at the end.
create or replace function _call_redrive(lock_timeout_ms integer, queue text, ids text[], part text, is_exact boolean,
    inout cursor bigint[], out redriven bigint) language plpgsql as $$
declare
    q queues := _existing(queue);
    now bigint := _begin();
    rows tid[];
begin
    perform _set_lock_timeout(lock_timeout_ms), _tidy(q);
    if ids is not null then
        rows := _by_ids(q, ids, 'dead', 'dead');
    else
        cursor := coalesce(cursor, array[0, 0, pg_sequence_last_value('tickets')]);
        select coalesce(array_agg(ctid) filter (where
                case when strpos(last_error, part) = 0 then false
                    when is_exact then part in (last_error, _cause_of(last_error)) else true end), '{}'),
            case when count(*) = 1000 then max(array[at, ticket]) || cursor[3] end
        into rows, cursor
        from (
            select ctid, at, ticket, last_error from messages
            where queue_id = q.id and state = 'dead' and (at, ticket) > (cursor[1], cursor[2])
                and at is not null and ticket <= cursor[3]
            order by at, ticket limit 1000 for update
        ) step;
    end if;
    redriven := cardinality(rows);
    perform _redrive(q, now, rows);
    perform _catch_up(q, _floors(q.id, now), now, true, false);
    perform _follow_up();
end $$;
