-- Leases, delays and backoffs that began by a clock that was ahead.
--
-- Once the clock is put right they begin in the future, and would hold their jobs up until then. So each begins
-- again, with its whole length. That ends none of them early, however long the clock was wrong.

-- When a message's wait began, or its lease was taken or last extended. It is null if there is no length to keep.
create or replace function _began_at(m messages) returns bigint language sql immutable
    return case when m.state = 'scheduled' then m.wait_began_at
        when m.state = 'leased' and m.at < _never() then greatest(m.leased_at, m.at - m.lease_length) end;

-- Returns how many it found, of at most `most` in each state. It passes over those that are locked.
create or replace function _rewind_messages(of_queue bigint, now bigint, most integer) returns integer
language plpgsql as $$
declare
    rows tid[] := array(
        select ahead.ctid from unnest('{leased,scheduled}'::state[]) timed(state), lateral (
            select m.ctid from messages m
            where m.queue_id = of_queue and m.state = timed.state and m.at > now and _began_at(m) > _now() + 1000
            order by m.at, m.ticket limit most
        ) ahead);
begin
    -- The queue's `timeout` counts from `leased_at`.
    update messages m set at = m.at - (_began_at(m) - now), wait_began_at = now,
        leased_at = case when m.leased_at > now then now else m.leased_at end
    where m.ctid = any(array(select ctid from messages where ctid = any(rows) for update skip locked));
    return cardinality(rows);
end $$;

-- Returns 1 if the group had any, even if it was locked and has to be tried again.
create or replace function _rewind_group(g groups, now bigint) returns integer language plpgsql as $$
begin
    if not exists (select from outstanding
        where epoch = g.epoch and due_at > now and due_at - lease_length > _now() + 1000)
    then
        return 0;
    end if;
    perform from groups where topic_id = g.topic_id and name = g.name for update skip locked;
    if found then
        update outstanding set due_at = now + lease_length
        where epoch = g.epoch and due_at > now and due_at - lease_length > _now() + 1000;
    end if;
    return 1;
end $$;

-- Does a step of the rewinding if the clock has stepped back, and returns how much it found to do. The mark stays
-- ahead until a step finds nothing.
create or replace function _rewind_waits() returns bigint language plpgsql as $$
declare
    step constant integer := 10000;
    mark bigint := pg_sequence_last_value('clock_mark');
    now bigint;
    handled bigint := 0;
    of_queue bigint;
begin
    if coalesce(mark <= _now(), true) then
        return 0;
    end if;
    now := _begin();
    for of_queue in select id from queues where name > '' loop
        handled := handled + _rewind_messages(of_queue, now, step);
        exit when handled >= step;
    end loop;
    handled := handled + (select coalesce(sum(_rewind_group(g, now)), 0) from groups g);
    if handled = 0 then
        perform setval('clock_mark', _now());
        if mark - now > 3600000 then
            raise notice using errcode = 'MP100',
                message = _step_back(mark - now) || '; leases, delays and backoffs begin again';
        end if;
    end if;
    return handled;
end $$;
