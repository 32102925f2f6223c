-- Rewinding: after the clock steps back, leases and waits that began in what is now the future would last too long, so
-- they begin again from now. Each keeps its original end in `first_end`, in case the clock is only behind for a moment.
-- The core's `rewind` module describes the rule.

-- Returns whether a wait of this length that ends `at` is stranded: so far in the future that it has to begin again.
create or replace function _is_stranded(at bigint, length bigint, now bigint) returns boolean language sql immutable
    return at - length > now + greatest(length, 1000);

-- Returns when a wait that is due `at` really ends. That differs from `at` only for a rewound wait that has fallen due,
-- perhaps because the clock jumped forward again. It gets its `first_end` back if the clock has reached its original
-- start, and begins again if the clock is nearer to that start than to `at`.
create or replace function _true_end(at bigint, first_end bigint, length bigint, now bigint) returns bigint
language sql immutable
    return case when first_end is null or at > now or first_end <= now then at
        when first_end - length <= now + 1000 then first_end
        when first_end - length - now < now - at then now + length
        else at end;

-- Returns when something that is kept for `length` until `at` can be removed. The retention begins again if it is
-- stranded far in the future, or if it was rewound and the clock is past its end by the core's `SUSPECT_OVERSHOOT`.
create or replace function _kept_until(at bigint, first_end bigint, length bigint, now bigint) returns bigint
language sql immutable
    return case when _is_stranded(at, length, now) or (first_end - length > now + 1000 and now - at > 86400000)
        then now + length else _true_end(at, first_end, length, now) end;

-- Returns when a finished message can be removed, if its retention of this `length` began `at`. Once the retention has
-- been rewound, the message's `first_end` is when it finished.
create or replace function _message_kept_until(at bigint, first_end bigint, length bigint, now bigint) returns bigint
language sql immutable
    return _kept_until(at + length, first_end + length, length, now);

-- Returns the time to show for a message. That is normally its `at`. But when the clock steps back, a finished
-- message's `at` moves, and `first_end` keeps the time at which it finished.
create or replace function _shown_time(of_state state, at bigint, first_end bigint) returns bigint language sql immutable
    return case when of_state >= 'dead' then coalesce(first_end, at) else at end;

-- Returns the length of a message's wait, or how long its lease had to run when it was taken or last extended. Returns
-- null for a message that is due at a given time.
create or replace function _message_wait(m messages) returns bigint language sql immutable
    return case when m.token is null or m.first_end is not null then m.wait_length
        else least(m.lease_length, m.at - m.leased_at) end;

-- Returns `leased_at`, corrected for steps of the clock that maintenance has not handled yet. A start in the future
-- becomes now, and a rewound lease whose end `_true_end` moves starts `wait_length` before that end.
create or replace function _attempt_start(m messages, now bigint) returns bigint language sql immutable
    return coalesce(nullif(_true_end(m.at, m.first_end, m.wait_length, now), m.at) - m.wait_length,
        least(m.leased_at, now));

-- Returns the length of the lease of a group's message, or of its wait if it is not leased.
create or replace function _event_wait(token bigint, lease_length bigint, wait_length bigint) returns bigint
language sql immutable
    return case when token is null then wait_length else lease_length end;

-- Rewinds up to `most` of a queue's leased messages, and as many scheduled ones, and skips those that are locked.
-- `has_any` says whether any needed rewinding, and `moved` how many were rewound.
create or replace function _rewind_messages(of_queue bigint, now bigint, most integer, out has_any boolean,
    out moved bigint) language plpgsql as $$
declare
    rows tid[] := array(
        select ahead.ctid from unnest('{leased,scheduled}'::state[]) timed(state), lateral (
            select m.ctid from messages m
            where m.queue_id = of_queue and m.state = timed.state and m.at > now
                and _is_stranded(m.at, _message_wait(m), (select _now()))
            order by m.at, m.ticket limit most
        ) ahead);
begin
    -- The queue's `timeout` counts from `leased_at`, so that has to move with the lease.
    update messages m set first_end = coalesce(first_end, at), wait_length = _message_wait(m),
    at = now + _message_wait(m), leased_at = case when token is null then leased_at else least(leased_at, now) end
    where ctid = any(array(select ctid from messages where ctid = any(rows) for update skip locked));
    get diagnostics moved = row_count;
    has_any := cardinality(rows) > 0;
    if moved > 0 then
        perform _note_change(of_queue);
    end if;
end $$;

-- Rewinds a group's stranded leases and waits, unless the group is locked. Returns whether it had any.
create or replace function _rewind_group(g groups, now bigint) returns boolean language plpgsql as $$
declare
    rows tid[] := array(select ctid from outstanding where epoch = g.epoch and due_at > now
        and _is_stranded(due_at, _event_wait(token, lease_length, wait_length), (select _now())));
begin
    perform from groups where topic_id = g.topic_id and name = g.name and cardinality(rows) > 0 for update skip locked;
    if found then
        update outstanding set first_end = coalesce(first_end, due_at),
            due_at = now + _event_wait(token, lease_length, wait_length)
        where ctid = any(rows);
    end if;
    return cardinality(rows) > 0;
end $$;

-- Does a step of the rewinding if the clock has stepped back, and returns how many messages it has moved. `clock_mark`
-- stays ahead of the clock until a step finds nothing to rewind.
create or replace function _rewind_waits() returns bigint language plpgsql as $$
declare
    step constant integer := 10000;
    mark bigint := pg_sequence_last_value('clock_mark');
    now bigint;
    has_any boolean;
    moved bigint := 0;
    of_queue bigint;
    of_step record;
begin
    if coalesce(mark <= _now(), true) then
        return 0;
    end if;
    now := _begin();
    -- A transaction that began writing before the clock stepped back may yet commit more waits.
    has_any := exists (select from _pinning_transactions() where at >= (select _now()) + 1000);
    for of_queue in select id from queues where name > '' loop
        of_step := _rewind_messages(of_queue, now, step);
        has_any := has_any or of_step.has_any;
        moved := moved + of_step.moved;
        exit when moved >= step;
    end loop;
    if (select bool_or(_rewind_group(g, now)) from groups g) or has_any then
        return moved;
    end if;
    perform setval('clock_mark', _now());
    if mark - now > 3600000 then
        raise notice using errcode = 'MP100',
            message = _step_back_warning(mark - now) || '; leases, delays and backoffs begin again';
    end if;
    return 0;
end $$;
