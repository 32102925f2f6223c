-- Moving jobs that have failed for good to their queue's dead-letter queue. `_end_jobs` decides when.

-- Copies a job to a dead-letter queue under `new_id`, or under a generated id if that is null. Returns the id, or null if
-- it is taken.
create or replace function _add_dead_letter(q queues, target queues, now bigint, job messages, inout new_id text,
    is_ready boolean) language plpgsql as $$
begin
    insert into messages (queue_id, ticket, lane, at, wait_length, created_at, ready_at, identity, chosen_id, state,
        priority, is_text, key, last_error, content_type, headers, body, story, progress, expires_at, ttl_from, extra)
    values (target.id, nextval('tickets'), case when is_ready then _lane(job.priority) end,
        case when not is_ready then now end, 0, job.created_at, now,
        coalesce(_identity(new_id), (_id_prefix(now) || '0000')::uuid), new_id,
        case when is_ready then 'ready' else 'scheduled' end::state, job.priority, job.is_text, job.key,
        job.last_error, job.content_type,
        coalesce(nullif(left(job.headers, -1), '{') || ',', '{') || '"x-source-queue":' || to_json(q.name) || '}',
        job.body, job.story, job.progress, _expiry_under(target, now), _ttl_from(target, now, now),
        case when job.extra ? 'bundle' then jsonb_strip_nulls(jsonb_build_object(
            'bundle', job.extra -> 'bundle', 'position', job.extra -> 'position', 'dead_letter', true)) end)
    on conflict (identity, queue_id) where identity is not null do nothing
    returning coalesce(chosen_id, identity::text) into new_id;
end $$;

-- Copies a job under its chosen id, as `_add_dead_letter` does, but gives up if an open transaction has that id.
-- Waiting would hold up all the due work of the job's queue.
create or replace function _try_to_add_dead_letter(q queues, target queues, now bigint, job messages, is_ready boolean)
returns text language plpgsql set lock_timeout = '100ms' as $$
begin
    -- Looking first spares the insert from waiting for a transaction that is only changing the job with that id.
    if exists (select from messages where identity = job.identity and queue_id = target.id) then
        return null;
    end if;
    return _add_dead_letter(q, target, now, job, job.chosen_id, is_ready);
exception when lock_not_available then
    return null;
end $$;

-- Copies locked jobs to their queue's dead-letter queue, whatever its `max_messages` and schema. Each leaves a trace, which
-- is in no listing but can be read by its id for the queue's `dedupe_window`. If there is no room for a new queue, they stay.
create or replace function _move_dead_letters(q queues, now bigint, rows tid[]) returns void language plpgsql as $$
declare
    target queues := _queue(q.dead_letter_queue);
    job record;
    new_id text;
    is_ready boolean;
begin
    if target.revision = -1 then
        begin
            perform _check_room_for_queue();
        exception when sqlstate 'MP413' then
            return;
        end;
        target := _create(target);
    end if;
    is_ready := _next_event(_floors(target.id, now), now) is null;
    for job in select m.ctid as row, m, m.* from messages m where m.ctid = any(rows) order by m.ticket loop
        -- A job that has to join its key's line, or to stay behind jobs that are due, falls due at once instead.
        is_ready := is_ready and job.key is null;
        -- The job keeps its id unless the target knows that, or an open transaction is sending it there.
        new_id := case when job.chosen_id is null then _add_dead_letter(q, target, now, job.m, job.identity::text, is_ready)
            else _try_to_add_dead_letter(q, target, now, job.m, is_ready) end;
        new_id := coalesce(new_id, _add_dead_letter(q, target, now, job.m, null, is_ready));
        perform _note_change(target.id, scheduled => (not is_ready)::integer, ready => is_ready::integer);
        if job.extra ?| '{position,follower}' then
            perform _tell_bundles('lost', array[job.extra - 'position']),
                _tell_bundles_of_move(job.extra, target.name, _identity(new_id));
        end if;
        update messages set state = 'remembered', remembered_as = 'dead', at = now, lane = null, place = null, key = null,
            lapsed_token = null, expires_at = null, max_attempts = null, lease = null, extra = coalesce(extra, '{}')
                || jsonb_build_object('moved_to', jsonb_build_object('queue', target.name, 'id', new_id))
        where ctid = job.row;
    end loop;
    if _is_broker() then
        perform _notify('q', target.name);
    end if;
end $$;

-- Keeps jobs that fail from now on dead in their own queues, until `_move_deferred_dead_letters`. A commit's own sends go
-- first, so that a job which it nacks takes neither their ids nor their room in the dead-letter queue. The setting is a
-- JSON list without its closing bracket, so that adding to it parses nothing.
create or replace function _defer_dead_letters() returns text language sql
    return set_config('millpond.dead_letters', '[{}', true);

-- A deferred job is found again by its time and ticket, since a send may free its id, which moves its row.
create or replace function _move_or_defer_dead_letters(q queues, now bigint, rows tid[]) returns void language plpgsql as $$
declare
    deferred text := current_setting('millpond.dead_letters', true);
begin
    if deferred <> '' then
        perform set_config('millpond.dead_letters', deferred || ',' || json_build_object('queue', q.name, 'died_at', now,
            'tickets', array(select ticket from messages where ctid = any(rows))), true);
    else
        perform _move_dead_letters(q, now, rows);
    end if;
end $$;

create or replace function _move_deferred_dead_letters() returns void language plpgsql as $$
declare
    deferred record;
    q queues;
    rows tid[];
begin
    for deferred in
        select * from json_to_recordset((current_setting('millpond.dead_letters') || ']')::json)
            listed(queue text, died_at bigint, tickets bigint[])
        where queue is not null
    loop
        q := _queue(deferred.queue);
        rows := array(
            select ctid from messages
            where queue_id = q.id and state = 'dead' and at = deferred.died_at and ticket = any(deferred.tickets));
        perform _note_leaving(q.id, rows);
        perform _move_dead_letters(q, _now(), rows) where q.dead_letter_queue <> q.name;
        -- The rows that have not moved are still there.
        perform _note_states(q.id, array(select state from messages where ctid = any(rows)));
    end loop;
    perform set_config('millpond.dead_letters', '', true);
end $$;
