-- Periodic maintenance of queues, bundles and topics.
--
-- It visits only the queues and topics that are due on its `agenda`. A change makes one due (see `changes.sql`). Once it
-- has stopped changing, a visit works out when it next needs anything, and until then it costs nothing.

-- Returns when a queue next has work that is due, if that is no later than `until`.
create or replace function _next_tidying(q queues, now bigint, until bigint) returns bigint language plpgsql as $$
begin
    if _needs_sorting_out(q, now) or exists (select from postponed_extensions where queue_id = q.id) then
        return now;
    end if;
    return least(_next_event(_floors(q.id, now), until), _next_removal(q, now, until),
        case when _newest_finished(q) is not null then (_keeping(q, now)).due_at end);
end $$;

-- Does a step of a queue's due work, and returns how many items it handled.
create or replace function _maintain_queue(q queues, now bigint) returns integer language plpgsql as $$
declare
    f floors := _floors(q.id, now);
    effort bigint := _effort();
begin
    if _next_event(f, now) is null and _effort() - effort > 800 then
        perform _raise_floors(f, '{}');
    end if;
    perform _rewind_turns(q), _apply_postponed_extensions(q);
    return _tidy(q);
end $$;

-- Returns when a topic's oldest message passes its retention, or null if only a change can let one be removed.
create or replace function _next_expiry(t topics, now bigint) returns bigint language plpgsql as $$
declare
    expires_at bigint := t.retain_for
        + (select created_at from events where topic_id = t.id and number > t.removed_number order by number limit 1);
begin
    return case
        -- After a step of the clock, the oldest message's time does not tell.
        when t.rewound_at is not null then now + least(t.retain_for, 60000)
        when expires_at > now then expires_at
        when _is_importing(t) then now + 60000
        when _start(t) = _first_fresh(t) then expires_at end;
end $$;

-- Gives offsets to a step's worth of what SQL has published to a topic, and removes as many of the messages that it no
-- longer keeps. Returns how many it handled, or null if the topic is being deleted.
create or replace function _maintain_topic(t topics) returns integer language plpgsql as $$
declare
    old_end bigint := t.end_offset;
    removed record;
begin
    perform from topics where id = t.id for key share skip locked;
    if not found then
        return null;
    end if;
    -- Whoever has locked the topic gives out the offsets.
    perform from topics where id = t.id and _has_inbox(t) for no key update skip locked;
    if found then
        t := _sequence(t);
    end if;
    with deleted as (
        delete from events where ctid = any(array(
            select ctid from events where topic_id = t.id and number > t.removed_number and number < (select _removable_end(t))
            order by number limit 5000))
        returning number, created_at, end_byte
    )
    select count(*), max(number) number, max(created_at) created_at, max(end_byte) end_byte into removed from deleted;
    -- Publishers wait for this update until maintenance commits, so it is made seldom, and never waits for them.
    if removed.number >= t.removed_number + 1000 then
        update topics set removed_number = removed.number, removed_at = removed.created_at, removed_byte = removed.end_byte
        where ctid = any(array(select ctid from topics where id = t.id for no key update skip locked));
    end if;
    return t.end_offset - old_end + removed.count;
end $$;

-- Maintains the queue and the topic of an entry on the agenda, sets the entry's next time, and returns how many items
-- it handled.
create or replace function _visit(entry agenda) returns integer language plpgsql as $$
declare
    now bigint := _now();
    -- Everything is visited once an hour, so a search for its next work need look no further ahead.
    latest bigint := now + 3600000;
    q queues;
    t topics;
    handled integer := 0;
begin
    select * into q from queues where id = entry.id;
    select * into t from topics where id = entry.id;
    if q.id is null and t.id is null then
        delete from agenda where id = entry.id;
        delete from tallies where queue_id = entry.id and (scheduled, ready, leased, dead) = (0, 0, 0, 0);
        return 0;
    end if;
    if q.id is not null then
        handled := _maintain_queue(q, now);
    end if;
    if t.id is not null then
        handled := handled + _maintain_topic(t);
    end if;
    entry.is_overdue := case when t.id is null or t.drop_unread then false else _start(t) < _first_fresh(t) end;
    if handled > 0 then
        entry.due_at := now;
    elsif entry.has_changed then
        -- What has just changed mostly changes again, and looking ahead would pass the entries of its finished jobs.
        entry.due_at := now + 1;
    else
        entry.due_at := least(latest, case when q.id is not null then _next_tidying(q, now, latest) end,
            case when t.id is not null then _next_expiry(t, now) end);
        -- Work that is due, and that this visit could not do, is locked.
        if entry.due_at <= now or handled is null then
            entry.due_at := now + 1000;
        end if;
    end if;
    update agenda set due_at = entry.due_at, has_changed = false, is_overdue = entry.is_overdue where id = entry.id;
    return coalesce(handled, 0);
exception when lock_not_available then
    -- One entry's lock must not undo the rest of this step, and then every later one.
    update agenda set due_at = now + 1000 where id = entry.id;
    return 0;
end $$;

-- Notes a change of each topic that has messages in `inbox`, since an application's `publish` does not.
create or replace function _note_published() returns void language plpgsql as $$
declare
    next record;
begin
    select topic_id, topic into next from inbox order by topic_id, ticket limit 1;
    while found loop
        -- A topic that only SQL has published to has no row yet.
        perform _topic(next.topic), _note_change(next.topic_id);
        select topic_id, topic into next from inbox where topic_id > next.topic_id order by topic_id, ticket limit 1;
    end loop;
end $$;

-- Deletes a step's worth of what belongs to no queue and has been kept for long enough. Returns how many rows.
create or replace function _tidy_leftovers(now bigint) returns integer language plpgsql as $$
declare
    count integer;
begin
    -- Delete the replies that nobody collects. A broker with an inbox looks for them at least once a second.
    delete from replies where key > '' and created_at < now - 15000;
    -- A reply dated far in the future, because the clock was set back, gets its 15 seconds from now.
    update replies set created_at = now where key > '' and created_at > now + 15000;
    delete from deliveries where ctid = any(array(
        select ctid from deliveries where ends_at <= now order by ends_at limit 5000 for update skip locked));
    get diagnostics count = row_count;
    return count + _tidy_answers();
end $$;

-- Does a bounded step of all the work that is due. Returns how many items it handled, and whether it has left any for
-- lack of time.
create or replace function _call_maintain(lock_timeout_ms integer, out handled bigint, out has_more boolean)
language plpgsql as $$
declare
    -- A visit takes up to two subtransactions, and more than 64 of those would slow every snapshot of the cluster.
    most_visits constant integer := 30;
    visits integer := 0;
    now bigint := _now();
    stop_at timestamptz;
    entry agenda;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    handled := 0;
    has_more := false;
    if not _try_lock('maintain', 0) then
        return;
    end if;
    perform _call_repair();
    handled := _rewind_waits() + _tidy_leftovers(now);
    perform _finish_creating(name) from (select name from uncreated_queues where name > '' limit 10) named;
    handled := handled + _review_bundles();
    perform _note_published();
    has_more := _take_changes(now);

    -- Other calls can wait for the locks of a visit until this commits, so it soon stops. An application calls seldom, so
    -- its call goes on for as long as there is little to do.
    stop_at := clock_timestamp() + '15 ms';
    for entry in select * from agenda where due_at <= now order by due_at limit most_visits + 1 loop
        if visits = most_visits
            or (visits > 0 and clock_timestamp() > stop_at and (_is_broker() or visits >= 16 or handled >= 1000))
        then
            has_more := true;
            exit;
        end if;
        handled := handled + _visit(entry);
        visits := visits + 1;
    end loop;
end $$;

-- Does a bounded step of all the work that is due. Returns how many items it handled, and 0 only if no more are due.
create or replace function maintain() returns bigint language plpgsql security definer as $$
begin
    if not _is_read_committed() then
        perform _fail(400, 'call maintain() in a READ COMMITTED transaction of its own', 'isolation');
    end if;
    return (select greatest(handled, has_more::integer) from _call_maintain(null));
end $$;
