-- The work that falls due as time passes. Each step is bounded, and skips rows that an open transaction has locked.

-- Waits for other brokers to finish their due work on a queue, so that a call sees what they have just done. Their
-- transactions are short, but an application's `maintain` need not be, so this gives up after 100 ms. Finished
-- jobs have a lock of their own, so that sends and receives do not wait while those are sorted out.
create or replace function _take_turn_to_tidy(q queues, purpose text default 'tidy') returns void language plpgsql as $$
declare
    give_up_at timestamptz := clock_timestamp() + '100 ms';
begin
    while not _try_lock(purpose, q.id) and clock_timestamp() < give_up_at loop
        perform pg_sleep(0.001);
    end loop;
end $$;

-- Readies up to `most` of the messages that are due, and returns how many. An ack frees its key before its bundle's
-- followers. So given the ticket of the oldest row in `turns`, this stops at a follower that was let go after that.
create or replace function _ready_due(q queues, f floors, now bigint, most integer, has_gate boolean, first_turn bigint)
returns integer language plpgsql as $$
declare
    rows tid[];
    dues bigint[];
begin
    -- Mostly only keys have work that is due, and this look costs a fraction of setting up the statement below.
    if not exists (select from messages where queue_id = q.id and state = 'scheduled' and at between f.at and now) then
        return 0;
    end if;
    -- A due message that is locked keeps later ones with its key from joining the key's line.
    select array_agg(row order by at, ticket), array_agg(true_end order by at, ticket) into rows, dues from (
        select due.*, locked.ctid is not null is_locked,
            bool_and(locked.ctid is not null) over (partition by due.key order by due.at, due.ticket) is_next,
            bool_or(due.is_after_turn) over (order by due.at, due.ticket) has_to_wait
        from (
            select ctid as row, at, ticket, key, _true_end(at, first_end, wait_length, now) true_end,
                coalesce(extra ? 'follower' and attempts = 0 and ticket > first_turn, false) is_after_turn
            from messages where queue_id = q.id and state = 'scheduled' and at between f.at and now
            order by at, ticket limit most
        ) due left join lateral (
            select ctid from messages where ctid = due.row and (has_gate or due.key is null) for update skip locked
        ) locked on locked.ctid = due.row
    ) tried where is_locked and (key is null or is_next) and not has_to_wait;
    if rows is not null then
        perform _requeue(q, now, 'due', rows, dues, null);
    end if;
    return coalesce(cardinality(rows), 0);
end $$;

-- Expires messages, lapses leases, readies messages that are due, and gives keys their turns. Returns how many it
-- handled. Work on keys needs the queue's gate (see `limits.sql`), which only a receive waits for.
create or replace function _do_due_work(q queues, f floors, now bigint, is_broker boolean, is_receive boolean)
returns integer language plpgsql as $$
declare
    step constant integer := 1000;
    rows tid[];
    seen_at bigint;
    first_turn bigint;
    turn_keys text[];
    needs_gate boolean;
    has_gate boolean;
    handled integer;
begin
    needs_gate := exists (select from turns where queue_id = q.id and at between f.at and now) or exists (
        select from (
            select key from messages where queue_id = q.id and state = 'scheduled' and at between f.at and now
            order by at, ticket limit step
        ) due where key is not null);
    -- Take the gate before the lock for tidying, so that sends do not queue behind a receive that waits for the gate.
    if needs_gate and is_receive then
        perform _take_gate(q);
    end if;
    if is_broker then
        perform _take_turn_to_tidy(q);
    end if;

    rows := array(
        select row from (
            select ctid as row, expires_at, ticket from messages
            where queue_id = q.id and state < 'dead' and state <> 'leased' and expires_at between f.at and now
            order by expires_at limit step for update skip locked
        ) expired order by expires_at, ticket);
    handled := cardinality(rows);
    if handled > 0 then
        perform _requeue(q, now, 'expire', rows, null, array_fill('expired'::text, array[handled]));
    end if;

    handled := handled + _apply_postponed_extensions(q);
    -- An older snapshot cannot see the extensions that were postponed since, so it ends only what was over by then.
    seen_at := now - case when _is_read_committed() then 0
        else extract(epoch from clock_timestamp() - transaction_timestamp()) * 1000 end;
    rows := array(
        select ctid from messages m where queue_id = q.id and state = 'leased' and at between f.at and seen_at
            and not exists (select from postponed_extensions p
                where p.queue_id = q.id and p.identity = m.identity and p.token = m.token offset 0)
        order by at, ticket limit step for update skip locked);
    if cardinality(rows) > 0 then
        perform _lapse(q, now, rows, is_broker);
        handled := handled + cardinality(rows);
    end if;

    -- Expiring and lapsing can have added keys to `turns`, and rechecking those needs the gate.
    select ticket into first_turn from turns where queue_id = q.id and at between f.at and now order by at, ticket limit 1;
    needs_gate := needs_gate or first_turn is not null;
    has_gate := case when needs_gate and _is_read_committed() then _try_lock('gate', q.id) else false end;

    -- A turn whose ticket is 0 comes from a rate, and not from an ack.
    handled := handled + _ready_due(q, f, now, step, has_gate, case when has_gate then nullif(first_turn, 0) end);

    if has_gate then
        turn_keys := _take_notes(q, f, now, step);
        -- Read the queue's settings again: a change of its limits adds keys to `turns`, and those must be rechecked
        -- under the new limits.
        q := _queue(q.name);
        perform _offer_held(q, turn_keys, now), _remember_gate(q);
        perform _note_change(q.id) where cardinality(turn_keys) > 0;
        handled := handled + cardinality(turn_keys);
        if first_turn > 0 then
            handled := handled + _ready_due(q, f, now, step, true, null);
        end if;
    end if;
    return handled;
end $$;

-- Does a step of a queue's due work, if there is any, and returns how many items it handled.
create or replace function _catch_up(q queues, f floors, now bigint, is_broker boolean, is_receive boolean)
returns integer language plpgsql as $$
declare
    first_due bigint := _next_event(f, now);
    handled integer;
begin
    if first_due is null then
        return 0;
    elsif first_due > now - 100 or not is_broker then
        return _do_due_work(q, f, now, is_broker, is_receive);
    end if;
    -- Work that is overdue may be locked by an open transaction, and then every call comes here. They would all take turns
    -- if each kept the queue's locks until it commits, so one that finds nothing to do rolls back to free them.
    begin
        handled := _do_due_work(q, f, now, is_broker, is_receive);
        if handled = 0 then
            raise sqlstate 'MP000';
        end if;
        return handled;
    exception when sqlstate 'MP000' then
        return 0;
    end;
end $$;

-- Returns how long a finished message is kept in this state, whatever `keep_last` says, or null for ever.
create or replace function _retention(q queues, of_state state, has_result boolean default false) returns bigint
language sql immutable
    return case when of_state = 'dead' then q.keep_dead when of_state = 'remembered' then q.dedupe_window
        when not has_result or q.keep_results < q.keep_finished then q.keep_finished
        when q.keep_finished is not null then q.keep_results end;

-- Returns, for each finished state whose messages are not kept for ever, how long they are kept with a result and
-- without. Only those `before` a time and ticket can go, since `keep_last` keeps the rest.
create or replace function _retentions(q queues, now bigint)
returns table (state state, longest bigint, shortest bigint, before bigint[]) language plpgsql as $$
declare
    recent_from bigint[] := (_keeping(q, now)).recent_from;
begin
    foreach state in array '{dead,done,canceled,remembered}'::state[] loop
        longest := _retention(q, state, true);
        shortest := _retention(q, state);
        before := case when state in ('done', 'canceled') then recent_from else array[_never(), 0] end;
        if shortest is not null then
            return next;
        end if;
    end loop;
end $$;

-- Returns some of the finished messages that have been kept for long enough even if they have a result, and some whose
-- retention began so far in the future that it has to begin again. `keeping.sql` has the rest.
create or replace function _past_retention(q queues, now bigint, most integer) returns tid[] language plpgsql as $$
begin
    return array(
        select over.ctid from _retentions(q, now) kept, lateral (
            (select m.ctid from messages m where m.queue_id = q.id and m.state = kept.state
                and m.at <= now - longest and (m.at, m.ticket) < (before[1], before[2]) order by m.at limit most)
            union all
            (select m.ctid from messages m where m.queue_id = q.id and m.state = kept.state
                and m.at > (select _now()) + greatest(shortest, 1000)
                and (m.result is null or m.at > (select _now()) + greatest(coalesce(longest, _never()), 1000))
                order by m.at limit most)
        ) over);
end $$;

-- Returns when `_past_retention` next has a message that has been kept for long enough, if that is no later than `until`.
create or replace function _next_removal(q queues, now bigint, until bigint) returns bigint language plpgsql as $$
begin
    return (select min(first.at + longest) from _retentions(q, now) kept, lateral (
        select m.at from messages m where m.queue_id = q.id and m.state = kept.state
            and m.at <= until - longest and (m.at, m.ticket) < (before[1], before[2]) order by m.at limit 1) first);
end $$;

-- Does a step of all the work that is due in a queue and can change its counts. Returns how many items it handled.
create or replace function _tidy_counted(q queues) returns integer language plpgsql as $$
declare
    now bigint := _begin();
    handled integer := _catch_up(q, _floors(q.id, now), now, true, false);
    over tid[];
    rows tid[];
begin
    if cardinality(_past_retention(q, now, 1)) = 0 then
        return handled;
    end if;
    -- After catching up it may have locks that sends and receives wait for, and must then wait for nobody itself.
    if handled = 0 then
        perform _take_turn_to_tidy(q, 'finished');
    end if;
    over := _past_retention(q, now, 2000);
    rows := array(select ctid from messages where ctid = any(over) and state >= 'dead' for update skip locked);
    perform _remove_kept(q, now, rows);
    return handled + cardinality(rows);
end $$;

-- Does a step of all the work that is due in a queue, for `maintain` and for operators' calls. Returns how many items
-- it handled. The slowest part goes first, before it has any lock that a send or a receive waits for.
create or replace function _tidy(q queues) returns integer language plpgsql as $$
declare
    handled integer := 0;
begin
    if _needs_sorting_out(q, _now()) then
        perform _take_turn_to_tidy(q, 'finished');
        if _try_lock('finished', q.id) then
            handled := _sort_out_finished(q, _now());
        end if;
    end if;
    return handled + _tidy_counted(q);
end $$;
